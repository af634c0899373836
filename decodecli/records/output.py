"""The record of one output. docs/records.md describes every field."""

import copy
import math
from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass, field, replace
from functools import singledispatch
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from decodecli.errors import DecodeError, OptionStyle, as_argument
from decodecli.records.identity import is_remote
from decodecli.records.thinking import ThoughtScan

SCHEMA = 1

# How many of the likeliest tokens are listed at each step.
DEFAULT_ALTERNATIVES = 3
EXPLAINED_ALTERNATIVES = 8
MAX_ALTERNATIVES = 1000

FinishReason = Literal["eos", "stop", "length", "context", "loop", "error"]

# A field of the type `X | Unreported` is None only in a server's record. As with typeshed's `MaybeNone`, type checkers
# do not make the code that handles only local models test for that.
if TYPE_CHECKING:
    Unreported = Any
else:
    Unreported = None


@singledispatch
def as_html(result: object) -> str | None:
    """How a result appears in a notebook. `render/` registers the renderers, and None means the plain `repr`."""
    return None


class Shown:
    def _repr_html_(self) -> str | None:
        return as_html(self)


@dataclass(frozen=True)
class Alternative:
    id: int | Unreported
    text: str
    logprob: float


@dataclass(frozen=True)
class Token:
    id: int | Unreported
    text: str
    label: str
    logprob: float | Unreported
    final_logprob: float | Unreported
    rank: int | Unreported
    entropy: float | Unreported
    kept: int | Unreported
    forced: bool
    alternatives: list[Alternative]
    terms: dict[str, Any]
    final_entropy: float | None = None  # Only a token that the strategy could have chosen has one.

    @property
    def is_listed(self) -> bool:
        """False for a stretch of text, of any number of tokens, for which a server listed none."""
        return self.id is not None or self.logprob is not None or bool(self.alternatives)

    def to_dict(self) -> dict[str, Any]:
        own = {name: value for name, value in vars(self).items() if name != "terms"}
        if self.final_entropy is None:
            del own["final_entropy"]
        return {**own, "alternatives": [vars(other) for other in self.alternatives], **self.terms}


def unlisted_token(text: str) -> Token:
    """The entry in `Output.tokens` for text whose tokens a server did not list."""
    unknown: dict[str, Any] = dict.fromkeys(("id", "logprob", "final_logprob", "rank", "entropy", "kept"))
    return Token(text=text, label=text, forced=False, alternatives=[], terms={}, **unknown)


@dataclass(frozen=True)
class Timing:
    prefill_seconds: float | Unreported = 0.0
    first_token_seconds: float | None = None
    decode_seconds: float | Unreported = 0.0
    tokens_per_second: float | None = None
    rows: float | Unreported = 0.0
    cached_tokens: int | None = None  # Prompt tokens that came from the prefix cache. Older records lack this.
    request_seconds: float | None = None  # How long a server's reply took to come, with any retries.

    @property
    def seconds(self) -> float:
        """The time that the model took, or if a server does not say that, the time that its reply took."""
        if self.prefill_seconds is None or self.decode_seconds is None:
            return self.request_seconds or 0.0
        return self.prefill_seconds + self.decode_seconds

    def to_dict(self) -> dict[str, Any]:
        optional = ("cached_tokens", "request_seconds")
        return {name: value for name, value in vars(self).items() if value is not None or name not in optional}


@dataclass(frozen=True)
class Usage:
    """Counters of the work that a workbench has done."""

    load_seconds: float = 0.0
    passes: int = 0  # Forward passes of the model.
    rows: int = 0  # Rows of logits that those passes computed.
    cache_bytes: int = 0  # The size of the prefix cache now.

    def since(self, earlier: "Usage") -> "Usage":
        return Usage(self.load_seconds, self.passes - earlier.passes, self.rows - earlier.rows, self.cache_bytes)

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(*(own + more for own, more in zip(astuple(self), astuple(other), strict=True)))


@dataclass(frozen=True)
class DeadEnd:
    """A hypothesis that a search kept for a time, and then dropped."""

    tokens: list[Token]
    score: float | None  # Only a hypothesis that had finished has a score.


@dataclass(frozen=True, kw_only=True, repr=False)
class Output(Shown):
    """One output of one profile for one prompt."""

    id: str
    profile: str
    index: int
    sample: int | None
    prompt: str | list[dict[str, Any]] | None
    prompt_ids: list[int] | Unreported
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
    extra: dict[str, Any] = field(default_factory=dict)  # The fields that only some records have, such as perplexity.
    # The remaining fields are not saved.
    dead_ends: list[DeadEnd] = field(default_factory=list, compare=False)
    row: int = field(default=0, compare=False)  # The prompt's position in the input, counted from 1.
    first_scan: ThoughtScan = field(default_factory=ThoughtScan, compare=False)  # As `Partial.first_scan`.
    failure: DecodeError | None = field(default=None, compare=False)  # `error` with its kind, key and hint.

    __pydantic_config__: ClassVar[Any] = {"arbitrary_types_allowed": True}

    def __repr__(self) -> str:
        """Only the main fields, so that a list of outputs stays readable."""
        ending = f"error={self.error!r}" if self.error else f"finish_reason={self.finish_reason!r}"
        return f"Output(id={self.id!r}, profile={self.profile!r}, index={self.index}, text={self.text!r}, {ending})"

    @property
    def text(self) -> str:
        return "".join(token.text for token in self.tokens)

    @property
    def answer(self) -> str:
        """The text that is graded, which leaves out any thinking that the record marks."""
        return str(self.extra.get("after_thinking", self.text))

    @property
    def length(self) -> int | None:
        """The number of new tokens. A server may count more of them than it lists, or not count them."""
        if not is_remote(self.runtime):
            return len(self.tokens)
        return reported_length(self.extra)

    @property
    def token_ids(self) -> list[int] | Unreported:
        ids = [token.id for token in self.tokens]
        return None if None in ids or len(ids) != self.length else ids

    @property
    def logprob(self) -> float | Unreported:
        values = [token.logprob for token in self.tokens]
        return None if None in values or (not values and is_remote(self.runtime)) else math.fsum(values)

    @property
    def fields(self) -> dict[str, Any]:
        """The input's other fields, as they were given."""
        return dict(self.extra.get("fields") or {})

    def token_at(self, step: int) -> Token:
        """The token at a step. Steps count from 1."""
        if type(step) is int and 1 <= step <= len(self.tokens):
            return self.tokens[step - 1]
        steps = f"steps 1 to {len(self.tokens)}" if self.tokens else f"none ({self.error or 'it is empty'})"
        raise DecodeError(f"there is no step {step!r}", f"this record has {steps}")

    def to_dict(self) -> dict[str, Any]:
        """The record, ready for strict JSON."""
        is_unlisted = is_remote(self.runtime) and not any(token.is_listed for token in self.tokens)
        tokens = None if is_unlisted else [token.to_dict() for token in self.tokens]
        derived = {"schema": SCHEMA, "tokens": tokens, "timing": self.timing.to_dict()}
        own = {name: derived[name] if name in derived else getattr(self, name) for name in _FIELDS}
        return dict(strict_json(own | self.extra))


_FIELDS = (
    *("schema", "id", "profile", "index", "sample", "prompt", "prompt_ids", "reference", "text", "token_ids"),
    *("finish_reason", "logprob", "score", "tokens", "seed", "settings", "runtime", "timing", "notes", "error"),
)


# The names that decode itself gives to a record's fields, including those that only some records have.
OWN_FIELDS = {
    *_FIELDS,
    *("template", "fields", "rendered_prompt", "job", "given_tokens", "spent_tokens", "cut_short", "stride"),
    *("perplexity", "smallest_top_k", "smallest_top_p", "possible_share", "mean_kl", "same_top_share"),
}


def with_failure(output: Output, error: DecodeError, style: OptionStyle = as_argument) -> Output:
    """The output marked as failed. The options in the error's hint are written in a front end's `style`."""
    message = f"prompt {output.id}: {error.describe(style)}"
    # The copy has no traceback, which would keep the job and its model in memory.
    return replace(output, finish_reason="error", error=message, failure=copy.copy(error))


def with_note(output: Output, note: str) -> Output:
    return replace(output, notes=[*output.notes, note])


def method_numbers(fields: Mapping[str, Any]) -> dict[str, float]:
    """The numbers that methods added to a record, given its JSON or an output's `extra`. Each is a report metric."""
    return {name: value for name, value in fields.items() if name not in OWN_FIELDS and type(value) in (int, float)}


def reported_length(fields: Mapping[str, Any]) -> int | None:
    """The number of new tokens that a server counted, given a record's JSON or an output's `extra`."""
    match fields.get("usage"):
        case {"completion_tokens": int(count)} if 0 <= count < 2**53:
            return count
    return None


def unflatten(record: dict[str, Any]) -> dict[str, Any]:
    """The inverse of `Output.to_dict`: a saved record as the arguments of `Output`."""
    from_server = is_remote(record["runtime"]) if isinstance(record.get("runtime"), dict) else False
    if from_server and record["tokens"] is None:
        record = record | {"tokens": [unlisted_token(record["text"]).to_dict()] if record["text"] else []}

    def scored(fields: dict[str, Any]) -> dict[str, Any]:
        if from_server:
            return fields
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


def common_prefix_length(first: Sequence[object], second: Sequence[object]) -> int:
    for at, (one, other) in enumerate(zip(first, second, strict=False)):
        if one != other:
            return at
    return min(len(first), len(second))


def strict_json(value: Any) -> Any:
    """A deep copy with None for every NaN and infinity."""
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, dict):
        return {key: strict_json(item) for key, item in value.items()}
    if isinstance(value, list):
        return [strict_json(item) for item in value]
    return value
