"""What the engine asks of a model: tokens in, logits out."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol

from decodecli.models.arrays import Floats
from decodecli.models.logits import Logits


class KVState(Protocol):
    """A runner's cache up to one token. It never changes, so it can be extended any number of times, at any step.

    The cache is freed when the last reference to the state, or to one that extends it, is dropped.
    """

    @property
    def size(self) -> int:
        """The bytes that it holds beyond the state that it extends."""


@dataclass(frozen=True, eq=False)
class ForwardInput:
    """One row of a forward pass: any number of tokens, after an earlier state or from the start."""

    tokens: tuple[int, ...]
    state: Any = None  # None starts a new sequence.
    source: tuple[int, ...] = ()  # The encoder's input, when an encoder-decoder starts a sequence.
    layers: frozenset[int] = frozenset()  # Indices into transformers' `hidden_states`.
    logits_at: tuple[int, ...] = (-1,)  # Negative, ascending indices into `tokens`.


@dataclass(frozen=True, eq=False)
class ForwardOutput:
    """What the model made of a feed. The numbers at a position depend on the tokens up to it, and on nothing else."""

    states: Sequence[KVState | None]  # One after each token; None where the runner could not go on from there.
    logits: Sequence[Logits]  # One for each of `logits_at`.
    hidden: Mapping[int, Floats]  # By layer: [tokens, width], float32
    encoded: KVState | None = None  # The state before the first token, where the feed had a source to encode.


@dataclass(frozen=True)
class ModelShape:
    vocabulary: int  # The number of logits.
    layers: int  # Of the decoder.
    window: int | None  # The positions that the decoder can hold; None for no limit.
    encoder_decoder: bool = False
    source_window: int | None = None
    token_bytes: int = 0  # Of cache, for each token.
    pair_bytes: int = 0  # For each pair of a prompt's tokens, where attention is held whole and no window bounds it.
    tied: bool = False  # Whether the head is the table of embeddings.
    pool_bytes: int | None = None  # The cache's own budget. With none, it grows in the host's memory.


# Attention keeps a state after every token. A recurrent model has one only where a feed ends.
Resumes = Literal["anywhere", "at_ends", "never"]


@dataclass(frozen=True)
class Capabilities:
    """What a runner can do. A setting that needs more is refused before decoding starts."""

    resumes: Resumes = "anywhere"
    hidden_states: Literal["all", "last", "none"] = "all"  # The layers whose hidden states a pass can return.
    lm_head: bool = True  # Whether `Runner.head` works.
    batch_size: int = 128  # The default number of rows in a pass, beyond which it gains no speed.


class Runner(Protocol):
    name: str
    backend: str
    device: str
    dtype: str
    shape: ModelShape
    capabilities: Capabilities

    def forward(self, feeds: Sequence[ForwardInput]) -> list[ForwardOutput]:
        """One reading for each feed. A call that raises leaves the runner, and every earlier state, usable."""
        ...

    def head(self, states: Floats) -> Floats:
        """The model's last matrix alone, with no norm before it: [rows, width] to [rows, vocabulary], float32."""
        ...

    def watch(self, tokens: Sequence[int]) -> None:
        """Summaries of logits will list these however unlikely they are, so that stages can remove them."""
        ...

    def fix_pool(self, size: int) -> None:
        """Give the cache a budget of its own, in bytes, before any state is kept."""
        ...
