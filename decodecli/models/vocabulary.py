"""What strategies and stages may know about a model's tokens."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol

from decodecli.errors import DecodeError


class Codec(Protocol):
    def __hash__(self) -> int: ...

    def encode(self, text: str) -> list[int]:
        """Adds no special tokens."""
        ...

    def decode(self, ids: Sequence[int]) -> str:
        """Drops special tokens and cleans nothing up."""
        ...

    def spelling(self, token: int) -> str | None:
        """The token's entry in the tokenizer's table, if it has one."""
        ...

    def is_special(self, token: int) -> bool: ...

    def serialised(self) -> str | None:
        """As a tokenizer.json, if it can be one."""
        ...


@dataclass(frozen=True)
class Vocabulary:
    codec: Codec
    size: int  # number of logits
    eos_ids: tuple[int, ...]
    unknown_ids: tuple[int, ...] = ()  # logits that have no token

    def check(self, key: str, ids: Iterable[int]) -> None:
        for token in ids:
            if not 0 <= token < self.size:
                raise DecodeError(f"{key}: token id {token} is outside this model's range, 0 to {self.size - 1}")
