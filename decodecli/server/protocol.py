"""OpenAI's API as this server accepts it: the request bodies, their limits (see docs/limits.md), and the errors."""

import json
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from decodecli import DecodeError
from decodecli.errors import StepError
from decodecli.profiles import catalog
from decodecli.profiles.common import About

MAX_BODY_BYTES = 1 << 20
MAX_BODY_DEPTH = 64
MAX_VALUE_CHARACTERS = 1 << 16  # The length of one key's value, as JSON.
MAX_NEW_TOKENS = 4096
MAX_OUTPUTS = 128  # Prompts times candidates.
MAX_ROWS = 64  # The beams or candidates of one search.
MAX_LOGPROBS = 20
MAX_REQUESTS = 256  # Requests that are running or waiting.

_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}

Count = Annotated[int, Field(ge=1, le=MAX_OUTPUTS)]
TopLogprobs = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]
Ids = Annotated[list[int], Field(min_length=1)]


class APIError(Exception):
    def __init__(self, message: str, param: str | None = None, status: int = 400, code: str | None = None) -> None:
        super().__init__(message)
        self.param = param
        self.status = status
        self.code = code

    @classmethod
    def from_error(cls, error: DecodeError, *, with_place: bool = False) -> Self:
        status = 500 if error.kind in ("model", "run") else 400
        # Memory that ran out during a step may be free later. A request that was too large to start will never fit.
        if error.kind == "memory" and isinstance(error, StepError):
            status = 503
        code = "context_length_exceeded" if error.kind == "context_length" else None
        return cls(error.describe(as_field, with_place=with_place), error.key, status, code)

    def to_dict(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else _ERROR_TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}


def names_a_model(key: str) -> bool:
    return key == "model" or bool(catalog.key_schema(key).get("model"))


def request_may_set(key: str) -> bool:
    return key in catalog.known_keys() and key not in (*About.model_fields, "chat") and not names_a_model(key)


def as_field(name: str, value: object) -> str | None:
    """Write an option in a hint as a field of a request. A hint that a client could not follow is left out."""
    if not request_may_set(name):
        return None
    return name if value is None else f'"{name}": {json.dumps(value)}'


class _Strict(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")


class StreamOptions(_Strict):
    include_usage: bool = False
    include_obfuscation: Literal[False] = False


class NamedSchema(_Strict):
    name: str | None = None
    description: str | None = None
    strict: bool | None = None
    value: dict[str, Any] = Field(alias="schema")


class ResponseFormat(_Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None


class Body(_Strict):
    """The fields that both routes take. Any other field must be a profile key."""

    model_config = ConfigDict(extra="allow")

    model: str
    n: Count | None = None
    stop: str | list[str] | None = None
    response_format: ResponseFormat | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    # The next four fields only go into the log.
    user: str | None = None
    metadata: dict[str, str] | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None

    @classmethod
    def parse(cls, fields: object) -> Self:
        if not isinstance(fields, dict):
            raise APIError("the body should be a JSON object")
        try:
            # Clients send null for the fields that they leave unset.
            return cls.model_validate({name: value for name, value in fields.items() if value is not None})
        except ValidationError as failure:
            error = failure.errors()[0]
        name = str(error["loc"][0])
        if name == "prompt":
            raise APIError(f"prompt should be text, token ids, or a list of 1 to {MAX_OUTPUTS} of either", name)
        path = ".".join(part for part in error["loc"][:3] if isinstance(part, str) and part.isidentifier())
        raise APIError(f"{path.removesuffix('.str')}: {error['msg']}", name)


class CompletionBody(Body):
    prompt: str | Ids | Annotated[list[str | Ids], Field(min_length=1, max_length=MAX_OUTPUTS)]
    max_tokens: int | None = Field(None, ge=0)
    best_of: Count | None = None
    echo: bool = False
    logprobs: TopLogprobs | None = None


class ChatBody(Body):
    messages: list[dict[str, Any]] = Field(min_length=1)
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    tool_choice: Any = None
