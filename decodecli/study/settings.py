"""The settings in which cells differ, which every comparison of cells has to show."""

import json
import os
import re
from collections.abc import Iterable, Sequence
from typing import Any

from decodecli.profiles import catalog
from decodecli.study.cells import Cell
from decodecli.study.fields import as_text
from decodecli.study.names import distinguishing_parts, split_name, template_labels

VARIES = "(varies by prompt)"

_LONGEST_VALUE = 60
_LONGEST_TEMPLATE = 300
_KEPT_AT_START = 20
_KEPT_BEFORE_DIFFERENCE = 10

# A cell without one of these keys says nothing about it. Any other missing key is at its default.
_NO_DEFAULT = ("model", "base_model", "dtype", "device", "chat", "seed")
_MODEL_VERSION = ("revision", "fingerprint", "adapter_revision", "adapter_fingerprint")
_DEFINE_A_STRATEGY = ("num_beams", "penalty_alpha", "mirostat_tau")  # These keys matter even at their defaults.


def settings_of(cell: Cell) -> dict[str, Any]:
    """A cell's settings, model and runtime. If another tool's records hold no settings, its name supplies them."""
    settings = cell.settings | dict.fromkeys(cell.varied, VARIES) or split_name(cell.name)[1]
    runtime = {key: cell.runtime.get(key) for key in ("dtype", "device", "left_out", *_MODEL_VERSION)}
    base_model = cell.runtime.get("model") if cell.runtime.get("adapter") else None
    about = {"model": cell.model, "base_model": base_model, "shots": cell.shots, **runtime}
    return settings | {key: value for key, value in about.items() if value}


def swept_keys(cells: Sequence[Cell]) -> list[str]:
    """The keys that a cell's name sets, and then the others in which cells differ."""
    known = {key for cell in cells for key in settings_of(cell)}
    named = [key for cell in cells for key in _named_keys(cell) if key in known]
    return list(dict.fromkeys([*named, *differing_keys(cells)]))


def differing_keys(cells: Sequence[Cell]) -> list[str]:
    every = [settings_of(cell) for cell in cells]
    known = dict.fromkeys(key for settings in every for key in settings)
    return [key for key in known if _differs(key, cells, every)]


def settings_lines(cells: Sequence[Cell], *, with_model: bool = False) -> list[str]:
    """For each cell, its `key=value` for the keys in which the cells differ, unless its name already says that.

    Settings that are switched off are left out too, or every sampler would list the other samplers' filters.
    """
    lines: list[list[str]] = [[] for _ in cells]
    every = [settings_of(cell) for cell in cells]
    # A strategy beside only some of the names would suggest that the other cells have none.
    are_strategies = all(
        own.get("strategy") == split_name(cell.name)[0] for cell, own in zip(cells, every, strict=True)
    )
    for key in differing_keys(cells):
        texts = _as_typed(settings.get(key) for settings in every)
        for cell, settings, text, line in zip(cells, every, texts, lines, strict=True):
            value = settings.get(key)
            is_evident = key in _named_keys(cell) or (key == "strategy" and are_strategies)
            is_off = value is None or (not value and value == _default(key))
            if not is_evident and not is_off and (with_model or key != "model"):
                line.append(f"{key}={text}")
    return [" ".join(line) for line in lines]


def contrast(cell: Cell, other: Cell) -> list[str]:
    """A phrase such as `temperature (1.2 against 1.0)` for each difference that the cells' names do not show."""
    ours, theirs = settings_of(cell), settings_of(other)
    phrases = []
    for key in unnamed_keys([cell, other]):
        first, second = _as_typed([ours.get(key), theirs.get(key)])
        if key == "model":
            models = [as_text(ours[key]), as_text(theirs[key])]
            first, second = map(distinguishing_parts(models).__getitem__, models)
        phrases.append(f"{key} {VARIES}" if first == second == VARIES else f"{key} ({first} against {second})")
    return phrases


def template_texts(cells: Sequence[Cell], names: Sequence[str]) -> dict[str, str]:
    """The text of each template that a cell's name stands for, by its label or its name. `names` are all the cells'."""
    texts = {label: _unquoted(typed) for typed, label in template_labels(names).items()}
    for cell in cells:
        name = split_name(cell.name)[1].get("template")
        if name and "{" not in name and (text := cell.settings.get("template")) not in (None, name):
            texts[name] = as_text(text)
    distinct = set(texts.values())
    return {name: _abridged(text, distinct - {text}, _LONGEST_TEMPLATE) for name, text in texts.items()}


def _unquoted(typed: str) -> str:
    try:
        return str(json.loads(typed)) if typed.startswith('"') else typed
    except ValueError:
        return typed


def unnamed_keys(cells: Sequence[Cell]) -> list[str]:
    """The keys in which the cells differ, less those that all their names set."""
    return [key for key in differing_keys(cells) if not all(key in _named_keys(cell) for cell in cells)]


def _named_keys(cell: Cell) -> list[str]:
    return [key.replace("-", "_") for key in split_name(cell.name)[1]]


def _differs(key: str, cells: Sequence[Cell], every: Sequence[dict[str, Any]]) -> bool:
    if key in _MODEL_VERSION:  # Two models always have different versions, which says nothing more.
        return _any_differ((cell.model, own[key]) for cell, own in zip(cells, every, strict=True) if key in own)
    if key == "seed":  # Seeds that were picked at random are part of the noise.
        return _any_differ((key, own[key]) for own in every if own.get(key) not in (None, VARIES))
    if all(key in cell.varied for cell in cells):
        return _any_differ((at, cell.varied[key].get(at)) for cell in cells for at in cell.samples)
    return _any_differ((key, own.get(key, _default(key))) for own in every if key in own or key not in _NO_DEFAULT)


def _any_differ(values: Iterable[tuple[Any, Any]]) -> bool:
    """Whether any group has two different values, given pairs of a group and a value."""
    first: dict[Any, Any] = {}
    return any(first.setdefault(group, value) != value for group, value in values)


def _default(key: str) -> Any:
    owner = catalog.owners().get(key)
    if owner is None or key in _DEFINE_A_STRATEGY:
        return None
    return owner.model_fields[key].get_default(call_default_factory=True)


def _as_typed(values: Iterable[Any]) -> list[str]:
    """Several cells' values of one key, as text. A long value keeps its start, and the part where it differs."""
    texts = list(map(_value_text, values))
    distinct = set(texts)
    return [_abridged(text, distinct - {text}, _LONGEST_VALUE) for text in texts]


def _value_text(value: Any) -> str:
    if value is None:
        return "unset"
    is_bare = not isinstance(value, str) or value == VARIES or re.fullmatch(r"[\w./:@+-]+", value)
    return as_text(value) if is_bare else as_text([value])[1:-1]


def _abridged(text: str, others: Iterable[str], longest: int) -> str:
    if len(text) <= longest:
        return text
    shared = max((len(os.path.commonprefix([text, other])) for other in others), default=0)  # noqa: RUF071
    if shared > _KEPT_AT_START + _KEPT_BEFORE_DIFFERENCE:
        text = f"{text[:_KEPT_AT_START]}…{text[shared - _KEPT_BEFORE_DIFFERENCE :]}"
    return text if len(text) <= longest else f"{text[: longest - 1]}…"
