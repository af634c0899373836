"""The record of one output. docs/records.md describes every field."""

import math
from dataclasses import dataclass, field
from typing import Any, Literal

SCHEMA = 1

FinishReason = Literal["eos", "stop", "length", "context", "error"]


@dataclass(frozen=True)
class Alternative:
    id: int
    text: str
    logprob: float


@dataclass(frozen=True)
class Token:
    id: int
    text: str
    label: str
    logprob: float
    final_logprob: float
    rank: int
    entropy: float
    kept: int
    forced: bool
    alternatives: list[Alternative]
    terms: dict[str, Any]

    def to_dict(self) -> dict[str, Any]:
        own = {name: value for name, value in vars(self).items() if name != "terms"}
        return {**own, "alternatives": [vars(other) for other in self.alternatives], **self.terms}


@dataclass(frozen=True)
class Timing:
    prefill_seconds: float = 0.0
    first_token_seconds: float | None = None
    decode_seconds: float = 0.0
    tokens_per_second: float | None = None
    rows: float = 0.0


@dataclass(frozen=True)
class DeadEnd:
    """A hypothesis that a search gave up."""

    tokens: list[Token]
    score: float | None  # if it had finished


@dataclass(frozen=True, kw_only=True)
class Output:
    """One output of one profile for one prompt."""

    id: str
    profile: str
    index: int
    sample: int | None
    prompt: str | list[dict[str, Any]] | None
    prompt_ids: list[int]
    reference: str | list[str] | None
    finish_reason: FinishReason
    score: float | None
    tokens: list[Token]
    seed: int | None
    settings: dict[str, Any]
    runtime: dict[str, Any]
    timing: Timing
    notes: list[str] = field(default_factory=list)
    error: str | None = None
    extra: dict[str, Any] = field(default_factory=dict)  # fields that only some records have, such as perplexity
    _dead_ends: list[DeadEnd] = field(default_factory=list, repr=False, compare=False)  # for trees; not saved
    _row: int = field(default=0, repr=False, compare=False)  # its prompt's place in the input; not saved

    @property
    def text(self) -> str:
        return "".join(token.text for token in self.tokens)

    @property
    def token_ids(self) -> list[int]:
        return [token.id for token in self.tokens]

    @property
    def logprob(self) -> float:
        return math.fsum(token.logprob for token in self.tokens)

    def to_dict(self) -> dict[str, Any]:
        """The record, ready for strict JSON."""
        derived = {"schema": SCHEMA, "tokens": [token.to_dict() for token in self.tokens], "timing": vars(self.timing)}
        own = {name: derived[name] if name in derived else getattr(self, name) for name in _FIELDS}
        return dict(strict_json(own | self.extra))


_FIELDS = (
    *("schema", "id", "profile", "index", "sample", "prompt", "prompt_ids", "reference", "text", "token_ids"),
    *("finish_reason", "logprob", "score", "tokens", "seed", "settings", "runtime", "timing", "notes", "error"),
)


def unflatten(record: dict[str, Any]) -> dict[str, Any]:
    """A saved record as the arguments of `Output`: `to_dict` undone."""

    def scored(fields: dict[str, Any]) -> dict[str, Any]:
        return {name: -math.inf if value is None and "logprob" in name else value for name, value in fields.items()}

    tokens = [
        scored(token)
        | {"alternatives": list(map(scored, token["alternatives"]))}
        | {"terms": {name: value for name, value in token.items() if name not in Token.__dataclass_fields__}}
        for token in record["tokens"]
    ]
    extra = {name: value for name, value in record.items() if name not in _FIELDS}
    return {name: record[name] for name in _FIELDS if name in record} | {"tokens": tokens, "extra": extra}


def perplexity(logprob: float, tokens: int) -> float:
    return math.exp(-logprob / tokens) if -logprob < 700 * tokens else math.inf


def strict_json(value: Any) -> Any:
    """A deep copy with None for every NaN and infinity."""
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, dict):
        return {key: strict_json(item) for key, item in value.items()}
    if isinstance(value, list):
        return [strict_json(item) for item in value]
    return value


@dataclass(frozen=True)
class Totals:
    """What a whole command cost."""

    load_seconds: float
    seconds: float
    passes: int
    rows: int
