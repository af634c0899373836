"""Runs one request on the workbench, and reports its progress as deltas."""

import secrets
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from decodecli import Call, DecodeError, Output, Token, Workbench
from decodecli.records.choices import choice_scores
from decodecli.records.output import DEFAULT_ALTERNATIVES, strict_json, with_failure
from decodecli.records.thinking import ThoughtScan
from decodecli.server import sizing
from decodecli.server.admission import Arrival, Steps, Turn
from decodecli.server.logprobs import Scored, Scorer
from decodecli.server.profiles import ServedProfiles
from decodecli.server.protocol import LOGGED_FIELDS, MAX_NOTES, APIError, ChatBody, CompletionBody
from decodecli.server.settings import read_settings
from decodecli.server.tool_calls import CallPart, Parts, ReplyReader, whole_calls

_FULL_WINDOW = DecodeError("the prompt fills the model's window", "shorten it", kind="context_length")


class Echo(NamedTuple):
    """A prompt that is sent back in front of each of its outputs."""

    text: str
    tokens: Sequence[Scored]


class Ending(NamedTuple):
    """The fields of a choice's record for which OpenAI's format has no place."""

    id: str
    profile: str
    finish_reason: str
    seed: int | None
    notes: list[str]
    choice_scores: Any = None  # Only a record of `classify` has these.


class Delta(NamedTuple):
    """The next part of one choice. It holds only what the reply needs, since it may wait long for a slow client."""

    choice: int
    text: str = ""
    tokens: Sequence[Scored] = ()  # This is empty unless log-probabilities were asked for.
    echo: Echo | None = None
    ending: Ending | None = None  # Only a choice's last delta has this.
    thought: str | None = None  # In a chat, the part of a thought, which `text` then leaves out.
    calls: Sequence[CallPart] = ()
    finish_reason: str | None = None  # OpenAI's name for the ending.


@dataclass
class _Streamed:
    reader: ReplyReader
    ids: list[int] = field(default_factory=list)  # The tokens that have been sent.
    length: int = 0  # The output's length when it was last looked at.


class CompletionRequest:
    def __init__(
        self, body: ChatBody | CompletionBody, served: ServedProfiles, log: Callable[[Output], None], arrival: Arrival
    ) -> None:
        """`log` receives each record before the client does."""
        self.body = body
        self.model = served.model_name if body.model is None else body.model
        self.settings = settings = read_settings(body, served.find(self.model), served.chat_format)
        self.id = f"{'chatcmpl' if isinstance(body, ChatBody) else 'cmpl'}-{secrets.token_hex(12)}"
        self.prompt_tokens = self.cached_tokens = 0
        self.completion_tokens = 0.0  # The outputs that `select` keeps share the count of the others.
        self._log = log
        self._arrival = arrival
        self._streamed: dict[tuple[str, int], _Streamed] = {}  # By the prompt's id and the output's index.

        prompts: list[Any]
        if isinstance(body, ChatBody):
            if body.top_logprobs and not body.logprobs:
                raise APIError("top_logprobs needs logprobs to be true", "top_logprobs")
            self.top_logprobs = body.top_logprobs if body.logprobs else None  # None asks for no log-probabilities.
            assert settings.chat
            prompts = [settings.chat.prompt]
        else:
            self.top_logprobs = body.logprobs
            is_single = isinstance(body.prompt, str) or isinstance(body.prompt[0], int)
            prompts = [body.prompt] if is_single else list(body.prompt)
        sizing.check_counts(prompts, settings)
        ids = [self.id] if len(prompts) == 1 else [f"{self.id}-{index}" for index in range(len(prompts))]
        self._prompts = dict(zip(ids, prompts, strict=True))
        self._choices_per_prompt = settings.profile.outputs * settings.copies
        self._first_choice = {name: index * self._choices_per_prompt for index, name in enumerate(ids)}
        self._echoes = isinstance(body, CompletionBody) and body.echo
        self._alternatives = max(self.top_logprobs or 0, DEFAULT_ALTERNATIVES)

    def measure(self, bench: Workbench) -> Steps[int]:
        """Yield the largest size that the reply can have, or refuse the request."""
        prompts = list(self._prompts.values())
        echo = self._echoes or not self.settings.generates  # Either way, each prompt is split into its tokens.
        yield (yield from sizing.measure(bench, prompts, self.settings, echo=echo, alternatives=self.top_logprobs or 0))

    def steps(self, bench: Workbench) -> Steps[list[Delta]]:
        """Yield the new deltas. The first list, which may be empty, shows that the request was accepted."""
        self._scorer = Scorer(bench, self.top_logprobs or 0)
        if self._echoes or not self.settings.generates:
            # Scoring comes first, because it leaves the prompt in the prefix cache for generation.
            yield from self._echo(bench)
        if self.settings.generates:
            yield from self._generate(bench)

    def _echo(self, bench: Workbench) -> Steps[list[Delta]]:
        scores = self._echoes and self.top_logprobs is not None
        if scores and bench.is_encoder_decoder:
            raise APIError("an encoder-decoder model cannot score its prompt; leave out echo or logprobs", "echo")
        pieces = {}
        for name, prompt in self._prompts.items():
            pieces[name] = bench.tokenize(prompt)
            sizing.check_length(bench, len(pieces[name]), "prompt", echo=True)
            yield None
        scored: dict[str, list[Scored]] = {}
        if scores:
            scored = {name: self._scorer.prompt(own, ()) for name, own in pieces.items() if len(own) == 1}
            ids = {name: [piece.id for piece in own] for name, own in pieces.items() if len(own) > 1}
            texts = [{"id": name, "prompt_ids": own[:1], "reference_ids": own[1:]} for name, own in ids.items()]
            with closing(bench.score(texts, alternatives=self._alternatives)) as call:
                while not call.ended:
                    for output in (yield from self._poll(call)):
                        self._record(output)
                        scored[output.id] = self._scorer.prompt(pieces[output.id], output.tokens)
                        yield None
                    yield Turn.STEP

        deltas = []
        for name, prompt in self._prompts.items():
            text = prompt if isinstance(prompt, str) else "".join(piece.text for piece in pieces[name])
            echo = Echo(text, scored.get(name, ())) if self._echoes else None
            ending = None
            if not self.settings.generates:
                self.prompt_tokens += len(pieces[name])
                ending = Ending(name, self.settings.profile.name, "length", None, self.settings.notes)
            deltas += [
                Delta(self._first_choice[name] + at, echo=echo, ending=ending, finish_reason=ending and "length")
                for at in range(self._choices_per_prompt)
            ]
        yield deltas

    def _generate(self, bench: Workbench) -> Steps[list[Delta]]:
        fields = self.body.model_dump(include=LOGGED_FIELDS, exclude_none=True)
        records = [{"id": name, _field_for(prompt): prompt, **fields} for name, prompt in self._prompts.items()]
        is_first = True
        with closing(bench.generate(records, self.settings.profile, alternatives=self._alternatives)) as call:
            while not call.ended:
                for output in (yield from self._poll(call)):
                    yield self._last_deltas(output)
                if self.body.stream and ((deltas := list(self._partial_deltas(call))) or is_first):
                    yield deltas
                is_first = False
                if not call.ended:
                    yield Turn.STEP

    def _poll(self, call: Call[Output]) -> Generator[None, None, list[Output]]:
        """The outputs that have finished. If any has failed, all of them are logged, and the whole request fails."""
        outputs = []
        while finished := call.poll(enough=1):
            for output in finished:
                is_empty = not output.tokens and not output.failure
                outputs.append(with_failure(output, _FULL_WINDOW) if is_empty else output)
                yield None
        if failure := next((output.failure for output in outputs if output.failure), None):
            for output in outputs:
                self._record(output)
                yield None
            # The error's place is the step that failed.
            raise APIError.from_error(failure, self.settings.fields, with_place=True)
        return outputs

    def _record(self, output: Output, **fields: Any) -> None:
        """Log an output with its times and further fields. A plug-in's field of the same name takes their place."""
        timing = replace(output.timing, request_seconds=self._arrival.seconds_since())
        self._log(replace(output, timing=timing, extra={"time": self._arrival.time, **fields} | output.extra))

    def _notes(self, output: Output) -> list[str]:
        settings = self.settings
        notes = list(settings.notes)
        is_cut_off = output.finish_reason == "length" and len(output.tokens) == settings.profile.common.max_new_tokens
        if is_cut_off and settings.length_note:
            notes.insert(0, settings.length_note)
        return [*notes, *output.notes]

    def _partial_deltas(self, call: Call[Output]) -> Iterator[Delta]:
        for partial in call.partials():
            streamed = self._stream(partial.id, partial.sample, partial.first_scan)
            if partial.length == streamed.length:  # The output is waiting for its turn, or has ended.
                continue
            streamed.length = partial.length
            if tokens := partial.sure_tokens(len(streamed.ids)):
                streamed.ids += [token.id for token in tokens]
                yield from self._deltas(partial.id, partial.sample, streamed.reader.read(tokens), tokens)

    def _last_deltas(self, output: Output) -> list[Delta]:
        """Log a finished output, and return what has not been sent of it."""
        streamed = self._stream(output.id, output.index, output.first_scan)
        del self._streamed[output.id, output.index]
        sent, reader = streamed.ids, streamed.reader
        tokens = output.tokens[len(sent) :]
        parts = reader.read(tokens, output.finish_reason)
        notes = [*self._notes(output), *dict.fromkeys(reader.notes)]
        calls = {"tool_calls": whole_calls(reader.calls)} if reader.calls else {}
        self._record(replace(output, notes=notes), **calls)
        if output.token_ids[: len(sent)] != sent:
            raise APIError("this strategy changed tokens that were already sent; ask again without stream", "stream")
        if output.index == 0:
            self.prompt_tokens += len(output.prompt_ids)
            self.cached_tokens += output.timing.cached_tokens or 0
        self.completion_tokens += self.settings.copies * output.extra.get("spent_tokens", len(output.tokens))
        if len(notes) > MAX_NOTES:
            notes = [*notes[: MAX_NOTES - 1], f"{len(notes) - MAX_NOTES + 1:,} more notes are left out"]
        scores = strict_json(output.extra["choice_scores"]) if choice_scores(output.extra) else None
        ending = Ending(output.id, output.profile, output.finish_reason, output.seed, notes, scores)
        deltas = self._deltas(output.id, output.index, parts, tokens)
        finish_reason = reader.finish_reason(output.finish_reason)
        return [delta._replace(ending=ending, finish_reason=finish_reason) for delta in deltas]

    def _stream(self, prompt_id: str, index: int, scan: ThoughtScan) -> _Streamed:
        if (prompt_id, index) not in self._streamed:
            # Only a chat's message has fields for the thought and for calls. A completion's text is the whole output.
            reader = self.settings.chat.new_reader(scan) if self.settings.chat else ReplyReader(ThoughtScan(tags=()))
            self._streamed[prompt_id, index] = _Streamed(reader)
        return self._streamed[prompt_id, index]

    def _deltas(self, prompt_id: str, index: int, parts: Parts, tokens: Sequence[Token]) -> list[Delta]:
        """One delta for each copy of an output."""
        scored = () if self.top_logprobs is None else list(map(self._scorer.token, tokens))
        first = self._first_choice[prompt_id] + index
        return [
            Delta(first + copy, parts.content, scored, thought=parts.thought, calls=parts.calls)
            for copy in range(self.settings.copies)
        ]


def _field_for(prompt: str | list[Any]) -> str:
    if isinstance(prompt, str):
        return "prompt"
    return "prompt_ids" if isinstance(prompt[0], int) else "messages"
