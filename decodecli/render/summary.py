"""What a comparison says about each profile: its settings, and its row in the closing table."""

import json
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from decodecli.errors import DecodeError
from decodecli.profiles import files
from decodecli.profiles.common import Common
from decodecli.profiles.resolve import resolve
from decodecli.records.output import Output
from decodecli.render import parts
from decodecli.render.tables import TableColumn, non_empty, text_column
from decodecli.study.metrics.catalog import describe
from decodecli.study.words import count_repeats

_MAX_VALUE_LENGTH = 40
_OBVIOUS_IF_SHARED = ("strategy", "chat")  # These keys are shown only if the profiles differ in them.


def describe_profiles(outputs: Sequence[Output], *, full: bool) -> tuple[str, dict[str, list[str]]]:
    """The settings that all profiles share, and for each profile, lines with its description and other settings."""
    settings = {name: _in_effect(own[0]) for name, own in parts.by_profile(outputs).items()}
    first, *others = settings.values()
    shared = {key: value for key, value in first.items() if all(other.get(key) == value for other in others)}
    lines = {}
    for name, found in settings.items():
        own = {key: value for key, value in found.items() if key not in shared}
        if name.partition(",")[0] == found.get("strategy"):
            own.pop("strategy", None)
        lines[name] = [line for line in (_description(name, found), _as_typed(own, full)) if line]
    worth_saying = {key: value for key, value in shared.items() if key not in _OBVIOUS_IF_SHARED}
    return _as_typed(worth_saying, full), lines


def settings_line(output: Output, *, full: bool) -> str:
    return _as_typed(_in_effect(output), full)


def _in_effect(output: Output) -> dict[str, Any]:
    try:
        [profile] = resolve(output.settings | {"seed": None})  # The seed is shown separately.
    except DecodeError:  # A saved record may need a plug-in or an extra that is not installed here.
        return {"strategy": output.settings.get("strategy")}
    return profile.effective_settings


def _description(name: str, settings: dict[str, Any]) -> str | None:
    """A shipped profile's description, if the settings still choose tokens as that profile does. Records hold none."""
    if name not in files.shipped_names():
        return None
    [shipped] = resolve(files.SHIPPED / f"{name}.yaml")
    return shipped.about.description if _method(shipped.changed) == _method(settings) else None


def _method(settings: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if key not in Common.model_fields}


def _as_typed(settings: dict[str, Any], full: bool) -> str:
    """The settings as they would be typed after `--set`."""
    words = []
    for key, value in settings.items():
        is_a_word = isinstance(value, str) and value.isidentifier()
        text = value if is_a_word else json.dumps(value, ensure_ascii=False)
        words.append(f"{key}={text if full else parts.shorten(text, _MAX_VALUE_LENGTH)}")
    return " ".join(words)


@dataclass
class Totals:
    finishes: Counter[str] = field(default_factory=Counter)
    tokens: int = 0
    logprob: float = 0.0
    repeated: int = 0
    trigrams: int = 0
    rows: float = 0.0
    seconds: float = 0.0
    methods: parts.MethodTotals = field(default_factory=parts.MethodTotals)

    def add(self, outputs: list[Output]) -> None:
        """Add one prompt's outputs, which ran at the same time."""
        self.seconds += max(output.timing.prefill_seconds + output.timing.decode_seconds for output in outputs)
        self.methods.add(outputs)
        for output in outputs:
            repeated, trigrams = count_repeats(output.text, 3)
            self.finishes[output.finish_reason] += 1
            self.tokens += len(output.tokens)
            self.logprob += output.logprob
            self.repeated += repeated
            self.trigrams += trigrams
            self.rows += output.timing.rows

    def length_cell(self) -> str:
        outputs = self.finishes.total()
        return parts.number(self.tokens / outputs, 1) if outputs > 1 else str(self.tokens)

    def finish_cell(self) -> str:
        counts = [f"{reason} {count}" for reason, count in self.finishes.most_common()]
        return ", ".join(counts if self.finishes.total() > 1 else self.finishes)


class Summary:
    def __init__(self) -> None:
        self.totals: dict[str, Totals] = defaultdict(Totals)

    def add(self, outputs: list[Output]) -> None:
        for name, own in parts.by_profile(outputs).items():
            self.totals[name].add(own)

    def columns(self) -> list[TableColumn]:
        totals = list(self.totals.values())
        logprobs = [parts.number(one.logprob / one.tokens) if one.tokens else "" for one in totals]
        repeats = [f"{one.repeated / one.trigrams:.0%}" if one.trigrams else "" for one in totals]
        columns = [
            text_column("profile", list(self.totals)),
            TableColumn("tokens", [one.length_cell() for one in totals]),
            text_column("finish", [one.finish_cell() for one in totals], "why it ended"),
            TableColumn("mean logprob", logprobs, describe("mean_logprob")[1]),
            TableColumn("rep-3", repeats, describe("rep_3")[1]),
        ]
        return non_empty(columns) + parts.method_columns([one.methods for one in totals])
