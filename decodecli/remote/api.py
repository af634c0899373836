"""What decode asks of a server and gets back, in the same form for every engine."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar, NamedTuple, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, ValidatorFunctionWrapHandler, WrapValidator

from decodecli.profiles.dialects.conversion import Loss
from decodecli.records.output import FinishReason
from decodecli.remote.address import Engine
from decodecli.remote.client import Client, invalid_reply

Json = dict[str, Any]
T = TypeVar("T")


@dataclass(frozen=True)
class Query:
    """A prompt as a server takes it: chat messages, or else raw text or token ids."""

    messages: list[Json] | None = None
    raw: str | list[int] = ""
    prefix: str = ""  # The start of the output, which the server continues.
    tools: list[Json] | None = None
    chat_template_kwargs: Json | None = None

    @property
    def is_chat(self) -> bool:
        return self.messages is not None


class Rendered(NamedTuple):
    """The prompt as the model gets it. A part is None if the server does not offer it."""

    text: str | None = None
    ids: list[int] | None = None


class Shape(BaseModel):
    """Part of a server's JSON. Fields that are not declared are ignored."""

    model_config = ConfigDict(defer_build=True)


def _none_if_invalid(value: Any, validate: ValidatorFunctionWrapHandler) -> Any:
    try:
        return validate(value)
    except ValidationError:
        return None


# A part of a reply that an output can do without. In an unknown form it counts as not reported.
Extra = Annotated[T | None, WrapValidator(_none_if_invalid)]
Count = Extra[Annotated[int, Field(ge=0, lt=2**53)]]


class Candidate(Shape):
    """A token in OpenAI's `logprobs`, which llama.cpp, vLLM and Ollama follow. Only llama.cpp adds the id."""

    token: str = ""
    bytes: list[int] | None = None
    logprob: float | None = None
    id: int | None = None


class Listed(Candidate):
    top_logprobs: list[Candidate] | None = None


@dataclass(kw_only=True)
class Reply:
    text: str  # The output without the prefix, and without a thought that the server has split off.
    thought: str | None = None
    finish_reason: FinishReason
    tokens: list[Listed] = field(default_factory=list)  # Servers leave out some, such as EOS and a stop string's.
    tool_calls: list[Json] | None = None
    prompt_ids: list[int] | None = None
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    thinking_tokens: int | None = None
    cached_tokens: int | None = None
    prefill_seconds: float | None = None
    decode_seconds: float | None = None


class Api:
    """One engine's routes, for one model on one server."""

    engine: ClassVar[Engine]
    title: ClassVar[str]  # The engine's name in messages.
    max_alternatives: ClassVar[int] = 20

    def __init__(self, client: Client, model: str) -> None:
        self.client = client
        self.model = model
        self.has_chat_template = True  # This holds until the server says otherwise.
        self.version: str | None = None
        self.quantization: str | None = None
        self.identity: list[Any] = []  # Facts that change if the server is given another model under the same name.
        self.notes: list[str] = []

    async def inspect(self, card: Mapping[str, Any]) -> None:
        """Learn what the server says about itself and the model. `card` is the model's entry in `/v1/models`."""

    def losses(self, query: Query, fields: Mapping[str, Any]) -> Iterator[Loss]:
        """The parts of the query, by their profile keys, that this engine would ignore or misread."""
        return iter(())

    async def render(self, query: Query) -> Rendered:
        return Rendered()

    async def complete(
        self, query: Query, fields: Mapping[str, Any], alternatives: int | None, *, retries: bool = True
    ) -> Reply:
        """One output. `fields` are in the engine's own names, and are sent as they are.

        With `alternatives` of None, no log-probabilities are asked for.
        """
        raise NotImplementedError


S = TypeVar("S", bound=Shape)


def parse(shape: type[S], reply: Any) -> S:
    try:
        return shape.model_validate(reply)
    except ValidationError as failure:
        place = ".".join(map(str, failure.errors()[0]["loc"]))
        raise invalid_reply(f"has no valid {place:.60}" if place else "is not a JSON object") from None
