"""What tells cells apart: the keys that were swept, and names short enough to read."""

import re
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from decodecli.errors import DecodeError, suggest
from decodecli.records.saved import listed
from decodecli.study.collection import VARY_BY_PROMPT, Cell

_OVERRIDE = re.compile(r",\s*([\w-]+)=")


def split_name(name: str) -> tuple[str, dict[str, str]]:
    """`top_p,top_p=0.5` as its profile and its overrides."""
    profile, *pieces = _OVERRIDE.split(name)
    return profile, dict(zip(pieces[::2], pieces[1::2], strict=True))


def settings_of(cell: Cell) -> dict[str, Any]:
    """Another tool's records may hold no settings, and then the cell's name is all that there is."""
    settings = cell.settings or split_name(cell.name)[1]
    return settings | ({"model": cell.model} if cell.model else {})


def swept_keys(cells: Sequence[Cell]) -> list[str]:
    """The keys that a cell's name sets, and then the others in which cells differ."""
    every = [settings_of(cell) for cell in cells]
    known = dict.fromkeys(key for settings in every for key in settings)
    named = [key.replace("-", "_") for cell in cells for key in split_name(cell.name)[1]]
    differing = [
        key
        for key in known
        if key not in VARY_BY_PROMPT and len({repr(settings[key]) for settings in every if key in settings}) > 1
    ]
    return [key for key in dict.fromkeys([*named, *differing]) if key in known]


def short_names(names: Iterable[str]) -> dict[str, str]:
    """Each with its model's owner or folder left out, unless two would then read the same."""
    short = {name: re.sub(r",model=[^,]*/(?=[^,/])", ",model=", name) for name in names}
    return short if len(set(short.values())) == len(short) else {name: name for name in short}


def without_model(name: str) -> str:
    profile, overrides = split_name(name)
    return ",".join([profile, *(f"{key}={value}" for key, value in overrides.items() if key != "model")])


def telling_parts(models: Iterable[str]) -> dict[str, str]:
    """Each less the start and end that all share: `135M` and `360M`, for two sizes of one model."""
    pieces = {model: re.findall(r"[^-/]+|[-/]", model) for model in models}
    for end in (0, -1):
        while all(len(own) > 1 for own in pieces.values()) and len({own[end] for own in pieces.values()}) == 1:
            for own in pieces.values():
                del own[end]
    return {model: "".join(own).strip("-/") or model for model, own in pieces.items()}


def whole_name(typed: str, names: Collection[str]) -> str | None:
    """The cell that is meant, which may be named as the tables show it."""
    if typed in names:
        return typed
    return next((name for name, short in short_names(names).items() if short == typed), None)


def baseline_among(names: Collection[str], typed: str) -> str:
    if (name := whole_name(typed, names)) is not None:
        return name
    advice = suggest(typed, names) or f"there are {listed(list(names))}"
    raise DecodeError(f"--baseline: no profile is named {typed!r}", advice)
