"""Cells' names: their parts, forms that are short enough to read, and finding the cell that a user means."""

import re
from collections.abc import Collection, Iterable, Sequence
from itertools import count
from pathlib import Path

from decodecli.errors import DecodeError, suggest
from decodecli.records.identity import is_url
from decodecli.records.saved import listed
from decodecli.study.lm_eval import task_name

_QUOTED = r'"(?:[^"\\]|\\.)*"'
# A quoted value, such as a template, may hold text that looks like another override.
_OVERRIDE = re.compile(rf",\s*([\w-]+)=({_QUOTED}(?=,|$)|.*?(?=,\s*[\w-]+=|$))", re.DOTALL)


def split_name(name: str) -> tuple[str, dict[str, str]]:
    """Split a name such as `top_p,top_p=0.5` into its profile and its overrides."""
    return _OVERRIDE.split(name)[0], dict(_OVERRIDE.findall(name))


def template_labels(names: Iterable[str]) -> dict[str, str]:
    """Map each template that the names spell out to `T1`, `T2` and so on. A template's own name has no braces."""
    templates = dict.fromkeys(filter(None, (split_name(name)[1].get("template") for name in names)))
    labels = (label for number in count(1) if (label := f"T{number}") not in templates)
    return {template: next(labels) for template in templates if "{" in template}


def with_template_labels(names: Collection[str]) -> dict[str, str]:
    """Map each name to one that has its template's label in place of the template's text."""
    labels = template_labels(names)

    def relabelled(found: re.Match[str]) -> str:
        return f",template={labels[found[2]]}" if found[1] == "template" and found[2] in labels else found[0]

    return {name: _OVERRIDE.sub(relabelled, name) for name in names}


def shown_names(names: Collection[str]) -> dict[str, str]:
    """Map each name to the one that a report's sentences use, which has a template's label and a short model."""
    labelled = with_template_labels(names)
    short = short_names(labelled.values())
    return {name: short[labelled[name]] for name in names}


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


def without_key(name: str, key: str) -> str:
    """A cell's name without its override of one key, which may have been typed with dashes."""
    profile, overrides = split_name(name)
    kept = [f"{own}={value}" for own, value in overrides.items() if key not in (own, own.replace("-", "_"))]
    return ",".join([profile, *kept])


def without_model(name: str) -> str:
    return without_key(name, "model")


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


def file_names(locations: Sequence[str], *, as_tasks: bool) -> list[tuple[str, str]]:
    """For each file of records, the profile of any record that names none, and the file's name as a task."""
    paths = [Path("input" if location == "-" else location.removesuffix(".gz")) for location in locations]
    tasks = [task_name(path.stem) for path in paths]
    unique = [task if tasks.count(task) == 1 else location for task, location in zip(tasks, locations, strict=True)]
    if not as_tasks:
        return list(zip(unique, unique, strict=True))
    if len(set(tasks)) == len(tasks) or {path.stem for path in paths} == {tasks[0]}:
        return [("outputs", name) for name in unique]
    # Some files hold the same task, as `small/gsm.jsonl` and `large/gsm.jsonl` do, so their folders name the systems.
    return [(path.absolute().parent.name, task) for path, task in zip(paths, tasks, strict=True)]


def find_cell(typed: str, names: Collection[str]) -> str | None:
    """A cell's full name, given that name or the short one that tables show."""
    if typed in names:
        return typed
    forms = shown_names(names), with_template_labels(names), short_names(names)
    return next((name for form in forms for name, short in form.items() if short == typed), None)


def find_baseline(typed: str, names: Collection[str]) -> str:
    if (name := find_cell(typed, names)) is not None:
        return name
    labelled = list(with_template_labels(names).values())
    fix = suggest(typed, labelled) or f"there are {listed(labelled)}"
    raise DecodeError(f"--baseline: no profile is named {typed!r}", fix)
