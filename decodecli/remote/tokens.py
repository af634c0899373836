"""Lines up the tokens that a server lists with the text that it returns, since the two rarely match exactly."""

import codecs
import math
from collections.abc import Sequence

from decodecli.records.output import Alternative, Token, unlisted_token
from decodecli.remote.api import Candidate, Listed

_NO_LOGPROB = -9999.0  # OpenAI and vLLM write this for a token whose log-probability they do not give.


def pieces_of(listed: Sequence[Listed]) -> list[str]:
    """The text that each token adds. A character belongs to the token that completes it."""
    decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
    return [decoder.decode(_bytes_of(token)) for token in listed]


def aligned(text: str, listed: Sequence[Listed], alternatives: int) -> list[Token]:
    """Tokens whose texts join to exactly `text`. Text that no listed token covers becomes an unlisted token.

    The listed tokens may hold more than the text, such as an EOS, a stop string or a code fence that the server has
    removed. They may also hold less, as when llama.cpp leaves out the tokens before a stop string.
    """
    pieces = pieces_of(listed)
    joined = "".join(pieces)
    start = joined.find(text)
    if start < 0:
        start = next((at for at in (0, len(joined) - len(joined.lstrip())) if text.startswith(joined[at:])), -1)
    if start < 0 or not listed:
        return [unlisted_token(text)] if text else []
    tokens = []
    at = -start
    for token, piece in zip(listed, pieces, strict=True):
        tokens.append(_token(token, text[max(at, 0) : max(at + len(piece), 0)], alternatives))
        at += len(piece)
    return [*tokens, unlisted_token(text[at:])] if at < len(text) else tokens


def _token(token: Listed, text: str, alternatives: int) -> Token:
    known = [(logprob, other) for other in token.top_logprobs or () if (logprob := _logprob(other)) is not None]
    known.sort(key=lambda pair: -pair[0])
    logprob = _logprob(token)
    # The rank is known only if the token is among the alternatives, because every likelier one is then too.
    ranks = (rank for rank, (value, other) in enumerate(known, 1) if (value, other.token) == (logprob, token.token))
    return Token(
        id=token.id,
        text=text,
        label=_label(token),
        logprob=logprob,
        final_logprob=None,
        rank=next(ranks, None),
        entropy=None,
        kept=None,
        forced=False,
        alternatives=[Alternative(other.id, _label(other), value) for value, other in known[:alternatives]],
        terms={},
    )


def _logprob(token: Candidate) -> float | None:
    value = token.logprob
    return value if value is not None and math.isfinite(value) and value > _NO_LOGPROB else None


def _bytes_of(token: Candidate) -> bytes:
    if token.bytes and all(0 <= byte < 256 for byte in token.bytes):
        return bytes(token.bytes)
    return token.token.encode(errors="replace")


def _label(token: Candidate) -> str:
    return _bytes_of(token).decode(errors="replace")
