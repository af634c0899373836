"""The operations that a forward pass is written in. Tensors are the back end's own."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from decodecli.models.arrays import Floats
from decodecli.models.logits import Logits
from decodecli.models.runners.fast.rows import Rows

SCRATCH = 0  # The slot that padding writes to. Nothing reads it.

Tensor = Any
Stored = NDArray[Any]  # weights as the checkpoint has them: float32, float16, or bfloat16's bits as uint16


def widen(values: Stored) -> Floats:
    if values.dtype == np.uint16:
        return (values.astype(np.uint32, order="C") << 16).view(np.float32)
    return np.ascontiguousarray(values, np.float32)


class Sent(NamedTuple):
    """A step's `Rows`, where the back end computes. It may pad each of these at its end."""

    tokens: Tensor
    positions: Tensor
    own: Tensor
    scored: Tensor
    inspected: Tensor
    sight: Any  # In the form that the back end's attention needs.
    source: Any


class Ops(Protocol):
    name: str

    def matrix(self, weight: Stored) -> Tensor:
        """[outputs, inputs], in the form that `linear` and `embed` want."""

    def tensor(self, values: Stored) -> Tensor: ...

    def send(self, rows: Rows) -> Sent:
        """All that a step needs from the host, at once."""

    def to_host(self, tensors: Sequence[Tensor]) -> list[Floats]:
        """All at once. No other op waits for the device."""

    def watch(self, tokens: Sequence[int]) -> None: ...

    def summarise(self, logits: Tensor) -> Tensor:
        """What the host should get of each row."""

    def rows_of(self, logits: Tensor, summaries: Floats) -> list[Logits]: ...

    def stack(self, parts: Sequence[Tensor]) -> Tensor:
        """Each [rows, width], end to end."""

    def rotary(self, frequencies: Floats) -> Callable[[Tensor], Tensor]:
        """A function from positions to what `rotate` takes."""

    def embed(self, table: Tensor, ids: Tensor) -> Tensor: ...

    def linear(
        self, x: Tensor, matrix: Tensor, bias: Tensor | None = None, residual: Tensor | None = None
    ) -> Tensor: ...

    def norm(self, x: Tensor, weight: Tensor, bias: Tensor | None, epsilon: float) -> Tensor:
        """LayerNorm with a bias, RMSNorm without. `weight` [groups, width] covers each row's first groups."""

    def join(self, parts: Sequence[Tensor]) -> Tensor:
        """Each [rows, width], side by side."""

    def tanh(self, x: Tensor) -> Tensor: ...

    def relu(self, x: Tensor) -> Tensor: ...

    def gelu(self, x: Tensor) -> Tensor:
        """In its tanh form."""

    def exact_gelu(self, x: Tensor) -> Tensor: ...

    def geglu(self, x: Tensor) -> Tensor:
        """gelu(first half) * second half."""

    def swiglu(self, x: Tensor) -> Tensor:
        """silu(first half) * second half."""

    def rotate(self, qkv: Tensor, turns: Tensor, heads: int) -> None:
        """In place, on the first heads of [rows, heads, width].

        `turns` is [rows, 2, half]: cosines, sines. Only the first 2 * half numbers of a head turn.
        """

    def new_cache(self, kv_heads: int, slots: int, width: int, old: Tensor | None) -> Tensor:
        """One layer's keys and values, [2, kv_heads, slots, at least width], starting with those of `old`."""

    def keep(self, kv: Tensor, cache: Tensor, slots: Tensor) -> None:
        """Caches keys and values, [rows, 2 kv_heads, width]."""

    def visibility(self, sent: Sent, window: int | None = None, relative: Tensor | None = None) -> Any:
        """How rows attend to their own paths. Made once for all layers.

        `relative` [heads, 2 reach + 1] is a bias by a key's position less the query's, held within the reach.
        """

    def cross_visibility(self, sent: Sent) -> Any:
        """How rows attend to their sources."""

    def attend(
        self, qkv: Tensor, cache: Tensor, visibility: Any, scale: float | None = None, cap: float | None = None
    ) -> Tensor:
        """Caches keys and values, then attends. [rows, heads + 2 kv_heads, width] to [rows, heads * width].

        Cross-attention is given queries alone.
        A score is cap * tanh(scale * dot / cap). By default there is no cap, and the scale is 1 / sqrt(width).
        """
