"""Formats deltas as OpenAI's JSON. A full response is built from the same deltas as a stream."""

import math
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from decodecli import Token
from decodecli.server.completion import CompletionRequest, Delta, Echo

Json = dict[str, Any]

_MINUS_INFINITY = -9999.0  # JSON has no infinity, and OpenAI writes this number instead.
_DECODE_FIELDS = ("id", "profile", "finish_reason", "seed", "notes")  # OpenAI's format has no place for these.


class Formatter:
    response_object: str
    chunk_object: str

    def __init__(self, request: CompletionRequest) -> None:
        self._request = request
        self._created = int(time.time())
        self._characters: Counter[int] = Counter()  # The length of each choice's text so far.

    def chunk(self, delta: Delta) -> Json:
        usage = {"usage": None} if self._request.body.stream_options.include_usage else {}
        return self._head(self.chunk_object) | {"choices": [self._choice([delta])]} | usage

    def usage_chunk(self) -> Json:
        return self._head(self.chunk_object) | {"choices": [], "usage": self._usage()}

    def response(self, deltas: Sequence[Delta]) -> Json:
        by_choice: dict[int, list[Delta]] = {}
        for delta in deltas:
            by_choice.setdefault(delta.choice, []).append(delta)
        choices = [self._choice(own) for _, own in sorted(by_choice.items())]
        return self._head(self.response_object) | {"choices": choices, "usage": self._usage()}

    def _choice(self, deltas: Sequence[Delta]) -> Json:
        last = deltas[-1]
        choice: Json = {"index": last.choice, "finish_reason": "length" if last.is_last else None}
        if output := last.output:
            choice["finish_reason"] = "length" if output.finish_reason in ("length", "context") else "stop"
            choice["decode"] = {name: getattr(output, name) for name in _DECODE_FIELDS}
        return choice | self._content(deltas)

    def _content(self, deltas: Sequence[Delta]) -> Json:
        """The text and log-probabilities of one choice, whose form depends on the route."""
        raise NotImplementedError

    def _head(self, kind: str) -> Json:
        return {"id": self._request.id, "object": kind, "created": self._created, "model": self._request.body.model}

    def _usage(self) -> Json:
        request = self._request
        return {
            "prompt_tokens": request.prompt_tokens,
            "completion_tokens": request.completion_tokens,
            "total_tokens": request.prompt_tokens + request.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": request.cached_tokens},
        }


class ChatFormatter(Formatter):
    response_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def _content(self, deltas: Sequence[Delta]) -> Json:
        tokens = [token for delta in deltas for token in delta.tokens]
        message = {"content": "".join(token.text for token in tokens)}
        if deltas[0].choice not in self._characters:  # Only a choice's first chunk has the role.
            message["role"] = "assistant"
        self._characters[deltas[0].choice] += len(message["content"])
        logprobs = None
        if self._request.top_logprobs is not None:
            # An EOS or a stop string is not part of the content, but the first bytes of a character are.
            shown = [token for token in tokens if token.text or "\ufffd" in token.label]
            logprobs = {"content": list(map(self._logprobs, shown)), "refusal": None}
        return {"delta" if self._request.body.stream else "message": message, "logprobs": logprobs}

    def _logprobs(self, token: Token) -> Json:
        top = [
            {"token": one.text, "logprob": _finite(one.logprob), "bytes": _bytes_of(one.text)}
            for one in token.alternatives[: self._request.top_logprobs]
        ]
        own = {"token": token.text, "logprob": _finite(token.logprob), "bytes": list(token.text.encode())}
        return own | {"top_logprobs": top}


class CompletionFormatter(Formatter):
    response_object = chunk_object = "text_completion"

    def _content(self, deltas: Sequence[Delta]) -> Json:
        start = self._characters[deltas[0].choice]
        text = ""
        rows: list[tuple[Any, ...]] = []
        for delta in deltas:
            if delta.echo:
                rows += self._echo_rows(delta.echo)
                text += delta.echo.text
            for token in delta.tokens:
                rows.append(self._logprobs_row(token.text or token.label, token, start + len(text)))
                text += token.text
        self._characters[deltas[0].choice] += len(text)
        logprobs = None
        if self._request.top_logprobs is not None:
            names = ("tokens", "token_logprobs", "top_logprobs", "text_offset")
            logprobs = {name: [row[column] for row in rows] for column, name in enumerate(names)}
        return {"text": text, "logprobs": logprobs}

    def _echo_rows(self, echo: Echo) -> Iterator[tuple[Any, ...]]:
        offset = 0
        for piece, token in zip(echo.pieces, [None, *echo.scored], strict=False):
            yield self._logprobs_row(piece.text or piece.label, token, min(offset, len(echo.text)))
            # A special token takes room in the text only if the prompt spelled it out.
            is_spelled = not piece.text and echo.text.startswith(piece.label, offset)
            offset += len(piece.label if is_spelled else piece.text)

    def _logprobs_row(self, text: str, token: Token | None, offset: int) -> tuple[Any, ...]:
        if token is None:  # A prompt's first token has no context, and so no probability.
            return text, None, None, offset
        top: dict[str, float] = {}
        for one in token.alternatives[: self._request.top_logprobs]:
            top.setdefault(text if one.id == token.id else one.text, _finite(one.logprob))
        top.setdefault(text, _finite(token.logprob))
        return text, _finite(token.logprob), top, offset


def _finite(logprob: float) -> float:
    return logprob if math.isfinite(logprob) else _MINUS_INFINITY


def _bytes_of(label: str) -> list[int] | None:
    return None if "\ufffd" in label else list(label.encode())
