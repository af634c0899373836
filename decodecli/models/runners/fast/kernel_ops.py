"""The CPU kernel back end: float32 arithmetic on NumPy arrays, without importing torch."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from decodecli.models.arrays import Floats, Ints
from decodecli.models.kernel import CPU_BACKEND, default_threads, native, padded_head_width
from decodecli.models.logits import Logits, split_logits
from decodecli.models.runners.fast.batch import TokenBatch
from decodecli.models.runners.fast.ops import Activation, DeviceBatch, RawWeights, widen


class PackedMatrix(NamedTuple):
    panels: RawWeights  # [panels, inputs, PANEL]
    outputs: int


class AttentionMetadata(NamedTuple):
    paths: Ints
    spans: Ints
    slot_mapping: Ints | None = None  # The slots to write before attending. Cross-attention writes none.
    bias: Floats | None = None  # [rows, heads, longest span]
    window: int = 0


class KernelOps:
    name = CPU_BACKEND
    causal_batch_size = 32
    encoder_decoder_batch_size = 128

    def __init__(self) -> None:
        native.set_threads(default_threads())

    def matrix(self, weight: RawWeights) -> PackedMatrix:
        source = weight if weight.dtype in (np.uint16, np.float16) else weight.astype(np.float32, copy=False)
        panels = _aligned_zeros((-(-len(weight) // native.PANEL), weight.shape[1], native.PANEL), source.dtype)
        native.pack(source, panels)
        return PackedMatrix(panels, len(weight))

    def tensor(self, values: RawWeights) -> Floats:
        return widen(values)

    def to_device(self, batch: TokenBatch) -> DeviceBatch:
        tokens, positions, table, logits_rows, hidden_rows, cross_table = batch
        return DeviceBatch(tokens, positions, batch.slot_mapping, logits_rows, hidden_rows, table, cross_table)

    def to_host(
        self, logits: Floats, summaries: Floats, whole: Sequence[bool], others: Sequence[Floats]
    ) -> tuple[list[Logits], list[Floats]]:
        return split_logits(logits), list(others)

    def track_tokens(self, tokens: Sequence[int]) -> None:
        """All logits are on the host already, so there is nothing to track."""

    def summarise(self, logits: Floats) -> Floats:
        return logits[:, :0]  # The summaries are empty, because the host has the whole rows.

    def concat(self, parts: Sequence[Floats], axis: int = 0) -> Floats:
        return np.concatenate(parts, axis)

    def embed(self, table: PackedMatrix, ids: Ints) -> Floats:
        """Look the rows up in the packed matrix, so that tied embeddings are stored only once."""
        panel, column = np.divmod(ids, native.PANEL)
        interleaved = table.panels.dtype == np.uint16
        return widen(table.panels[panel, :, column % 8 * 2 + column // 8 if interleaved else column])

    def linear(
        self, x: Floats, matrix: PackedMatrix, bias: Floats | None = None, residual: Floats | None = None
    ) -> Floats:
        out = np.empty((len(x), matrix.outputs), np.float32)
        native.linear(x, matrix.panels, bias, residual, out)
        return out

    def norm(self, x: Floats, weight: Floats, bias: Floats | None, epsilon: float) -> Floats:
        groups = x.reshape(len(x), -1, weight.shape[1])
        out = np.empty_like(groups)
        native.norm(groups, weight, bias, epsilon, out)
        return out.reshape(x.shape)

    def tanh(self, x: Floats) -> Floats:
        return np.tanh(x)

    def activate(self, name: Activation, x: Floats) -> Floats:
        out = np.empty((len(x), x.shape[1] // 2 if name.endswith("glu") else x.shape[1]), np.float32)
        getattr(native, name)(x, out)
        return out

    def rotary(self, frequencies: Floats) -> Callable[[Ints], Floats]:
        def cos_sin(positions: Ints) -> Floats:
            # The angles are rounded to float32, as in transformers.
            angles = (positions.astype(np.float32)[:, None] * frequencies).astype(np.float64)
            return np.stack([np.cos(angles), np.sin(angles)], axis=1).astype(np.float32)

        return cos_sin

    def rotate(self, qkv: Floats, cos_sin: Floats, heads: int) -> None:
        native.rotate(qkv, cos_sin, heads)

    def new_cache(self, kv_heads: int, slots: int, width: int) -> Floats:
        return _aligned_zeros((2, kv_heads, slots, padded_head_width(width)), np.float32)

    def write_kv(self, kv: Floats, cache: Floats, slots: Ints) -> None:
        rows, _, width = kv.shape
        cache[:, :, slots, :width] = kv.reshape(rows, 2, -1, width).transpose(1, 2, 0, 3)

    def attention_metadata(
        self, batch: DeviceBatch, window: int | None = None, relative: Floats | None = None
    ) -> AttentionMetadata:
        bias = None
        if relative is not None:
            distances = np.arange(batch.table.lengths.max()) - batch.positions[:, None]  # [rows, longest span]
            bias = relative.take(distances + relative.shape[1] // 2, axis=1, mode="clip").transpose(1, 0, 2)
        return AttentionMetadata(batch.table.paths, batch.table.spans, batch.slot_mapping, bias, window or 0)

    def cross_attention_metadata(self, batch: DeviceBatch) -> AttentionMetadata:
        return AttentionMetadata(batch.cross_table.paths, batch.cross_table.spans)

    def attend(
        self, qkv: Floats, cache: Floats, metadata: AttentionMetadata, scale: float | None = None, cap: float = 0
    ) -> Floats:
        rows, heads, width = qkv.shape
        paths, spans, slot_mapping, bias, window = metadata
        if slot_mapping is not None:
            heads -= 2 * cache.shape[1]
        out = np.empty((rows, heads * width), np.float32)
        native.attend(qkv, cache[0], cache[1], paths, spans, slot_mapping, bias, window, out, scale or 0, cap)
        return out


def _aligned_zeros(shape: tuple[int, ...], dtype: Any) -> RawWeights:
    """An array that starts on a CPU cache line, so that no vector load straddles two lines."""
    raw = np.zeros(math.prod(shape) * np.dtype(dtype).itemsize + 64, np.uint8)
    return np.ndarray(shape, dtype, raw, -raw.ctypes.data % 64)
