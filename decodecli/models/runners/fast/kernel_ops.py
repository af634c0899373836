"""The ops on the CPU kernel: float32 arithmetic on NumPy arrays, with no torch."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from decodecli.models.arrays import Floats, Ints
from decodecli.models.kernel import CPU_BACKEND, default_threads, native, padded_head
from decodecli.models.logits import Logits, rows_of
from decodecli.models.runners.fast.ops import Sent, Stored, widen
from decodecli.models.runners.fast.rows import Rows


class Packed(NamedTuple):
    panels: Stored  # [panels, inputs, PANEL]: float32, float16, or bfloat16's bits
    outputs: int


class Visibility(NamedTuple):
    paths: Ints
    spans: Ints
    own: Ints | None = None  # The slots to fill first.
    bias: Floats | None = None  # [rows, heads, longest span]
    window: int = 0


class KernelOps:
    name = CPU_BACKEND

    def __init__(self) -> None:
        native.set_threads(default_threads())

    def matrix(self, weight: Stored) -> Packed:
        source = weight if weight.dtype in (np.uint16, np.float16) else weight.astype(np.float32, copy=False)
        panels = _aligned_zeros((-(-len(weight) // native.PANEL), weight.shape[1], native.PANEL), source.dtype)
        native.pack(source, panels)
        return Packed(panels, len(weight))

    def tensor(self, values: Stored) -> Floats:
        return widen(values)

    def send(self, rows: Rows) -> Sent:
        return Sent(rows.tokens, rows.positions, rows.own, rows.scored, rows.inspected, rows.sight, rows.source)

    def to_host(self, tensors: Sequence[Floats]) -> list[Floats]:
        return list(tensors)

    def watch(self, tokens: Sequence[int]) -> None:
        """Every token's logit is on the host already."""

    def summarise(self, logits: Floats) -> Floats:
        return logits[:, :0]  # The host has the whole rows.

    def rows_of(self, logits: Floats, summaries: Floats) -> list[Logits]:
        return rows_of(logits)

    def stack(self, parts: Sequence[Floats]) -> Floats:
        return np.concatenate(parts) if len(parts) > 1 else parts[0]

    def rotary(self, frequencies: Floats) -> Callable[[Ints], Floats]:
        def turns(positions: Ints) -> Floats:
            # The angles are rounded as transformers rounds them.
            angles = (positions.astype(np.float32)[:, None] * frequencies).astype(np.float64)
            return np.stack([np.cos(angles), np.sin(angles)], axis=1).astype(np.float32)

        return turns

    def embed(self, table: Packed, ids: Ints) -> Floats:
        """Read from the packed form, so that tied embeddings are held once."""
        panel, column = np.divmod(ids, native.PANEL)
        interleaved = table.panels.dtype == np.uint16
        return widen(table.panels[panel, :, column % 8 * 2 + column // 8 if interleaved else column])

    def linear(self, x: Floats, matrix: Packed, bias: Floats | None = None, residual: Floats | None = None) -> Floats:
        out = np.empty((len(x), matrix.outputs), np.float32)
        native.linear(x, matrix.panels, bias, residual, out)
        return out

    def norm(self, x: Floats, weight: Floats, bias: Floats | None, epsilon: float) -> Floats:
        groups = x.reshape(len(x), -1, weight.shape[1])
        out = np.empty_like(groups)
        native.norm(groups, weight, bias, epsilon, out)
        return out.reshape(x.shape)

    def join(self, parts: Sequence[Floats]) -> Floats:
        return np.concatenate(parts, axis=1)

    def tanh(self, x: Floats) -> Floats:
        return np.tanh(x)

    def relu(self, x: Floats) -> Floats:
        return _activated(native.relu, x, x.shape[1])

    def gelu(self, x: Floats) -> Floats:
        return _activated(native.gelu, x, x.shape[1])

    def exact_gelu(self, x: Floats) -> Floats:
        return _activated(native.exact_gelu, x, x.shape[1])

    def swiglu(self, x: Floats) -> Floats:
        return _activated(native.swiglu, x, x.shape[1] // 2)

    def geglu(self, x: Floats) -> Floats:
        return _activated(native.geglu, x, x.shape[1] // 2)

    def rotate(self, qkv: Floats, turns: Floats, heads: int) -> None:
        native.rotate(qkv, turns, heads)

    def new_cache(self, kv_heads: int, slots: int, width: int, old: Floats | None) -> Floats:
        cache = _aligned_zeros((2, kv_heads, slots, padded_head(width)), np.float32)
        if old is not None:
            cache[:, :, : old.shape[2]] = old
        return cache

    def keep(self, kv: Floats, cache: Floats, slots: Ints) -> None:
        rows, _, width = kv.shape
        cache[:, :, slots, :width] = kv.reshape(rows, 2, -1, width).transpose(1, 2, 0, 3)

    def visibility(self, sent: Sent, window: int | None = None, relative: Floats | None = None) -> Visibility:
        bias = None
        if relative is not None:
            ahead = np.arange(sent.sight.lengths.max()) - sent.positions[:, None]  # [rows, longest span]
            bias = relative.take(ahead + relative.shape[1] // 2, axis=1, mode="clip").transpose(1, 0, 2)
        return Visibility(sent.sight.paths, sent.sight.spans, sent.own, bias, window or 0)

    def cross_visibility(self, sent: Sent) -> Visibility:
        return Visibility(sent.source.paths, sent.source.spans)

    def attend(
        self, qkv: Floats, cache: Floats, visibility: Visibility, scale: float | None = None, cap: float | None = None
    ) -> Floats:
        rows, heads, width = qkv.shape
        if visibility.own is not None:
            heads -= 2 * cache.shape[1]
        out = np.empty((rows, heads * width), np.float32)
        paths, spans, own, bias, window = visibility
        native.attend(qkv, cache[0], cache[1], paths, spans, own, bias, window, out, scale or 0, cap or 0)
        return out


def _activated(function: Callable[[Floats, Floats], None], x: Floats, width: int) -> Floats:
    out = np.empty((len(x), width), np.float32)
    function(x, out)
    return out


def _aligned_zeros(shape: tuple[int, ...], dtype: Any) -> Stored:
    """Starting on a cache line, so that no vector load straddles two."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    raw = np.zeros(size + 64, np.uint8)
    start = -raw.ctypes.data % 64
    return np.ndarray(shape, dtype, raw, start)
