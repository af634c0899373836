"""What the engine asks of a model: tokens in, logits out."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Protocol

from decodecli.decoding.options import Options
from decodecli.models.arrays import Floats


@dataclass(frozen=True, eq=False)
class Feed:
    """One row of a forward pass: either a whole prompt, or one token after an earlier node."""

    tokens: tuple[int, ...]
    state: Any = None  # the earlier node's state; None starts a new sequence
    source: tuple[int, ...] = ()  # the encoder's input, when an encoder-decoder starts a sequence
    layers: frozenset[int] = frozenset()  # indices into transformers' `hidden_states`
    keep: int = 1  # how many of the last positions need logits


@dataclass(frozen=True, eq=False)
class Node:
    """A point in the token tree that the model has read.

    `state` is the runner's own and never changes, so a node can be extended any number of times, at any step.
    Its cache is freed when the last reference to it, or to a descendant's state, is dropped.
    """

    state: Any
    logits: Floats  # [keep, vocabulary], float32
    hidden: Mapping[int, Floats]  # layer -> [tokens fed, width], float32
    _heads: dict[int, list[tuple[int, float]]] = field(default_factory=dict, init=False)

    @cached_property
    def raw(self) -> Options:
        """The model's own prediction, summarised once for all the jobs that share this node."""
        return Options.dense(self.logits[-1])

    def likeliest(self, count: int) -> list[tuple[int, float]]:
        if count not in self._heads:
            self._heads[count] = [(token, self.raw.logprob(token)) for token in self.raw.head(count)]
        return self._heads[count]


@dataclass(frozen=True)
class ModelShape:
    vocabulary: int  # number of logits
    layers: int  # of the decoder
    window: int | None  # positions that the decoder can hold; None for no limit
    encoder_decoder: bool = False
    source_window: int | None = None
    token_bytes: int = 0  # of cache, for each token
    pair_bytes: int = 0  # for each pair of a prompt's tokens, where attention is held whole and no window bounds it


class Runner(Protocol):
    name: str
    backend: str
    device: str
    dtype: str
    shape: ModelShape

    def forward(self, feeds: Sequence[Feed]) -> list[Node]:
        """One node for each feed. A call that raises leaves every earlier node usable."""
        ...
