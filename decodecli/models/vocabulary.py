"""The view of a model's tokens that strategies and stages are given."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol

from decodecli.errors import DecodeError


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
