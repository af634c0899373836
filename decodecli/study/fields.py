"""Reading a record from decode or another tool. A field that has an unexpected shape is ignored, not refused."""

import json
import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from pydantic import BaseModel, ConfigDict, ValidationError

from decodecli.errors import InputError, Option
from decodecli.records.output import method_numbers
from decodecli.records.saved import Saved, listed
from decodecli.records.thinking import saved_reference, saved_thinking_fields
from decodecli.study.words import words

_RESPONSE_ID = re.compile(r"(chat)?cmpl-[0-9a-f]{24}(-\d+)?")  # The id of a record in the log of `decode serve`.
_TOO_LARGE = 1e150  # The square of a sum of larger numbers could overflow.


class _Timing(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False, defer_build=True)

    prefill_seconds: float | None = None
    decode_seconds: float | None = None
    request_seconds: float | None = None
    rows: float | None = None

    @property
    def seconds(self) -> float | None:
        if self.prefill_seconds is None and self.decode_seconds is None:
            return self.request_seconds
        return (self.prefill_seconds or 0.0) + (self.decode_seconds or 0.0)


class Record(BaseModel):
    """The fields that a report reads."""

    model_config = ConfigDict(coerce_numbers_to_str=True, defer_build=True)

    text: str
    id: str | None = None
    profile: str | None = None
    index: int | None = None
    prompt: Any = None
    prompt_ids: Any = None
    reference: Any = None
    token_ids: list[int] | None = None
    spent_tokens: float | None = None
    logprob: float | None = None
    finish_reason: str | None = None
    error: Any = None
    perplexity: Any = None
    score: Any = None
    given_tokens: int = 0
    model: Any = None
    template: Any = None
    timing: _Timing | None = None
    settings: dict[str, Any] = {}
    runtime: dict[str, Any] = {}

    @property
    def model_name(self) -> str | None:
        """A fine-tune is named after its adapter, to tell it from its base model."""
        names = (self.runtime.get("adapter"), self.runtime.get("model"), self.model)
        return next((name for name in names if isinstance(name, str)), None)

    @property
    def every_setting(self) -> dict[str, Any]:
        return self.settings if self.template is None else self.settings | {"template": self.template}


def read_record(saved: Saved) -> tuple[Record, list[str]]:
    """The record, and the names of the fields that were ignored."""
    fields = {name: value for name, value in saved.fields.items() if value is not None}
    if fields.get("error"):
        fields.setdefault("text", "")
    if "text" not in saved.fields and "text" not in fields:
        cause = f"{saved.where}: a record needs `text`, but this has {listed(list(map(str, saved.fields)))}"
        raise InputError(cause, Option("name the output's field with {}", "field", "text=NAME"))
    for name in fields.keys() & {"id", "profile"}:
        fields[name] = as_text(fields[name])

    unusable: list[str] = []
    try:
        record = Record.model_validate(fields)
    except ValidationError as failure:
        unusable = list(dict.fromkeys(str(error["loc"][0]) for error in failure.errors()))
        if "text" in unusable:
            raise InputError(f"{saved.where}: text should be a string, not {fields.get('text')!r:.40}") from None
        record = Record.model_validate({name: value for name, value in fields.items() if name not in unusable})
    if record.logprob is not None and not record.logprob < math.inf:
        raise InputError(f"{saved.where}: logprob should be a finite number", "correct it", "remove it")
    return record, unusable


class Thought(NamedTuple):
    words: int
    tokens: float | None  # Only a record that lists its tokens, or that counted them itself, has this.
    is_finished: bool
    answer: str  # The text after the thought.


def read_thought(saved: Saved, text: str) -> Thought | None:
    try:
        found = saved_thinking_fields(saved.fields, text)
    except (TypeError, LookupError, AttributeError):
        raise InputError(f"{saved.where}: damaged record: its tokens or tags are not as decode writes them") from None
    if not found:
        return None
    tokens = method_metrics({"count": found.get("thinking_tokens")}).get("count")
    answer = as_text(found.get("after_thinking", text))
    return Thought(len(words(as_text(found.get("thinking", "")))), tokens, found.get("thinking_finished", True), answer)


class Logged(NamedTuple):
    """What only a report on a server's log needs."""

    id: str
    time: str | None
    seconds: float | None
    includes_waiting: bool  # An older log has only the time that the engine spent on the output.
    error: str


def is_logged(fields: Mapping[str, Any]) -> bool:
    """Whether a record is from a log of `decode serve`."""
    match fields:
        # A job that took a log as its prompts has the log's ids too, and so has a branch that the explorer made of one.
        case {"job": _} | {"fields": {"schema": _}} | {"explorer": {"parent": _}}:
            return False
    return fields.get("schema") is not None and bool(_RESPONSE_ID.fullmatch(str(fields.get("id"))))


def read_logged(record: Record, fields: Mapping[str, Any]) -> Logged | None:
    """The record's entry in a log of `decode serve`, or None if it is not from one."""
    if not is_logged(fields):
        return None
    timing = record.timing or _Timing()
    whole = timing.request_seconds
    time = fields["time"] if isinstance(fields.get("time"), str) else None
    error = re.sub(r"^prompt \S+: (step \d+: )?", "", as_text(record.error or ""))  # Equal causes are counted together.
    return Logged(str(record.id), time, timing.seconds if whole is None else whole, whole is not None, error)


def given_text(record: Record, fields: Mapping[str, Any]) -> str:
    """The start of one of decode's own outputs that a prefix or a branch supplied."""
    tokens = fields.get("tokens")
    given = tokens[: record.given_tokens] if isinstance(tokens, list) else []
    kept = "".join(as_text(token.get("text", "")) for token in given if isinstance(token, Mapping))
    return max(kept, as_text(record.settings.get("prefix") or ""), key=len)


def final_entropies(fields: Mapping[str, Any]) -> tuple[float, int] | None:
    """The sum and the number of the tokens' entropies after all stages, or None if no token has one."""
    tokens = fields.get("tokens")
    given = (one.get("final_entropy") for one in tokens if isinstance(one, dict)) if isinstance(tokens, list) else ()
    entropies = [value for value in given if isinstance(value, int | float) and abs(value) < _TOO_LARGE]
    return (math.fsum(entropies), len(entropies)) if entropies else None


def method_metrics(fields: Mapping[str, Any]) -> dict[str, float]:
    """The numbers that methods added to a record, less any that are NaN or too large to sum."""
    return {name: value for name, value in method_numbers(fields).items() if abs(value) < _TOO_LARGE}


def references_of(fields: Mapping[str, Any]) -> tuple[str, ...]:
    """A record's `reference`, as a tuple of acceptable answers."""
    given = saved_reference(fields)
    listing = given if isinstance(given, list | tuple) else [given]
    return tuple(as_text(one) for one in listing if one is not None and one == one)  # NaN marks a missing value.


def with_object_reference(fields: Mapping[str, Any]) -> dict[str, Any]:
    """The record with its reference in place. A prompt's reference that is not text is saved among its `fields`."""
    match fields:
        case {"fields": {"reference": dict() | list() as reference}} if fields.get("reference") is None:
            return {**fields, "reference": reference}
    return dict(fields)


def as_text(value: Any) -> str:
    if isinstance(value, str):
        return value
    return json.dumps(value, ensure_ascii=False, default=plain_value)


def plain_value(value: Any) -> Any:
    """Convert a value that JSON cannot encode, such as a NumPy number."""
    return value.tolist() if hasattr(value, "tolist") else str(value)


def look_up(fields: Mapping[str, Any], name: str) -> Any:
    """Find a field in the record, or else in its input, or return None. Dots in `name` lead into nested fields."""
    for place in (fields, fields.get("fields")):
        for path in ([name], name.split(".")):
            value: Any = place
            for step in path:
                value = value.get(step) if isinstance(value, Mapping) else None
            if value is not None:
                return value
    return None


def field_names(fields: Mapping[str, Any]) -> list[str]:
    """A record's field names, with its input's first, since people usually ask for those."""
    inner = fields.get("fields")
    return [str(name) for name in (*(inner if isinstance(inner, Mapping) else ()), *fields)]
