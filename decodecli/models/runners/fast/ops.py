"""The operations that a forward pass is written in. Tensors are the back end's own."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from decodecli.models.arrays import Floats, Ints
from decodecli.models.logits import Logits

SCRATCH = 0  # The slot that padding writes to. Nothing reads it.

Tensor = Any
Stored = NDArray[Any]  # weights as the checkpoint has them: float32, float16, or bfloat16's bits as uint16


def widen(values: Stored) -> Floats:
    if values.dtype == np.uint16:
        return (values.astype(np.uint32, order="C") << 16).view(np.float32)
    return np.ascontiguousarray(values, np.float32)


def _no_rows() -> Ints:
    return np.zeros(0, np.int64)


@dataclass(frozen=True)
class Rows:
    """The tokens of one step. Nothing is padded: a prompt is just one row for each of its tokens."""

    tokens: Ints  # [rows]
    paths: NDArray[np.int32]  # The slots of every path in the step, one path after another.
    spans: NDArray[np.int32]  # [rows, 2]: the part of `paths` that each row sees, ending with its own slot.
    scored: Ints = field(default_factory=_no_rows)  # The rows whose logits are wanted.
    inspected: Ints = field(default_factory=_no_rows)  # The rows whose hidden states are wanted.

    @property
    def positions(self) -> Ints:
        return self.spans[:, 1] - self.spans[:, 0] - 1


class Sent(NamedTuple):
    """A step's rows, where the back end computes. It may pad each of these at its end."""

    tokens: Tensor
    positions: Tensor
    scored: Tensor
    inspected: Tensor
    layout: Any  # Whatever the back end's attention needs.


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

    def visibility(self, sent: Sent, window: int | None) -> Any:
        """Which slots each row attends to. Made once for all layers."""

    def attend(
        self, qkv: Tensor, cache: Tensor, visibility: Any, scale: float | None = None, cap: float | None = None
    ) -> Tensor:
        """Caches keys and values, then attends. [rows, heads + 2 kv_heads, width] to [rows, heads * width].

        A score is cap * tanh(scale * dot / cap). By default there is no cap, and the scale is 1 / sqrt(width).
        """
