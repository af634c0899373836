"""What every strategy shares, in token ids: where an output starts, which tokens are forced, and where it ends."""

import math
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from decodecli.decoding.text import Cursor
from decodecli.engine.edges import Edge
from decodecli.models.vocabulary import Vocabulary
from decodecli.records.output import FinishReason


class Healed(NamedTuple):
    """A last token that was taken back, and that the output must spell from a position on."""

    of: Literal["prompt", "prefix", "force"]
    position: int
    token: int


@dataclass(frozen=True, kw_only=True)
class Rules:
    # A context is a model and a prompt, and each reads the whole output. Tokens are scored by the first.
    contexts: tuple[Edge, ...]
    aside: tuple[Edge, ...] = ()  # Contexts that a stage reads only when it wants to.
    layers: frozenset[int] = frozenset()  # Those whose hidden states the stages need, under the first context.
    vocabulary: Vocabulary
    cursor: Cursor  # Where the output's text begins.
    max_new_tokens: int
    room: float = math.inf  # The new tokens that the model's window can hold.
    stride: int | None = None  # For one context: a full window moves on by this many tokens, and the output goes on.
    min_new_tokens: int = 0
    prefix: tuple[int, ...] = ()
    given: tuple[int, ...] = ()  # How a branch or a scored text starts, the prefix included.
    imposed: frozenset[int] = frozenset()  # The positions in `given` that are forced. The rest score as if chosen.
    recalled: Sequence[Mapping[str, Any]] = ()  # The terms of the first of those tokens, where a record gave them.
    healed: tuple[Healed, ...] = ()
    forced_eos: int | None = None
    stop_strings: Sequence[str] = ()
    stop_sequences: Sequence[list[int]] = ()
    on_logprobs: bool = False  # Whether stages see log-probabilities rather than logits.
    outputs: int = 1
    alternatives: int = 0
    seed: int = 0

    @property
    def start(self) -> tuple[int, ...]:
        """What the decoder reads first: the prompt, or an encoder-decoder's start token."""
        return self.contexts[0].tokens

    @property
    def source(self) -> tuple[int, ...]:
        """What the encoder reads, if there is one."""
        return self.contexts[0].origin.source

    @property
    def prompt(self) -> tuple[int, ...]:
        return self.source or self.start

    @property
    def limit(self) -> int:
        return int(min(self.max_new_tokens, self.room))

    def forced_after(self, length: int) -> int | None:
        """The token that must follow an output of that length, whatever the stages say."""
        if length < len(self.given):
            is_forced = length in self.imposed or length < len(self.prefix)
            return self.given[length] if is_forced else None
        if length < len(self.prefix):
            return self.prefix[length]
        return self.forced_eos if length + 1 == self.max_new_tokens else None

    def view_at(self, length: int) -> range:
        """The positions, counted from the prompt's start, of the window in which the next token is predicted."""
        window = self.contexts[0].origin.runner.shape.window
        if self.stride is None or window is None:
            return range(sys.maxsize)
        overflow = len(self.start) + length - window
        first = 0 if overflow < 0 else (overflow // self.stride + 1) * self.stride
        return range(first, first + window)

    def may_stop_at(self, length: int) -> bool:
        return length >= max(self.min_new_tokens, len(self.given))

    def limit_at(self, length: int) -> FinishReason | None:
        if length >= self.max_new_tokens:
            return "length"
        return "context" if length >= self.room else None
