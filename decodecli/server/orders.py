"""One request as work for the workbench: the calls that it needs, and the events that they give."""

import secrets
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from decodecli import Call, Output, Workbench
from decodecli.profiles.profile import Profile
from decodecli.records.output import DEFAULT_ALTERNATIVES, Token
from decodecli.server import limits
from decodecli.server.bodies import Body, ChatBody, CompletionBody
from decodecli.server.limits import Refusal
from decodecli.workbench.workbench import Piece

_LOGGED_FIELDS = {"user", "metadata", "safety_identifier", "prompt_cache_key"}


class Echo(NamedTuple):
    """A prompt, to stand before each of its outputs."""

    text: str
    pieces: Sequence[Piece]
    scored: Sequence[Token]  # All but the first piece, if log-probabilities were asked for.


class Event(NamedTuple):
    """More of one choice."""

    choice: int
    tokens: Sequence[Token] = ()
    echo: Echo | None = None
    ends: bool = False
    output: Output | None = None  # With the end, unless no token was asked for.


@dataclass
class Order:
    body: Body
    profile: Profile
    id: str = ""
    records: list[Output] = field(default_factory=list)  # Those that are yet to be logged.
    prompt_tokens: int = 0
    cached_tokens: int = 0
    new_tokens: int = 0

    def __post_init__(self) -> None:
        self.id = f"{'chatcmpl' if isinstance(self.body, ChatBody) else 'cmpl'}-{secrets.token_hex(12)}"
        prompts = _prompts_of(self.body)
        if len(prompts) > 1 and len(prompts) * self.profile.common.num_return_sequences > limits.MOST_OUTPUTS:
            raise Refusal(f"prompts times n is above the limit of {limits.MOST_OUTPUTS}", "n", code="limit_exceeded")
        self._prompts = prompts
        self._ids = [self.id] if len(prompts) == 1 else [f"{self.id}-{place}" for place in range(len(prompts))]
        self._sent: dict[int, list[int]] = {}  # By choice: the ids of the tokens that were streamed.

    @property
    def alternatives(self) -> int | None:
        """None unless log-probabilities were asked for."""
        if isinstance(self.body, ChatBody):
            if self.body.top_logprobs and not self.body.logprobs:
                raise Refusal("top_logprobs needs logprobs to be true", "top_logprobs")
            return self.body.top_logprobs if self.body.logprobs else None
        assert isinstance(self.body, CompletionBody)
        return self.body.logprobs

    def work(self, bench: Workbench) -> Generator[list[Event]]:
        """It yields what is new whenever it needs the model to take a step. Closing it cancels the work."""
        body = self.body
        makes_tokens = getattr(body, "max_tokens", None) != 0
        if isinstance(body, CompletionBody) and (body.echo or not makes_tokens):
            # Scoring comes first, since it leaves the prompt read.
            echoes = yield from self._echoes(bench, scores=body.echo and body.logprobs is not None)
            choices = range(len(echoes) * self.profile.outputs)
            if not makes_tokens:
                self.prompt_tokens = sum(len(echo.pieces) for echo in echoes)
            shown = [echo if body.echo else None for echo in echoes]
            yield [Event(at, echo=shown[at // self.profile.outputs], ends=not makes_tokens) for at in choices]
        if makes_tokens:
            yield from self._generate(bench)

    def _echoes(self, bench: Workbench, *, scores: bool) -> Generator[list[Event], None, list[Echo]]:
        split = [bench.tokenize(prompt) for prompt in self._prompts]
        scored: dict[str, Sequence[Token]] = {}
        if scores:
            if bench.is_encoder_decoder:
                raise Refusal(
                    "an encoder-decoder gives its prompt no probabilities; leave out echo or logprobs", "echo"
                )
            ids = {name: [piece.id for piece in pieces] for name, pieces in zip(self._ids, split, strict=True)}
            texts = [
                {"id": name, "prompt_ids": own[:1], "reference_ids": own[1:]} for name, own in ids.items() if own[1:]
            ]
            with closing(bench.score(texts, alternatives=self._recorded_alternatives)) as call:
                while not call.ended:
                    scored |= {output.id: output.tokens for output in self._poll(call)}
                    yield []
        return [
            Echo(
                prompt if isinstance(prompt, str) else "".join(one.text for one in pieces), pieces, scored.get(name, ())
            )
            for name, prompt, pieces in zip(self._ids, self._prompts, split, strict=True)
        ]

    def _generate(self, bench: Workbench) -> Iterator[list[Event]]:
        fields = self.body.model_dump(include=_LOGGED_FIELDS, exclude_none=True)
        records = [
            {"id": name, _field_for(one): one, **fields} for name, one in zip(self._ids, self._prompts, strict=True)
        ]
        with closing(bench.generate(records, self.profile, alternatives=self._recorded_alternatives)) as call:
            while not call.ended:
                events = [self._ending(output) for output in self._poll(call)]
                yield [*events, *(self._streamed(call) if self.body.stream else ())]

    @property
    def _recorded_alternatives(self) -> int:
        return max(self.alternatives or 0, DEFAULT_ALTERNATIVES)

    def _poll(self, call: Call[Output]) -> list[Output]:
        outputs = call.poll()
        self.records += [output for output in outputs if output.tokens]
        for output in outputs:
            if output.failure:
                raise Refusal(str(output.failure), status=503 if output.failure.kind == "memory" else 400)
            if not output.tokens:
                raise Refusal("the prompt fills the model's window; shorten it", code="context_length_exceeded")
        return outputs

    def _streamed(self, call: Call[Output]) -> Iterator[Event]:
        for partial in call.partials():
            choice = self._choice(partial.id, partial.sample)
            sent = self._sent.setdefault(choice, [])
            if tokens := partial.sure_tokens(len(sent)):
                sent += [token.id for token in tokens]
                yield Event(choice, tokens)

    def _ending(self, output: Output) -> Event:
        choice = self._choice(output.id, output.index)
        sent = self._sent.pop(choice, [])
        if output.token_ids[: len(sent)] != sent:
            raise Refusal("this strategy took back tokens that were sent; ask without stream", "stream")
        if output.index == 0:
            self.prompt_tokens += len(output.prompt_ids)
            self.cached_tokens += output.timing.cached_tokens or 0
        self.new_tokens += len(output.tokens)
        return Event(choice, output.tokens[len(sent) :], ends=True, output=output)

    def _choice(self, prompt_id: str, index: int) -> int:
        return self._ids.index(prompt_id) * self.profile.outputs + index


def _prompts_of(body: Body) -> list[Any]:
    if isinstance(body, ChatBody):
        return [body.messages]
    assert isinstance(body, CompletionBody)
    is_one = isinstance(body.prompt, str) or isinstance(body.prompt[0], int)
    return [body.prompt] if is_one else list(body.prompt)


def _field_for(prompt: str | list[Any]) -> str:
    if isinstance(prompt, str):
        return "prompt"
    return "prompt_ids" if isinstance(prompt[0], int) else "messages"
