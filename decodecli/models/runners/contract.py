"""The interface between the engine and a runner: tokens in, logits out."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol

from decodecli.models.arrays import Floats
from decodecli.models.logits import SUMMARY_ONLY, Logits, LogitsSpec


class KVState(Protocol):
    """An immutable handle on a sequence's KV cache up to one token, which can be extended any number of times.

    The memory is freed when the last reference to the state, or to a state that extends it, is dropped.
    """

    @property
    def size(self) -> int:
        """The bytes that this state holds in addition to the state that it extends."""


@dataclass(frozen=True, eq=False)
class ForwardInput:
    """A sequence's share of a forward pass: any number of new tokens, after an earlier state or from the start."""

    tokens: tuple[int, ...]
    state: Any = None  # The KVState to extend. None starts a new sequence.
    source: tuple[int, ...] = ()  # The encoder's input, when an encoder-decoder starts a sequence.
    layers: frozenset[int] = frozenset()  # The hidden states to return, as indices into transformers' `hidden_states`.
    logits_at: tuple[int, ...] = (-1,)  # The logits to return, as negative, ascending indices into `tokens`.
    spec: LogitsSpec = SUMMARY_ONLY  # What to return for each of those logits.


@dataclass(frozen=True, eq=False)
class ForwardOutput:
    """The results for a ForwardInput. The values at a position depend only on the tokens up to that position."""

    states: Sequence[KVState | None]  # The state after each token, or None where the runner cannot resume.
    logits: Sequence[Logits]  # The logits for each entry of `logits_at`.
    hidden: Mapping[int, Floats]  # The hidden states by layer: [tokens, width], float32.
    encoded: KVState | None = None  # The state before the first token, if the input had a `source` to encode.


@dataclass(frozen=True)
class ModelShape:
    vocabulary: int  # The number of logits.
    layers: int  # The number of decoder layers.
    window: int | None  # The decoder's context length, or None if it has no limit.
    encoder_decoder: bool = False
    source_window: int | None = None  # The encoder's context length.
    token_bytes: int = 0  # The size of one token's KV cache.
    pair_bytes: int = 0  # Attention's temporary memory for each pair of prompt tokens, if no window bounds it.
    tied: bool = False  # Whether the LM head shares its weights with the embeddings.
    pool_bytes: int | None = None  # The limit on the KV cache's size. With None, only the host's memory limits it.
    state_bytes: int = 0  # The size of one sequence's recurrent state.


# An attention model has a state after every token. A recurrent model has one only at the end of each ForwardInput.
Resumes = Literal["anywhere", "at_ends", "never"]
HiddenStates = Literal["all", "last", "none"]


@dataclass(frozen=True)
class Capabilities:
    """What a runner can do. A setting that needs more is refused before decoding starts."""

    resumes: Resumes = "anywhere"
    hidden_states: HiddenStates = "all"  # The layers whose hidden states a forward pass can return.
    lm_head: bool = True  # Whether each of those layers can be an early exit.
    batch_size: int = 128  # The default number of sequences in a forward pass. A larger batch gains no speed.


class Runner(Protocol):
    name: str
    backend: str
    device: str
    dtype: str
    shape: ModelShape
    capabilities: Capabilities

    @property
    def pass_count(self) -> int:
        """The forward passes so far. `forward` needs several if the model cannot take its inputs in one batch."""

    def forward(self, inputs: Sequence[ForwardInput]) -> list[ForwardOutput]:
        """Return an output for each input. A call that raises leaves the runner and all earlier states usable."""

    def track_tokens(self, tokens: Sequence[int]) -> None:
        """Include these tokens in every summary of logits, so that masking them needs no transfer from the device."""

    def set_pool_size(self, size: int) -> None:
        """Limit the size of the KV cache, in bytes. Call this before any state is stored."""
