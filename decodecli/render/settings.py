"""What sets each profile of a comparison apart, from its records alone."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from decodecli.errors import DecodeError
from decodecli.profiles import files
from decodecli.profiles.common import Common
from decodecli.profiles.resolve import resolve
from decodecli.records.output import Output
from decodecli.render import parts

_LONGEST_VALUE = 40  # characters
# A seed is shown in its own place, and these two are left out unless the profiles differ in them.
_OBVIOUS_IF_SHARED = ("strategy", "chat")


@dataclass(frozen=True)
class Summary:
    shared: str  # The settings that all the profiles have.
    own: dict[str, list[str]]  # For each profile, lines that describe it and give its other settings.


def summarise(outputs: Sequence[Output], *, full: bool) -> Summary:
    settings = {name: _in_effect(own[0]) for name, own in parts.by_profile(outputs).items()}
    first, *others = settings.values()
    shared = {key: value for key, value in first.items() if all(other.get(key) == value for other in others)}
    lines = {}
    for name, found in settings.items():
        own = {key: value for key, value in found.items() if key not in shared}
        if name.partition(",")[0] == found.get("strategy"):
            own.pop("strategy", None)
        lines[name] = [line for line in (_description(name, found), _spelled(own, full)) if line]
    worth_saying = {key: value for key, value in shared.items() if key not in _OBVIOUS_IF_SHARED}
    return Summary(_spelled(worth_saying, full), lines)


def in_a_line(output: Output, *, full: bool = False) -> str:
    return _spelled(_in_effect(output), full)


def _in_effect(output: Output) -> dict[str, Any]:
    try:
        [profile] = resolve(output.settings | {"seed": None})
    except DecodeError:  # A saved record may need a plug-in or an extra that is not installed here.
        return {"strategy": output.settings.get("strategy")}
    return profile.changed | {"max_new_tokens": profile.common.max_new_tokens}


def _description(name: str, settings: dict[str, Any]) -> str | None:
    """Records hold no description. A shipped profile's is true of them while they choose tokens as it does."""
    if name not in files.shipped_names():
        return None
    [shipped] = resolve(files.SHIPPED / f"{name}.yaml")
    return shipped.about.description if _method(shipped.changed) == _method(settings) else None


def _method(settings: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if key not in Common.model_fields}


def _spelled(settings: dict[str, Any], full: bool) -> str:
    """As they would be typed after `--set`."""
    words = []
    for key, value in settings.items():
        is_a_word = isinstance(value, str) and value.isidentifier()
        text = value if is_a_word else json.dumps(value, ensure_ascii=False)
        if len(text) > _LONGEST_VALUE and not full:
            text = text[: _LONGEST_VALUE - 1] + "…"
        words.append(f"{key}={text}")
    return " ".join(words)
