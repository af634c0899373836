"""The operations that a back end provides to the fast runner. Each back end has its own type of tensor."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from decodecli.models.arrays import Floats
from decodecli.models.logits import Logits
from decodecli.models.runners.fast.batch import TokenBatch

PAD_SLOT = 0  # Padding rows write their keys and values to this slot, and nothing reads it.

Tensor = Any
RawWeights = NDArray[Any]  # Weights in the checkpoint's type: float32, float16, or the bits of bfloat16 as uint16.
# "gelu" is the tanh approximation. The two gated activations return activation(first half) * second half.
Activation = Literal["relu", "gelu", "exact_gelu", "geglu", "swiglu"]


def widen(values: RawWeights) -> Floats:
    if values.dtype == np.uint16:
        return (values.astype(np.uint32, order="C") << 16).view(np.float32)
    return np.ascontiguousarray(values, np.float32)


class DeviceBatch(NamedTuple):
    """A TokenBatch on the back end's device. The back end may pad the end of each tensor."""

    tokens: Tensor
    positions: Tensor
    slot_mapping: Tensor
    logits_rows: Tensor
    hidden_rows: Tensor
    table: Any  # Both tables are in the form that the back end's attention needs.
    cross_table: Any


class Ops(Protocol):
    name: str
    causal_batch_size: int  # The batch sizes beyond which the back end gains no speed.
    encoder_decoder_batch_size: int

    def matrix(self, weight: RawWeights) -> Tensor:
        """Convert weights [outputs, inputs] to the form that `linear` and `embed` take."""

    def tensor(self, values: RawWeights) -> Tensor: ...

    def to_device(self, batch: TokenBatch) -> DeviceBatch:
        """Upload everything that a step needs from the host, in one transfer."""

    def to_host(
        self, logits: Tensor, summaries: Tensor, whole: Sequence[bool], others: Sequence[Tensor]
    ) -> tuple[list[Logits], list[Floats]]:
        """Download the summaries, the rows of `logits` that are marked as `whole`, and `others`, in one transfer.

        No other operation waits for the device.
        """

    def track_tokens(self, tokens: Sequence[int]) -> None: ...

    def summarise(self, logits: Tensor) -> Tensor:
        """Reduce each row of logits to the numbers that the host should download."""

    def concat(self, parts: Sequence[Tensor], axis: int = 0) -> Tensor: ...

    def embed(self, table: Tensor, ids: Tensor) -> Tensor: ...

    def linear(self, x: Tensor, matrix: Tensor, bias: Tensor = None, residual: Tensor = None) -> Tensor: ...

    def norm(self, x: Tensor, weight: Tensor, bias: Tensor | None, epsilon: float) -> Tensor:
        """LayerNorm with a bias, or RMSNorm without. `weight` [groups, width] covers the first groups of each row."""

    def tanh(self, x: Tensor) -> Tensor: ...

    def activate(self, name: Activation, x: Tensor) -> Tensor: ...

    def rotary(self, frequencies: Floats) -> Callable[[Tensor], Tensor]:
        """Return a function from positions [rows] to RoPE's `cos_sin` [rows, 2, half]."""

    def rotate(self, qkv: Tensor, cos_sin: Tensor, heads: int) -> None:
        """Apply RoPE in place, to the first 2 * half values of the first `heads` heads of [rows, heads, width]."""

    def new_cache(self, kv_heads: int, slots: int, width: int) -> Tensor:
        """Allocate one layer's KV cache [2, kv_heads, slots, at least width], filled with zeros."""

    def write_kv(self, kv: Tensor, cache: Tensor, slots: Tensor) -> None:
        """Write keys and values [rows, 2 * kv_heads, width] to their slots."""

    def attention_metadata(self, batch: DeviceBatch, window: int | None = None, relative: Tensor = None) -> Any:
        """Describe self-attention for this batch, once for all layers.

        `relative` [heads, 2 * reach + 1] is a bias indexed by key position minus query position, clamped to the reach.
        """

    def cross_attention_metadata(self, batch: DeviceBatch) -> Any: ...

    def attend(self, qkv: Tensor, cache: Tensor, metadata: Any, scale: float | None = None, cap: float = 0) -> Tensor:
        """Write keys and values, then attend: [rows, heads + 2 * kv_heads, width] to [rows, heads * width].

        For cross-attention, `qkv` holds only queries. `scale` defaults to 1 / sqrt(width). With a `cap`, a score is
        cap * tanh(scale * dot / cap).
        """
