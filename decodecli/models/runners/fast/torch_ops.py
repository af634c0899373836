"""The torch back end, for cuda, mps, and any CPU that cannot use the kernel.

Between `to_device` and `to_host`, nothing waits for the device or depends on the host. Shapes come from padding.py.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from decodecli.models.arrays import Floats, Ints
from decodecli.models.devices import check_embedding
from decodecli.models.logits import Logits
from decodecli.models.runners import transfer
from decodecli.models.runners.fast.batch import SlotTable, TokenBatch
from decodecli.models.runners.fast.ops import PAD_SLOT, Activation, DeviceBatch, RawWeights
from decodecli.models.runners.fast.padding import make_buckets, pad

_ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "relu": functional.relu,
    "gelu": partial(functional.gelu, approximate="tanh"),
    "exact_gelu": functional.gelu,
    "geglu": partial(functional.gelu, approximate="tanh"),
    "swiglu": functional.silu,
}


class DeviceSlotTable(NamedTuple):
    lengths: Tensor  # [rows]: the number of slots that each row attends to.
    row_indices: Tensor  # [rows]: the index of each row among the buckets' padded rows.
    buckets: list[tuple[Tensor, Tensor]]  # The rows and the slots of each Bucket.

    @staticmethod
    def flatten(table: SlotTable) -> list[Ints]:
        buckets, row_indices = make_buckets(table)
        return [pad(table.lengths), pad(row_indices), *(array for bucket in buckets for array in bucket)]

    @staticmethod
    def unflatten(uploaded: list[Tensor]) -> "DeviceSlotTable":
        lengths, row_indices, *rest = uploaded
        return DeviceSlotTable(lengths, row_indices, list(zip(rest[::2], rest[1::2], strict=True)))


class AttentionMetadata(NamedTuple):
    table: DeviceSlotTable
    masks: list[Tensor]  # For each bucket: [sequences, 1 or heads, rows, slots], boolean or additive.
    slot_mapping: Tensor | None = None  # The slots to write before attending. Cross-attention writes none.


class TorchOps:
    name = "torch"
    causal_batch_size = encoder_decoder_batch_size = 128

    def __init__(self, device: str, dtype: str) -> None:
        self._device = torch.device(device)
        self._dtype: torch.dtype = getattr(torch, dtype)
        self.track_tokens(())

    def matrix(self, weight: RawWeights) -> Tensor:
        check_embedding(weight.size, self._device.type)  # No other matrix is as large as the embeddings.
        return self.tensor(weight)

    def tensor(self, values: RawWeights) -> Tensor:
        is_bfloat16 = values.dtype == np.uint16
        host = torch.from_numpy(np.ascontiguousarray(values.view(np.int16) if is_bfloat16 else values))
        return (host.view(torch.bfloat16) if is_bfloat16 else host).to(self._dtype).to(self._device)

    def to_device(self, batch: TokenBatch) -> DeviceBatch:
        mapping = pad(batch.slot_mapping)
        mapping[len(batch.tokens) :] = PAD_SLOT
        by_row = [pad(batch.tokens), pad(batch.positions), mapping, pad(batch.logits_rows), pad(batch.hidden_rows)]
        own = DeviceSlotTable.flatten(batch.table)
        cross = DeviceSlotTable.flatten(batch.cross_table) if batch.cross_table else []
        tokens, positions, slots, logits_rows, hidden_rows, *rest = transfer.upload(by_row + own + cross, self._device)
        table = DeviceSlotTable.unflatten(rest[: len(own)])
        cross_table = DeviceSlotTable.unflatten(rest[len(own) :]) if cross else None
        return DeviceBatch(tokens, positions, slots, logits_rows, hidden_rows, table, cross_table)

    def to_host(
        self, logits: Tensor, summaries: Tensor, whole: Sequence[bool], others: Sequence[Tensor]
    ) -> tuple[list[Logits], list[Floats]]:
        return self._summariser.to_host(logits, summaries, whole, others)

    def track_tokens(self, tokens: Sequence[int]) -> None:
        self._summariser = transfer.Summariser(tokens, self._device)

    def summarise(self, logits: Tensor) -> Tensor:
        return self._summariser.summarise(logits)

    def concat(self, parts: Sequence[Tensor], axis: int = 0) -> Tensor:
        return torch.cat(list(parts), axis)

    def embed(self, table: Tensor, ids: Tensor) -> Tensor:
        return table[ids]

    def linear(self, x: Tensor, matrix: Tensor, bias: Tensor | None = None, residual: Tensor | None = None) -> Tensor:
        out = functional.linear(x, matrix, bias)
        return out if residual is None else out.add_(residual)

    def norm(self, x: Tensor, weight: Tensor, bias: Tensor | None, epsilon: float) -> Tensor:
        normed, width = weight.shape
        if bias is not None:
            return functional.layer_norm(x, (width,), weight[0], bias[0], epsilon)
        groups = x.reshape(len(x), -1, width)
        out = functional.rms_norm(groups[:, :normed].float(), (width,), eps=epsilon).to(x.dtype) * weight
        return (out if normed == groups.shape[1] else torch.cat([out, groups[:, normed:]], 1)).reshape(x.shape)

    def tanh(self, x: Tensor) -> Tensor:
        return x.tanh()

    def activate(self, name: Activation, x: Tensor) -> Tensor:
        if name.endswith("glu"):
            gate, up = x.chunk(2, dim=-1)
            return _ACTIVATIONS[name](gate) * up
        return _ACTIVATIONS[name](x)

    def rotary(self, frequencies: Floats) -> Callable[[Tensor], Tensor]:
        on_device = torch.tensor(frequencies, dtype=torch.float32, device=self._device)

        def cos_sin(positions: Tensor) -> Tensor:
            angles = positions[:, None].float() * on_device
            return torch.stack([angles.cos(), angles.sin()], dim=1).to(self._dtype)

        return cos_sin

    def rotate(self, qkv: Tensor, cos_sin: Tensor, heads: int) -> None:
        rotated = qkv[:, :heads, : 2 * cos_sin.shape[2]]
        first, second = rotated.chunk(2, dim=-1)
        cos, sin = cos_sin[:, :1], cos_sin[:, 1:]
        rotated[:] = torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)

    def new_cache(self, kv_heads: int, slots: int, width: int) -> Tensor:
        return torch.zeros(2, kv_heads, slots, width, dtype=self._dtype, device=self._device)

    def write_kv(self, kv: Tensor, cache: Tensor, slots: Tensor) -> None:
        cache[:, :, slots] = kv.unflatten(1, (2, -1)).permute(1, 2, 0, 3)

    def attention_metadata(
        self, batch: DeviceBatch, window: int | None = None, relative: Tensor | None = None
    ) -> AttentionMetadata:
        masks = []
        for rows, slots in batch.table.buckets:
            mask = _mask(batch.table.lengths[rows], slots.shape[1], window)
            if relative is not None:
                reach = relative.shape[1] // 2
                distances = torch.arange(slots.shape[1], device=rows.device) - batch.positions[rows][:, :, None]
                bias = relative[:, distances.clamp(-reach, reach) + reach].transpose(0, 1)
                mask = bias.where(mask, -torch.inf).contiguous()
            masks.append(mask)
        return AttentionMetadata(batch.table, masks, batch.slot_mapping)

    def cross_attention_metadata(self, batch: DeviceBatch) -> AttentionMetadata:
        table = batch.cross_table
        return AttentionMetadata(table, [_mask(table.lengths[rows], slots.shape[1]) for rows, slots in table.buckets])

    def attend(
        self, qkv: Tensor, cache: Tensor, metadata: AttentionMetadata, scale: float | None = None, cap: float = 0
    ) -> Tensor:
        scale = scale or qkv.shape[2] ** -0.5
        if metadata.slot_mapping is None:
            return _attend_by_bucket(qkv, cache, metadata, scale, cap)
        queries, kv = qkv.tensor_split([-2 * cache.shape[1]], dim=1)
        # A masked NaN in the cache would still reach earlier rows, because 0 * NaN is NaN. So NaNs are cached as
        # zeros, and are added back to the output of the row that produced them.
        self.write_kv(kv.nan_to_num(0, 0, 0), cache, metadata.slot_mapping)
        return _attend_by_bucket(queries, cache, metadata, scale, cap) + (kv * 0).sum((1, 2))[:, None]


def _mask(lengths: Tensor, slots: int, window: int | None = None) -> Tensor:
    """Map the number of slots that each row attends to [sequences, rows] to a mask [sequences, 1, rows, slots]."""
    from_end = lengths[:, None, :, None] - torch.arange(slots, device=lengths.device)
    return (from_end > 0) & (from_end <= window) if window else from_end > 0


def _attend_by_bucket(queries: Tensor, cache: Tensor, metadata: AttentionMetadata, scale: float, cap: float) -> Tensor:
    queries = queries.unflatten(1, (cache.shape[1], -1))  # [rows, kv_heads, group, width]
    group = queries.shape[2]
    outs = []
    for (rows, slots), mask in zip(metadata.table.buckets, metadata.masks, strict=True):
        gathered = cache.index_select(2, slots.flatten()).unflatten(2, slots.shape)
        keys, values = gathered.transpose(1, 2)  # Each is [sequences, kv_heads, slots, width].
        # The query heads of a group are folded into the rows, since grouped heads with a mask rule out fast kernels.
        folded = queries[rows].transpose(1, 2).flatten(2, 3)  # [sequences, kv_heads, rows * group, width]
        folded_mask = mask[:, :, :, None].expand(-1, -1, -1, group, -1).flatten(2, 3)
        out = _attention(folded, keys, values, folded_mask, scale, cap)
        outs.append(out.unflatten(2, (rows.shape[1], -1)).transpose(1, 2).flatten(2).flatten(0, 1))
    return torch.cat(outs)[metadata.table.row_indices]


def _attention(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor, scale: float, cap: float) -> Tensor:
    if not cap:
        return functional.scaled_dot_product_attention(queries, keys, values, mask, scale=scale)
    scores = (queries @ keys.mT * (scale / cap)).tanh() * cap  # torch's fused attention has no soft cap.
    out: Tensor = scores.masked_fill(~mask, -torch.inf).softmax(-1, dtype=torch.float32).to(values.dtype) @ values
    return out
