"""Events in OpenAI's shapes. A whole reply is the same pieces as a stream's, joined."""

import math
import time
from collections.abc import Sequence
from typing import Any

from decodecli.records.output import Token
from decodecli.server.orders import Echo, Event, Order

Json = dict[str, Any]

_IMPOSSIBLE = -9999.0  # What OpenAI writes for -inf.
_FINISH_REASONS = {"length": "length", "context": "length"}  # Any other is a stop.


class Reply:
    whole_object: str
    chunk_object: str

    def __init__(self, order: Order) -> None:
        self._order = order
        self._alternatives = order.alternatives
        self._created = int(time.time())

    def chunk(self, event: Event) -> Json:
        usage = {"usage": None} if self._order.body.stream_options.include_usage else {}
        return self._head(self.chunk_object) | {"choices": [self.choice([event], streamed=True)]} | usage

    def usage_chunk(self) -> Json:
        return self._head(self.chunk_object) | {"choices": [], "usage": self._usage()}

    def whole(self, events: Sequence[Event]) -> Json:
        by_choice: dict[int, list[Event]] = {}
        for event in events:
            by_choice.setdefault(event.choice, []).append(event)
        choices = [self.choice(own, streamed=False) for _, own in sorted(by_choice.items())]
        return self._head(self.whole_object) | {"choices": choices, "usage": self._usage()}

    def choice(self, events: Sequence[Event], *, streamed: bool) -> Json:
        last = events[-1]
        choice: Json = {"index": last.choice, "finish_reason": "length" if last.ends else None}
        if output := last.output:
            choice["finish_reason"] = _FINISH_REASONS.get(output.finish_reason, "stop")
            # What OpenAI's fields have no place for, and what finds the record in the log.
            own = {name: getattr(output, name) for name in ("id", "profile", "finish_reason", "seed", "notes")}
            choice["decode"] = own
        return choice

    def _head(self, kind: str) -> Json:
        return {"id": self._order.id, "object": kind, "created": self._created, "model": self._order.body.model}

    def _usage(self) -> Json:
        order = self._order
        return {
            "prompt_tokens": order.prompt_tokens,
            "completion_tokens": order.new_tokens,
            "total_tokens": order.prompt_tokens + order.new_tokens,
            "prompt_tokens_details": {"cached_tokens": order.cached_tokens},
        }


class ChatReply(Reply):
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, order: Order) -> None:
        super().__init__(order)
        self._begun: set[int] = set()

    def choice(self, events: Sequence[Event], *, streamed: bool) -> Json:
        tokens = [token for event in events for token in event.tokens]
        message = {"content": "".join(token.text for token in tokens)}
        if events[0].choice not in self._begun:
            self._begun.add(events[0].choice)
            message["role"] = "assistant"
        logprobs = None
        if self._alternatives is not None:
            # A turn's end and a stop are no part of the content, but the start of a character is.
            shown = [token for token in tokens if token.text or "\ufffd" in token.label]
            logprobs = {"content": list(map(self._scored, shown)), "refusal": None}
        return super().choice(events, streamed=streamed) | {
            "delta" if streamed else "message": message,
            "logprobs": logprobs,
        }

    def _scored(self, token: Token) -> Json:
        others = [
            {"token": one.text, "logprob": _finite(one.logprob), "bytes": _bytes_of(one.text)}
            for one in token.alternatives[: self._alternatives]
        ]
        own = {"token": token.text, "logprob": _finite(token.logprob), "bytes": list(token.text.encode())}
        return own | {"top_logprobs": others}


class CompletionReply(Reply):
    whole_object = chunk_object = "text_completion"

    def __init__(self, order: Order) -> None:
        super().__init__(order)
        self._lengths: dict[int, int] = {}  # Of each choice's text so far.

    def choice(self, events: Sequence[Event], *, streamed: bool) -> Json:
        start = self._lengths.get(events[0].choice, 0)
        text = ""
        rows = []
        for event in events:
            if event.echo:
                rows += self._echo_rows(event.echo)
                text += event.echo.text
            for token in event.tokens:
                rows.append(self._row(token.text or token.label, token, start + len(text)))
                text += token.text
        self._lengths[events[0].choice] = start + len(text)
        logprobs = None
        if self._alternatives is not None:
            names = ("tokens", "token_logprobs", "top_logprobs", "text_offset")
            logprobs = {name: [row[column] for row in rows] for column, name in enumerate(names)}
        return super().choice(events, streamed=streamed) | {"text": text, "logprobs": logprobs}

    def _echo_rows(self, echo: Echo) -> list[tuple[Any, ...]]:
        rows = []
        offset = 0
        for piece, token in zip(echo.pieces, [None, *echo.scored], strict=False):
            rows.append(self._row(piece.text or piece.label, token, min(offset, len(echo.text))))
            # A special token takes room in the text only if the prompt spelled it out.
            is_spelled = not piece.text and echo.text.startswith(piece.label, offset)
            offset += len(piece.label if is_spelled else piece.text)
        return rows

    def _row(self, text: str, token: Token | None, offset: int) -> tuple[Any, ...]:
        if token is None:  # Nothing comes before a prompt's first token.
            return text, None, None, offset
        likeliest: dict[str, float] = {}
        for one in token.alternatives[: self._alternatives]:
            likeliest.setdefault(text if one.id == token.id else one.text, _finite(one.logprob))
        likeliest.setdefault(text, _finite(token.logprob))
        return text, _finite(token.logprob), likeliest, offset


def _finite(logprob: float) -> float:
    return logprob if math.isfinite(logprob) else _IMPOSSIBLE


def _bytes_of(label: str) -> list[int] | None:
    return None if "\ufffd" in label else list(label.encode())
