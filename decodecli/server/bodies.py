"""OpenAI's two kinds of request. Fields that are not declared here are profile keys, or are refused."""

from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from decodecli.server.limits import MOST_LOGPROBS, MOST_OUTPUTS, Refusal

Count = Annotated[int, Field(ge=1, le=MOST_OUTPUTS)]
Alternatives = Annotated[int, Field(ge=0, le=MOST_LOGPROBS)]
Ids = Annotated[list[int], Field(min_length=1)]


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
    model_config = ConfigDict(extra="allow")

    model: str
    n: Count | None = None
    stop: str | list[str] | None = None
    response_format: ResponseFormat | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    # These change no output, and go into the log.
    user: str | None = None
    metadata: dict[str, str] | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None


class CompletionBody(Body):
    prompt: str | Ids | Annotated[list[str | Ids], Field(min_length=1, max_length=MOST_OUTPUTS)]
    max_tokens: int | None = Field(None, ge=0)
    best_of: Count | None = None
    echo: bool = False
    logprobs: Alternatives | None = None


class ChatBody(Body):
    messages: list[dict[str, Any]] = Field(min_length=1)
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    tool_choice: Any = None


B = TypeVar("B", bound=Body)


def parsed(kind: type[B], fields: object) -> B:
    if not isinstance(fields, dict):
        raise Refusal("the body should be a JSON object")
    try:
        # Clients send null for what they leave unset.
        return kind.model_validate({name: value for name, value in fields.items() if value is not None})
    except ValidationError as failure:
        error = failure.errors()[0]
        name = str(error["loc"][0])
        if name == "prompt":
            raise Refusal(
                f"prompt should be text, token ids, or a list of 1 to {MOST_OUTPUTS} of either", name
            ) from None
        inner = ".".join(part for part in error["loc"][:3] if isinstance(part, str) and part.isidentifier())
        raise Refusal(f"{inner.removesuffix('.str')}: {error['msg']}", name) from None
