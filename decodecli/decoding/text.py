"""Tokens to text, a piece at a time, such that the pieces join to the whole."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import groupby
from typing import NamedTuple

from decodecli.errors import DecodeError
from decodecli.models.vocabulary import Codec, Vocabulary

_REPLACEMENT = "\ufffd"
_LONGEST_PARTIAL_CHARACTER = 3  # bytes


@dataclass(frozen=True)
class Cursor:
    """A position in an output's text. Immutable, so hypotheses fork for free."""

    codec: Codec
    context: tuple[int, ...] = ()  # It is decoded only so that the next token keeps its leading space.
    pending: tuple[int, ...] = ()  # Tokens that end inside a character.
    shown: int = 0  # The characters of `pending` that were already given out.
    skips_special: bool = True
    owed: str = ""  # The end of the prompt, which the output spells again, and which is no part of its text.

    @staticmethod
    def after(codec: Codec, tokens: Sequence[int]) -> "Cursor":
        """A cursor for text that continues `tokens`."""
        return Cursor(codec, _context(codec, tokens))

    def hides(self, token: int) -> bool:
        return self.skips_special and self.codec.is_special(token)

    def advance(self, token: int) -> tuple[str, "Cursor"]:
        piece, cursor = self._advance(token)
        if not self.owed:
            return piece, cursor
        if self.owed.startswith(piece):
            return "", replace(cursor, owed=self.owed.removeprefix(piece))
        return piece.removeprefix(self.owed), replace(cursor, owed="")

    def _advance(self, token: int) -> tuple[str, "Cursor"]:
        if self.hides(token):
            return "", self
        if self.codec.is_special(token):
            return self.flush() + label(self.codec, token), self._moved_to(_any_word(self.codec))
        pending = (*self.pending, token)
        text = self._read(pending)
        if text.endswith(_REPLACEMENT) and not self._stands_alone(token):
            ready = max(len(text.rstrip(_REPLACEMENT)), len(text) - _LONGEST_PARTIAL_CHARACTER, self.shown)
            return text[self.shown : ready], replace(self, pending=pending, shown=ready)
        return text[self.shown :], self._moved_to(_context(self.codec, pending))

    def flush(self) -> str:
        """What was held back, for an output that ends here."""
        return self._read(self.pending)[self.shown :] if self.pending else ""

    def _moved_to(self, context: tuple[int, ...]) -> "Cursor":
        return Cursor(self.codec, context, skips_special=self.skips_special)

    def _read(self, tokens: tuple[int, ...]) -> str:
        before = self.codec.decode(self.context)
        whole = self.codec.decode(self.context + tokens)
        return whole[len(before) :] if whole.startswith(before) else self.codec.decode(tokens)

    def _stands_alone(self, token: int) -> bool:
        """Tells a token that really spells U+FFFD from one that holds part of a character."""
        return self.codec.encode(self.codec.decode([token]))[-1:] == [token]


class Piece(NamedTuple):
    id: int
    text: str  # Joined, these are the whole text.
    label: str  # How it reads alone.


def split(codec: Codec, tokens: Sequence[int]) -> list[Piece]:
    found = []
    cursor = Cursor(codec)
    for token in tokens:
        text, cursor = cursor.advance(token)
        found.append(Piece(token, text, label(codec, token)))
    if cursor.pending:
        found[-1] = found[-1]._replace(text=found[-1].text + cursor.flush())
    return found


def _context(codec: Codec, tokens: Sequence[int]) -> tuple[int, ...]:
    last = next((token for token in reversed(tokens) if not codec.is_special(token)), None)
    if last is None:
        return ()
    # Part of a character would spoil what follows it, so a whole word stands in.
    return _any_word(codec) if _REPLACEMENT in codec.decode([last]) else (last,)


def _any_word(codec: Codec) -> tuple[int, ...]:
    return tuple(codec.encode("a"))


@lru_cache(1 << 16)
def label(codec: Codec, token: int) -> str:
    """How a token reads on its own, for tables. Special tokens show their spelling."""
    spelling = codec.spelling(token)
    if spelling is None:
        return f"<id {token}>"
    if codec.is_special(token):
        return spelling
    piece, cursor = Cursor.after(codec, codec.encode("a")).advance(token)
    return piece + cursor.flush()


@lru_cache(2)
def token_texts(vocabulary: Vocabulary) -> list[str]:
    """By id, each as it reads after a word. A special token has none, and part of a character is U+FFFD."""
    codec = vocabulary.codec
    word = _any_word(codec)
    start = len(codec.decode(word))
    is_text = [not codec.is_special(token) and codec.spelling(token) is not None for token in range(vocabulary.size)]
    return [codec.decode((*word, token))[start:] if is_text[token] else "" for token in range(vocabulary.size)]


@lru_cache(8)
def spelled_out(codec: Codec, tokens: tuple[int, ...]) -> str:
    """The text of the tokens, with the special ones written out."""
    text = ""
    for is_special, run in groupby(tokens, codec.is_special):
        if is_special:
            text += "".join(label(codec, token) for token in run)
        else:
            context = _any_word(codec) if text else ()
            text += codec.decode((*context, *run)).removeprefix(codec.decode(context))
    return text


@lru_cache(1 << 12)
def encode_continuation(codec: Codec, text: str) -> list[int]:
    """Tokens for text that follows other text, without the space that SentencePiece puts before a fresh one."""
    plain = codec.encode(text)
    context = codec.encode("a")
    wanted = codec.decode(context) + text
    if codec.decode(context + plain) == wanted:
        return plain
    for start in "\n.0":  # These characters seldom merge with what follows.
        anchor = codec.encode(start)
        joined = codec.encode(start + text)
        if joined[: len(anchor)] == anchor and codec.decode(context + joined[len(anchor) :]) == wanted:
            return joined[len(anchor) :]
    return plain


def is_in_a_word(character: str) -> bool:
    """Scripts without letter case, such as Chinese and Thai, mostly put no spaces between words."""
    return character.isdigit() or character.lower() != character.upper()


def single_token(vocabulary: Vocabulary, key: str, name: int | str) -> int:
    tokens = [name] if isinstance(name, int) else encode_continuation(vocabulary.codec, name)
    if len(tokens) != 1:
        raise DecodeError(f"{key}: {name!r} is not one token for this model but {tokens}", "give an id")
    vocabulary.check(key, tokens)
    return tokens[0]
