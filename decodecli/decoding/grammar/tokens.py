"""Builds llguidance's view of a model's vocabulary, and finds the characters that the vocabulary cannot spell."""

from functools import cache, lru_cache
from typing import Any

from decodecli.decoding.detokenize import label
from decodecli.errors import needs_extra
from decodecli.models.vocabulary import Codec, Vocabulary, spelled_bytes

_LONGEST_TOKEN = 64  # In bytes.
_MAX_ALTERNATIVES = 20_000  # Of one rule in a grammar. llguidance's default, 2,000, is too few for a list of names.


def library() -> Any:
    return needs_extra("llguidance", "grammar")


@lru_cache(2)
def tokenizer_for(vocabulary: Vocabulary) -> Any:
    llguidance = library()
    eos = list(vocabulary.eos_ids)
    try:
        return llguidance.LLTokenizer(vocabulary.codec.serialised() or "{}", n_vocab=vocabulary.size, eos_token=eos)
    except ValueError:  # llguidance loads only byte-level tokenizers. Others are given as a list of texts.
        return llguidance.LLTokenizer(llguidance.TokenizerWrapper(_Spellings(vocabulary)), eos_token=eos)


def new_matcher(tokenizer: Any, grammar: str) -> Any:
    """A parser at the grammar's start. Compiling a large grammar takes a second, so each job gets a copy."""
    return _compiled_matcher(tokenizer, grammar).deep_copy()


@lru_cache(8)
def _compiled_matcher(tokenizer: Any, grammar: str) -> Any:
    limits = library().LLParserLimits(max_items_in_row=_MAX_ALTERNATIVES)
    return library().LLMatcher(tokenizer, grammar, log_level=0, limits=limits)


def byte_matcher(grammar: str) -> Any:
    """A parser whose tokens are the 256 bytes, for examining a grammar independently of any model."""
    return new_matcher(_byte_tokenizer(), grammar)


@cache
def _byte_tokenizer() -> Any:
    return library().LLTokenizer("byte")


def can_tokenise(vocabulary: Vocabulary, text: bytes) -> bool:
    """Whether the bytes survive tokenization. A tokenizer that lacks a token for some bytes silently drops them."""
    tokenizer = tokenizer_for(vocabulary)
    return bool(tokenizer.decode_bytes(tokenizer.tokenize_bytes(text)) == text)


def first_unspellable(vocabulary: Vocabulary, text: str) -> str | None:
    """The first character that is in no token, and cannot be put together from single bytes."""
    if can_tokenise(vocabulary, text.encode()):
        return None
    pieces = set(token_bytes(vocabulary))
    for character in dict.fromkeys(text):
        encoded = character.encode()
        in_bytes = all(bytes([byte]) in pieces for byte in encoded)
        if not in_bytes and not any(encoded in piece for piece in pieces):
            return character
    return None


def cannot_spell(character: str) -> str:
    shown = character if character.isprintable() else character.encode("unicode_escape").decode()
    return f"this tokenizer cannot spell `{shown}`"


@lru_cache(2)
def token_bytes(vocabulary: Vocabulary) -> list[bytes]:
    """The bytes of each token, by id. A special token has none."""
    tokenizer = tokenizer_for(vocabulary)
    return [
        b"" if tokenizer.is_special_token(token) else tokenizer.decode_bytes([token])
        for token in range(vocabulary.size)
    ]


def _own_bytes(codec: Codec, token: int) -> bytes:
    """A token's text as bytes. The label has lost any part of a character, which the spelling still shows."""
    text = label(codec, token)
    return ("\ufffd" in text and spelled_bytes(codec.spelling(token) or "")) or text.encode()


class _Spellings:
    bos_token_id = None

    def __init__(self, vocabulary: Vocabulary) -> None:
        codec = vocabulary.codec
        ids = range(vocabulary.size)
        self.eos_token_id = vocabulary.eos_ids[0]
        self.special_token_ids = [*filter(codec.is_special, ids), *vocabulary.unknown_ids]
        self.tokens = [_own_bytes(codec, token) for token in ids]
        self._ids = {text: token for token, text in enumerate(self.tokens) if not codec.is_special(token)}

    def __call__(self, text: bytes) -> list[int]:
        """Tokenize by longest match, because the tokenizer's own rules would add a space before the text."""
        ids = []
        while start := self._longest_start(text):
            ids.append(self._ids[start])
            text = text.removeprefix(start)
        return ids

    def _longest_start(self, text: bytes) -> bytes:
        start = text[:_LONGEST_TOKEN]
        while start and start not in self._ids:
            start = start[:-1]
        return start
