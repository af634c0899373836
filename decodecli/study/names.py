"""Cells' names: their parts, forms that are short enough to read, and finding the cell that a user means."""

import re
from collections.abc import Collection, Iterable

from decodecli.errors import DecodeError, suggest
from decodecli.records.identity import is_url
from decodecli.records.saved import listed

_OVERRIDE = re.compile(r",\s*([\w-]+)=")


def split_name(name: str) -> tuple[str, dict[str, str]]:
    """Split a name such as `top_p,top_p=0.5` into its profile and its overrides."""
    profile, *pieces = _OVERRIDE.split(name)
    return profile, dict(zip(pieces[::2], pieces[1::2], strict=True))


def short_names(names: Iterable[str]) -> dict[str, str]:
    """Map each name to one without its model's owner or folder, unless two names would then be the same."""
    short = {name: re.sub(r"(?<=,model=)[^,]*", lambda found: short_model(found[0]), name) for name in names}
    return short if len(set(short.values())) == len(short) else {name: name for name in short}


def short_model(model: str) -> str:
    """The last part of a Hub name or a path. A server keeps its host and port, and the last part of its model."""
    if is_url(model):
        location, mark, served = model.partition("#")
        return location.split("/")[2] + mark + short_model(served)
    quote = '"' if model.startswith('"') else ""  # A name with a space is in quotes.
    return re.sub(r".*/(?=[^/])", quote, model)


def without_model(name: str) -> str:
    profile, overrides = split_name(name)
    return ",".join([profile, *(f"{key}={value}" for key, value in overrides.items() if key != "model")])


def distinguishing_parts(models: Iterable[str]) -> dict[str, str]:
    """Strip the prefix and suffix that all the names share, which leaves `135M` and `360M` of two sizes of a model."""
    short = {model: short_model(model) for model in models}
    if len(set(short.values())) < len(short):
        short = {model: model for model in short}
    if any(map(is_url, short)):  # A part of a host's name would not be recognised.
        return short
    pieces = {model: re.findall(r"\.gguf$|[^-/]+?(?=[-/]|\.gguf$|$)|[-/]", name) for model, name in short.items()}
    for end in (0, -1):
        while all(len(own) > 1 for own in pieces.values()) and len({own[end] for own in pieces.values()}) == 1:
            for own in pieces.values():
                del own[end]
    return {model: "".join(own).strip("-/") or model for model, own in pieces.items()}


def find_cell(typed: str, names: Collection[str]) -> str | None:
    """A cell's full name, given that name or the short one that tables show."""
    if typed in names:
        return typed
    return next((name for name, short in short_names(names).items() if short == typed), None)


def find_baseline(typed: str, names: Collection[str]) -> str:
    if (name := find_cell(typed, names)) is not None:
        return name
    fix = suggest(typed, names) or f"there are {listed(list(names))}"
    raise DecodeError(f"--baseline: no profile is named {typed!r}", fix)
