"""Runs one request on the workbench, and reports its progress as deltas."""

import secrets
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from typing import Any, NamedTuple

from decodecli import Call, Output, Piece, Token, Workbench
from decodecli.profiles.profile import Profile
from decodecli.records.output import DEFAULT_ALTERNATIVES
from decodecli.server.protocol import MAX_OUTPUTS, APIError, ChatBody, CompletionBody

_LOGGED_FIELDS = {"user", "metadata", "safety_identifier", "prompt_cache_key"}


class Echo(NamedTuple):
    """A prompt that is sent back in front of each of its outputs."""

    text: str
    pieces: Sequence[Piece]
    scored: Sequence[Token]  # Every token but the first, if log-probabilities were asked for.


class Delta(NamedTuple):
    """The next part of one choice."""

    choice: int
    tokens: Sequence[Token] = ()
    echo: Echo | None = None
    is_last: bool = False
    output: Output | None = None  # The last delta carries the record, unless `max_tokens` is 0.


class CompletionRequest:
    def __init__(self, body: ChatBody | CompletionBody, profile: Profile, log: Callable[[Output], None]) -> None:
        """`log` receives each record before the client does."""
        self.body = body
        self.id = f"{'chatcmpl' if isinstance(body, ChatBody) else 'cmpl'}-{secrets.token_hex(12)}"
        self.prompt_tokens = self.cached_tokens = self.completion_tokens = 0
        self._profile = profile
        self._log = log
        self._sent: dict[int, list[int]] = {}  # For each choice, the ids of the tokens that have been streamed.

        prompts: list[Any]
        if isinstance(body, ChatBody):
            if body.top_logprobs and not body.logprobs:
                raise APIError("top_logprobs needs logprobs to be true", "top_logprobs")
            self.top_logprobs = body.top_logprobs if body.logprobs else None  # None asks for no log-probabilities.
            prompts = [body.messages]
        else:
            self.top_logprobs = body.logprobs
            is_single = isinstance(body.prompt, str) or isinstance(body.prompt[0], int)
            prompts = [body.prompt] if is_single else list(body.prompt)
        if len(prompts) > 1 and len(prompts) * profile.common.num_return_sequences > MAX_OUTPUTS:
            raise APIError(f"prompts times n is above the limit of {MAX_OUTPUTS}", "n", code="limit_exceeded")
        ids = [self.id] if len(prompts) == 1 else [f"{self.id}-{index}" for index in range(len(prompts))]
        self._prompts = dict(zip(ids, prompts, strict=True))
        self._alternatives = max(self.top_logprobs or 0, DEFAULT_ALTERNATIVES)

    def steps(self, bench: Workbench) -> Generator[list[Delta]]:
        """Yield the new deltas once for each step of the engine. Closing the generator cancels the work."""
        body = self.body
        generates = body.max_tokens != 0
        if isinstance(body, CompletionBody) and (body.echo or not generates):
            # Scoring comes first, because it leaves the prompt in the prefix cache for generation.
            echoes = yield from self._echoes(bench, score=body.echo and body.logprobs is not None)
            if not generates:
                self.prompt_tokens = sum(len(echo.pieces) for echo in echoes)
            by_choice = [echo if body.echo else None for echo in echoes for _ in range(self._profile.outputs)]
            yield [Delta(choice, echo=echo, is_last=not generates) for choice, echo in enumerate(by_choice)]
        if generates:
            yield from self._generate(bench)

    def _echoes(self, bench: Workbench, *, score: bool) -> Generator[list[Delta], None, list[Echo]]:
        pieces = {name: bench.tokenize(prompt) for name, prompt in self._prompts.items()}
        scored: dict[str, Sequence[Token]] = {}
        if score:
            if bench.is_encoder_decoder:
                raise APIError("an encoder-decoder model cannot score its prompt; leave out echo or logprobs", "echo")
            ids = {name: [piece.id for piece in own] for name, own in pieces.items() if len(own) > 1}
            texts = [{"id": name, "prompt_ids": own[:1], "reference_ids": own[1:]} for name, own in ids.items()]
            with closing(bench.score(texts, alternatives=self._alternatives)) as call:
                while not call.ended:
                    scored |= {output.id: output.tokens for output in self._poll(call)}
                    yield []
        echoes = []
        for name, prompt in self._prompts.items():
            text = prompt if isinstance(prompt, str) else "".join(piece.text for piece in pieces[name])
            echoes.append(Echo(text, pieces[name], scored.get(name, ())))
        return echoes

    def _generate(self, bench: Workbench) -> Iterator[list[Delta]]:
        fields = self.body.model_dump(include=_LOGGED_FIELDS, exclude_none=True)
        records = [{"id": name, _field_for(prompt): prompt, **fields} for name, prompt in self._prompts.items()]
        with closing(bench.generate(records, self._profile, alternatives=self._alternatives)) as call:
            while not call.ended:
                finished = [self._last_delta(output) for output in self._poll(call)]
                yield [*finished, *(self._partial_deltas(call) if self.body.stream else ())]

    def _poll(self, call: Call[Output]) -> list[Output]:
        """Log and return the outputs that have finished. If any has failed, the whole request fails."""
        outputs = call.poll()
        for output in outputs:
            if output.tokens:
                self._log(output)
        for output in outputs:
            if output.failure:
                raise APIError.from_error(output.failure, with_place=True)  # The place is the step that failed.
            if not output.tokens:
                raise APIError("the prompt fills the model's window; shorten it", code="context_length_exceeded")
        return outputs

    def _partial_deltas(self, call: Call[Output]) -> Iterator[Delta]:
        for partial in call.partials():
            choice = self._choice(partial.id, partial.sample)
            sent = self._sent.setdefault(choice, [])
            if tokens := partial.sure_tokens(len(sent)):
                sent += [token.id for token in tokens]
                yield Delta(choice, tokens)

    def _last_delta(self, output: Output) -> Delta:
        choice = self._choice(output.id, output.index)
        sent = self._sent.pop(choice, [])
        if output.token_ids[: len(sent)] != sent:
            raise APIError("this strategy changed tokens that were already sent; ask again without stream", "stream")
        if output.index == 0:
            self.prompt_tokens += len(output.prompt_ids)
            self.cached_tokens += output.timing.cached_tokens or 0
        self.completion_tokens += len(output.tokens)
        return Delta(choice, output.tokens[len(sent) :], is_last=True, output=output)

    def _choice(self, prompt_id: str, index: int) -> int:
        return list(self._prompts).index(prompt_id) * self._profile.outputs + index


def _field_for(prompt: str | list[Any]) -> str:
    if isinstance(prompt, str):
        return "prompt"
    return "prompt_ids" if isinstance(prompt[0], int) else "messages"
