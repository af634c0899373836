"""The view of a model's tokens that strategies and stages are given."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol

from decodecli.errors import DecodeError

# A byte-level BPE spells each of these unprintable bytes as a character from U+0100 on, and any other byte as itself.
_UNPRINTABLE = [*range(33), *range(127, 161), 173]
_BYTE_OF = {chr(byte): byte for byte in range(256)} | {chr(256 + at): byte for at, byte in enumerate(_UNPRINTABLE)}


class Codec(Protocol):
    def __hash__(self) -> int: ...

    def encode(self, text: str) -> list[int]:
        """Tokenize `text` without adding special tokens."""

    def decode(self, ids: Sequence[int]) -> str:
        """Detokenize `ids`, dropping special tokens and leaving spaces as they are."""

    def spelling(self, token: int) -> str | None:
        """The token's entry in the tokenizer's vocabulary, if it has one."""

    def is_special(self, token: int) -> bool: ...

    def serialised(self) -> str | None:
        """The tokenizer as the text of a tokenizer.json, if it has that form."""


@dataclass(frozen=True)
class Vocabulary:
    codec: Codec
    size: int  # The number of logits.
    eos_ids: tuple[int, ...]
    unknown_ids: tuple[int, ...] = ()  # The ids that have a logit but no token.

    def check(self, key: str, ids: Iterable[int], error: type[DecodeError] = DecodeError) -> None:
        """Raise `error` for an id that is out of range. `key` is a profile key, or a phrase such as "the prompt"."""
        for token in ids:
            if not 0 <= token < self.size:
                cause = f"{key}: token id {token} is outside this model's range, 0 to {self.size - 1}"
                raise error(cause, key=key if key.isidentifier() else None)


def token_bytes(codec: Codec, token: int, label: str) -> bytes:
    """The bytes for which a token stands. `label` is its decoded text, from which any part of a character is lost."""
    spelling = codec.spelling(token)
    if spelling and (not label or "\ufffd" in label):
        return spelled_bytes(spelling) or label.encode()
    return label.encode()


def spelled_bytes(spelling: str) -> bytes | None:
    """The bytes of a byte-level BPE's token, or of a byte token of SentencePiece. None for any other spelling."""
    if byte := re.fullmatch("<0x([0-9A-F]{2})>", spelling):
        return bytes.fromhex(byte[1])
    if all(character in _BYTE_OF for character in spelling):
        return bytes(_BYTE_OF[character] for character in spelling)
    return None
