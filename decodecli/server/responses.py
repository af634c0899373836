"""Formats deltas as OpenAI's JSON. A full response is built from the same deltas as a stream."""

import time
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import dropwhile, groupby
from typing import Any

from decodecli.render.safe import json_line
from decodecli.server.completion import CompletionRequest, Delta, Echo
from decodecli.server.logprobs import Candidate, Scored
from decodecli.server.protocol import Json
from decodecli.server.tool_calls import CallPart, whole_calls


class Formatter:
    response_object: str
    chunk_object: str

    def __init__(self, request: CompletionRequest) -> None:
        self._request = request
        self._created = int(time.time())
        self._characters: Counter[int] = Counter()  # The length of each choice's text so far.
        self._unfinished: dict[int, list[Delta]] = {}
        self._finished: dict[int, str] = {}  # Each choice as JSON text, which takes far less memory than its objects.

    def chunk(self, delta: Delta) -> Json:
        usage = {"usage": None} if self._request.body.stream_options.include_usage else {}
        return self._head(self.chunk_object) | {"choices": [self._choice([delta])]} | usage

    def usage_chunk(self) -> Json:
        return self._head(self.chunk_object) | {"choices": [], "usage": self._usage()}

    def add(self, delta: Delta) -> None:
        """Collect a delta for `response`."""
        self._unfinished.setdefault(delta.choice, []).append(delta)
        if delta.ending:
            self._finished[delta.choice] = json_line(self._choice(self._unfinished.pop(delta.choice)))

    def response(self) -> str:
        choices = ", ".join(self._finished.pop(index) for index in sorted(self._finished))
        head = json_line(self._head(self.response_object)).removesuffix("}")
        return f'{head}, "choices": [{choices}], "usage": {json_line(self._usage())}}}'

    def _choice(self, deltas: Sequence[Delta]) -> Json:
        last = deltas[-1]
        choice: Json = {"index": last.choice, "finish_reason": last.finish_reason}
        if ending := last.ending:
            choice["decode"] = ending._asdict()
            if ending.choice_scores is None:
                del choice["decode"]["choice_scores"]
        return choice | self._content(deltas)

    def _content(self, deltas: Sequence[Delta]) -> Json:
        """The text and log-probabilities of one choice, whose form depends on the route."""
        raise NotImplementedError

    def _head(self, kind: str) -> Json:
        return {"id": self._request.id, "object": kind, "created": self._created, "model": self._request.model}

    def _usage(self) -> Json:
        request = self._request
        completion_tokens = round(request.completion_tokens)
        return {
            "prompt_tokens": request.prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": request.prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": request.cached_tokens},
        }


class ChatFormatter(Formatter):
    response_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def _content(self, deltas: Sequence[Delta]) -> Json:
        message: Json = {"content": "".join(delta.text for delta in deltas)}
        if thoughts := [delta.thought for delta in deltas if delta.thought is not None]:
            message["reasoning_content"] = "".join(thoughts)
        if deltas[0].choice not in self._characters:  # Only a choice's first chunk has the role.
            message["role"] = "assistant"
        self._characters[deltas[0].choice] += len(message["content"])
        if parts := [part for delta in deltas for part in delta.calls]:
            message["tool_calls"] = _call_deltas(parts) if self._request.body.stream else whole_calls(parts)
            message["content"] = message["content"] or None
        logprobs = None
        if self._request.top_logprobs is not None:
            tokens = _in_content([token for delta in deltas for token in delta.tokens])
            content = [_entry(one.chosen) | {"top_logprobs": list(map(_entry, one.alternatives))} for one in tokens]
            logprobs = {"content": content, "refusal": None}
        return {"delta" if self._request.body.stream else "message": message, "logprobs": logprobs}


def _call_deltas(parts: Sequence[CallPart]) -> list[Json]:
    """One entry for each call that the parts belong to. Clients join the entries of later chunks by their `index`."""
    entries = []
    for number, group in groupby(parts, lambda part: part.number):
        own = list(group)
        [entry] = (
            whole_calls(own) if own[0].id else [{"function": {"arguments": "".join(one.arguments for one in own)}}]
        )
        entries.append({"index": number} | entry)
    return entries


def _in_content(tokens: Sequence[Scored]) -> list[Scored]:
    """An EOS or a stop string is not part of the content, but the first bytes of one of its characters are."""
    backwards = dropwhile(lambda token: not token.text, reversed(tokens))
    return [token for token in backwards if token.text or token.chosen.spelling.is_partial][::-1]


def _entry(candidate: Candidate) -> Json:
    return {"token": candidate.spelling.text, "logprob": candidate.logprob, "bytes": list(candidate.spelling.data)}


class CompletionFormatter(Formatter):
    response_object = chunk_object = "text_completion"

    def _content(self, deltas: Sequence[Delta]) -> Json:
        offset = self._characters[deltas[0].choice]
        text = ""
        rows: list[tuple[Any, ...]] = []
        for delta in deltas:
            if delta.echo:
                rows += _echo_rows(delta.echo)
                text += delta.echo.text
            at = offset + len(text)
            for token in delta.tokens:
                rows.append(_row(token, at))
                at += len(token.text)
            text += delta.text
        self._characters[deltas[0].choice] += len(text)
        logprobs = None
        if self._request.top_logprobs is not None:
            names = ("tokens", "token_logprobs", "top_logprobs", "text_offset")
            logprobs = {name: [row[column] for row in rows] for column, name in enumerate(names)}
        return {"text": text, "logprobs": logprobs}


def _echo_rows(echo: Echo) -> Iterator[tuple[Any, ...]]:
    offset = 0
    for token in echo.tokens:
        yield _row(token, min(offset, len(echo.text)))
        # A special token takes room in the text only if the prompt spelled it out.
        is_spelled = not token.text and echo.text.startswith(_name(token.chosen), offset)
        offset += len(_name(token.chosen) if is_spelled else token.text)


def _row(token: Scored, offset: int) -> tuple[Any, ...]:
    chosen = token.chosen
    own = _name(chosen)
    if chosen.logprob is None:
        return own, None, None, offset
    top: dict[str, float | None] = {}
    for one in token.alternatives:
        name = own if one.id == chosen.id else _name(one)
        # Two tokens can have the same text. The chosen or likelier one keeps it, and the other gets vLLM's form.
        is_taken = one.id != chosen.id and (name == own or name in top)
        top[f"token_id:{one.id}" if is_taken else name] = one.logprob
    top.setdefault(own, chosen.logprob)
    return own, chosen.logprob, top, offset


def _name(candidate: Candidate) -> str:
    """This route has no field for bytes, so OpenAI marks a token that holds part of a character."""
    spelling = candidate.spelling
    return f"bytes:{spelling.text}" if spelling.is_partial else spelling.text
