"""Tokens as a reply's `logprobs` list them: with their own bytes, and only the alternatives asked for."""

import math
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from decodecli import Piece, Token, Workbench

_MINUS_INFINITY = -9999.0  # JSON has no infinity, and OpenAI writes this number instead.


class Spelling(NamedTuple):
    data: bytes
    text: str  # As at OpenAI, a byte that is only part of a character is written as a backslash and its hex code.
    is_partial: bool

    @staticmethod
    def of(data: bytes) -> "Spelling":
        text = data.decode(errors="backslashreplace")
        return Spelling(data, text, text.encode() != data)


class Candidate(NamedTuple):
    id: int
    spelling: Spelling
    logprob: float | None  # A prompt's first token has no context, and so no probability.


class Scored(NamedTuple):
    text: str  # The text that the token adds. A character belongs to the token that completes it.
    chosen: Candidate
    alternatives: Sequence[Candidate]


class Scorer:
    def __init__(self, bench: Workbench, alternatives: int) -> None:
        self._spelling = cache(lambda token: Spelling.of(bench.token_bytes(token)))
        self._alternatives = alternatives

    def token(self, token: Token) -> Scored:
        alternatives = [
            Candidate(one.id, self._spelling(one.id), _finite(one.logprob))
            for one in token.alternatives[: self._alternatives]
        ]
        return Scored(token.text, self._chosen(token, _finite(token.logprob)), alternatives)

    def prompt(self, pieces: Sequence[Piece], tokens: Sequence[Token]) -> list[Scored]:
        """`tokens` score every piece but the first."""
        scored = [Scored(pieces[0].text, self._chosen(pieces[0], None), ())]
        for piece, token in zip(pieces[1:], map(self.token, tokens), strict=True):
            scored.append(Scored(piece.text, self._chosen(piece, token.chosen.logprob), token.alternatives))
        return scored

    def _chosen(self, token: Token | Piece, logprob: float | None) -> Candidate:
        """A whole token gives its bytes as the text has them, where it may have lost a space or a stop string."""
        spelling = self._spelling(token.id)
        if token.text and not spelling.is_partial and "\ufffd" not in token.text:
            spelling = Spelling.of(token.text.encode())
        return Candidate(token.id, spelling, logprob)


def _finite(logprob: float) -> float:
    return float(logprob) if math.isfinite(logprob) else _MINUS_INFINITY
