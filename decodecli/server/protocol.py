"""OpenAI's API as this server accepts it: the request bodies, their limits (see docs/serve.md), and the errors."""

import json
from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from decodecli import DecodeError
from decodecli.errors import StepError
from decodecli.profiles.dialects.request import may_set

MAX_BODY_BYTES = 1 << 20
MAX_BODY_DEPTH = 64
MAX_FIELDS = 256
MAX_VALUE_CHARACTERS = 1 << 16  # The length of any field but the prompt, as JSON.
MAX_MESSAGE_VALUES = 20_000  # The JSON values within `messages`. A plain message has three.
MAX_TOOLS = 128
MAX_CALLS = 16  # The calls in one reply under `tool_choice: "required"`, which a small model could repeat for ever.
MAX_ECHO_TOKENS = 1 << 15
MAX_NEW_TOKENS = 4096
MAX_OUTPUTS = 128  # Prompts times candidates.
MAX_ROWS = 64  # The beams or candidates of one search.
MAX_RANKED_TOKENS = 1 << 17  # The tokens of all the candidates that `best_of` or `select` ranks for one prompt.
MAX_MBR_TOKENS = 1 << 15  # The same for `select: mbr`, which compares every pair of candidates.
MAX_LOGPROBS = 20
MAX_REPLY_SIZE = MAX_OUTPUTS * MAX_NEW_TOKENS  # Each token counts as one, and so does each of its alternatives.
MAX_TOTAL_REPLY_SIZE = 4 * MAX_REPLY_SIZE  # Large replies wait while they would add up to more than this.
MAX_NOTES = 20  # The notes of one choice.
MAX_REQUESTS = 256  # Requests that are being received, waiting, running or being sent.
MAX_STALL_SECONDS = 60  # How long a client may take to send its body, or go without reading its reply.

LOGGED_FIELDS = {"user", "metadata", "safety_identifier", "prompt_cache_key"}

_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}

Json = dict[str, Any]
TopLogprobs = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]
Ids = Annotated[list[int], Field(min_length=1, fail_fast=True)]


class APIError(Exception):
    def __init__(self, message: str, param: str | None = None, status: int = 400, code: str | None = None) -> None:
        super().__init__(message)
        self.param = param
        self.status = status
        self.code = code

    @classmethod
    def from_error(cls, error: DecodeError, fields: Mapping[str, str] = {}, *, with_place: bool = False) -> Self:
        """`fields` has the request's own name for each profile key, and under "prompt" for the prompt."""
        status = 500 if error.kind in ("model", "run") else 400
        # Memory that ran out during a step may be free later. A request that was too large to start will never fit.
        if error.kind == "memory" and isinstance(error, StepError):
            status = 503
        code = "context_length_exceeded" if error.kind == "context_length" else None
        message = error.describe(as_field, with_place=with_place)
        if error.key is None:
            return cls(
                message, fields.get("prompt") if error.kind in ("input", "context_length") else None, status, code
            )
        field = fields.get(error.key, error.key)
        return cls(message if field == error.key else f"{field}: {message}", field, status, code)

    def to_dict(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else _ERROR_TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}


def as_field(name: str, value: object) -> str | None:
    """Write an option in a hint as a field of a request. A hint that a client could not follow is left out."""
    if not may_set(name):
        return None
    return name if value is None else f'"{name}": {json.dumps(value)}'


class _Strict(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")


class StreamOptions(_Strict):
    include_usage: bool = False
    # The next two options are accepted, and have no effect.
    include_obfuscation: bool = False
    continuous_usage_stats: bool = False


class Body(_Strict):
    """The fields that shape the reply or go into the log. Any other field is a setting, for `settings.py` to read."""

    model_config = ConfigDict(extra="allow")

    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    # The next four fields only go into the log.
    user: str | None = None
    metadata: dict[str, Any] | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None

    @classmethod
    def parse(cls, fields: object) -> Self:
        if not isinstance(fields, dict):
            raise APIError("the body should be a JSON object")
        if len(fields) > MAX_FIELDS:
            raise APIError(f"the body has more than {MAX_FIELDS} fields", code="limit_exceeded")
        try:
            # Clients send null for the fields that they leave unset.
            return cls.model_validate({name: value for name, value in fields.items() if value is not None})
        except ValidationError as failure:
            error = failure.errors()[0]
        name = str(error["loc"][0])
        if name == "prompt":
            raise APIError(f"prompt should be text, token ids, or a list of 1 to {MAX_OUTPUTS} of either", name)
        path = ".".join(part for part in error["loc"][:2] if isinstance(part, str))
        raise APIError(f"{path:.80}: {error['msg']}", name)


class CompletionBody(Body):
    prompt: str | Ids | Annotated[list[str | Ids], Field(min_length=1, max_length=MAX_OUTPUTS, fail_fast=True)]
    echo: bool = False
    logprobs: TopLogprobs | None = None


class ChatBody(Body):
    messages: list[dict[str, Any]] = Field(min_length=1, fail_fast=True)
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
