"""Incremental detokenization, in which the tokens' pieces join to the whole text, and other token-text helpers."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import groupby
from typing import NamedTuple

import numpy as np

from decodecli.errors import DecodeError
from decodecli.models.arrays import Ints
from decodecli.models.vocabulary import Codec, Vocabulary

_REPLACEMENT = "\ufffd"
_LONGEST_PARTIAL_CHARACTER = 3  # In bytes of UTF-8.


@dataclass(frozen=True)
class Detokenizer:
    """The state of detokenization after some tokens. It is immutable, so that branches can share it."""

    codec: Codec
    context: tuple[int, ...] = ()  # Earlier tokens, which are decoded too so that the next keeps its leading space.
    pending: tuple[int, ...] = ()  # Tokens that end in the middle of a character, and wait for the rest of it.
    emitted: int = 0  # The number of characters of `pending` that were already returned.
    skips_special: bool = True
    prompt_tail: str = ""  # Rolled-back text of the prompt. The first tokens spell it, but it is not output.

    @staticmethod
    def after(codec: Codec, tokens: Sequence[int]) -> "Detokenizer":
        """The state for text that continues `tokens`."""
        return Detokenizer(codec, _context(codec, tokens))

    def hides(self, token: int) -> bool:
        return self.skips_special and self.codec.is_special(token)

    def hidden_spelling(self, token: int) -> str:
        """How a special token that the text leaves out is written. It is empty for every other token."""
        return label(self.codec, token) if self.hides(token) else ""

    def advance(self, token: int) -> tuple[str, "Detokenizer"]:
        """The text that `token` completes, and the state after it."""
        piece, detokenizer = self._advance(token)
        if not self.prompt_tail:
            return piece, detokenizer
        if self.prompt_tail.startswith(piece):
            return "", replace(detokenizer, prompt_tail=self.prompt_tail.removeprefix(piece))
        return piece.removeprefix(self.prompt_tail), replace(detokenizer, prompt_tail="")

    def _advance(self, token: int) -> tuple[str, "Detokenizer"]:
        if self.hides(token):
            return "", self
        if self.codec.is_special(token):
            return self.flush() + label(self.codec, token), self._moved_to(_any_word(self.codec))
        pending = (*self.pending, token)
        text = self._decode(pending)
        if text.endswith(_REPLACEMENT) and not self._is_whole(token):
            ready = max(len(text.rstrip(_REPLACEMENT)), len(text) - _LONGEST_PARTIAL_CHARACTER, self.emitted)
            return text[self.emitted : ready], replace(self, pending=pending, emitted=ready)
        return text[self.emitted :], self._moved_to(_context(self.codec, pending))

    def flush(self) -> str:
        """The text of an incomplete character, for an output that ends here."""
        return self._decode(self.pending)[self.emitted :] if self.pending else ""

    def _moved_to(self, context: tuple[int, ...]) -> "Detokenizer":
        return Detokenizer(self.codec, context, skips_special=self.skips_special)

    def _decode(self, tokens: tuple[int, ...]) -> str:
        before = self.codec.decode(self.context)
        whole = self.codec.decode(self.context + tokens)
        return whole[len(before) :] if whole.startswith(before) else self.codec.decode(tokens)

    def _is_whole(self, token: int) -> bool:
        """Whether the token really spells U+FFFD, and is not just part of a character that decodes as U+FFFD."""
        return self.codec.encode(self.codec.decode([token]))[-1:] == [token]


class Piece(NamedTuple):
    id: int
    text: str  # The texts of consecutive pieces join to the whole text.
    label: str  # The token as it is shown on its own.


def split(codec: Codec, tokens: Sequence[int]) -> list[Piece]:
    found = []
    detokenizer = Detokenizer(codec)
    for token in tokens:
        text, detokenizer = detokenizer.advance(token)
        found.append(Piece(token, text, label(codec, token)))
    if detokenizer.pending:
        found[-1] = found[-1]._replace(text=found[-1].text + detokenizer.flush())
    return found


def _context(codec: Codec, tokens: Sequence[int]) -> tuple[int, ...]:
    last = next((token for token in reversed(tokens) if not codec.is_special(token)), None)
    if last is None:
        return ()
    # Part of a character would corrupt the text after it, so a whole word is used in its place.
    return _any_word(codec) if _REPLACEMENT in codec.decode([last]) else (last,)


@lru_cache(4)
def _any_word(codec: Codec) -> tuple[int, ...]:
    return tuple(codec.encode("a"))


@lru_cache(4)
def _any_word_text(codec: Codec) -> str:
    return codec.decode(_any_word(codec))


@lru_cache(1 << 16)
def label(codec: Codec, token: int) -> str:
    """A token's text on its own, for tables. A special token is written out."""
    spelling = codec.spelling(token)
    if spelling is None:
        return f"<id {token}>"
    if codec.is_special(token):
        return spelling
    piece, detokenizer = Detokenizer.after(codec, codec.encode("a")).advance(token)
    return piece + detokenizer.flush()


@lru_cache(2)
def token_texts(vocabulary: Vocabulary) -> list[str]:
    """Each token's text when it follows a word. A special token's is empty, and part of a character is U+FFFD."""
    codec = vocabulary.codec
    word = _any_word(codec)
    start = len(_any_word_text(codec))
    is_text = [not codec.is_special(token) and codec.spelling(token) is not None for token in range(vocabulary.size)]
    return [codec.decode((*word, token))[start:] if is_text[token] else "" for token in range(vocabulary.size)]


@lru_cache(64)
def tokens_spelling(vocabulary: Vocabulary, text: str) -> Ints:
    """The ids of the tokens that can come first in spelling `text`: those that start it, and those that it starts."""
    return np.flatnonzero(
        [bool(own) and (own.startswith(text) or text.startswith(own)) for own in token_texts(vocabulary)]
    )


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
    """Tokenize text that follows other text, without the space that SentencePiece adds at the start of a text."""
    plain = codec.encode(text)
    context = list(_any_word(codec))
    wanted = _any_word_text(codec) + text
    if codec.decode(context + plain) == wanted:
        return plain
    for start in "\n.0":  # These characters seldom merge with what follows.
        anchor = codec.encode(start)
        joined = codec.encode(start + text)
        if joined[: len(anchor)] == anchor and codec.decode(context + joined[len(anchor) :]) == wanted:
            return joined[len(anchor) :]
    return plain


def is_in_a_word(character: str) -> bool:
    """False for scripts without letter case, such as Chinese and Thai, which mostly put no spaces between words."""
    return character.isdigit() or character.lower() != character.upper()


def single_token(vocabulary: Vocabulary, key: str, name: int | str) -> int:
    """The id of a token that the profile key `key` names by its id or by its text."""
    tokens = [name] if isinstance(name, int) else encode_continuation(vocabulary.codec, name)
    if len(tokens) != 1:
        raise DecodeError(f"{key}: {name!r} is not one token for this model but {tokens}", "give an id", key=key)
    vocabulary.check(key, tokens)
    return tokens[0]
