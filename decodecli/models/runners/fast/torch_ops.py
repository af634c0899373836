"""The ops on torch: cuda, mps, and any CPU without the kernel.

Between `send` and `to_host` nothing waits for the device or depends on the host, and shapes are those of `padding.py`.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from decodecli.models.arrays import Floats
from decodecli.models.logits import Logits
from decodecli.models.runners import transfer
from decodecli.models.runners.fast.ops import SCRATCH, Rows, Sent, Stored
from decodecli.models.runners.fast.padding import bundles, padded


class Layout(NamedTuple):
    places: Tensor  # [rows]: where each is among the bundles' rows.
    own: Tensor  # [rows]: the slot that each fills.
    bundles: list[tuple[Tensor, Tensor]]  # The rows and the slots of each.


class Visibility(NamedTuple):
    layout: Layout
    masks: list[Tensor]  # For each bundle: [feeds, rows, slots]


class TorchOps:
    name = "torch"

    def __init__(self, device: str, dtype: str) -> None:
        self._device = torch.device(device)
        self._dtype: torch.dtype = getattr(torch, dtype)
        self.watch(())

    def matrix(self, weight: Stored) -> Tensor:
        return self.tensor(weight)

    def tensor(self, values: Stored) -> Tensor:
        is_bfloat16 = values.dtype == np.uint16
        host = torch.from_numpy(np.ascontiguousarray(values.view(np.int16) if is_bfloat16 else values))
        return (host.view(torch.bfloat16) if is_bfloat16 else host).to(self._dtype).to(self._device)

    def send(self, rows: Rows) -> Sent:
        found, places = bundles(rows)
        own = padded(rows.paths[rows.spans[:, 1] - 1])
        own[len(rows.tokens) :] = SCRATCH
        by_row = map(padded, (rows.tokens, rows.positions, rows.scored, rows.inspected, places))
        arrays = [*by_row, own, *(array for bundle in found for array in bundle)]
        tokens, positions, scored, inspected, *rest = transfer.upload(arrays, self._device)
        layout = Layout(rest[0], rest[1], list(zip(rest[2::2], rest[3::2], strict=True)))
        return Sent(tokens, positions, scored, inspected, layout)

    def to_host(self, tensors: Sequence[Tensor]) -> list[Floats]:
        return transfer.download(tensors)

    def watch(self, tokens: Sequence[int]) -> None:
        self._summariser = transfer.Summariser(tokens, self._device)

    def summarise(self, logits: Tensor) -> Tensor:
        return self._summariser.summarise(logits)

    def rows_of(self, logits: Tensor, summaries: Floats) -> list[Logits]:
        return self._summariser.rows_of(logits, summaries)

    def stack(self, parts: Sequence[Tensor]) -> Tensor:
        return torch.cat(list(parts)) if len(parts) > 1 else parts[0]

    def rotary(self, frequencies: Floats) -> Callable[[Tensor], Tensor]:
        on_device = torch.tensor(frequencies, dtype=torch.float32, device=self._device)

        def turns(positions: Tensor) -> Tensor:
            angles = positions[:, None].float() * on_device
            return torch.stack([angles.cos(), angles.sin()], dim=1).to(self._dtype)

        return turns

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

    def gelu(self, x: Tensor) -> Tensor:
        return functional.gelu(x, approximate="tanh")

    def exact_gelu(self, x: Tensor) -> Tensor:
        return functional.gelu(x)

    def join(self, parts: Sequence[Tensor]) -> Tensor:
        return torch.cat(list(parts), dim=1)

    def tanh(self, x: Tensor) -> Tensor:
        return x.tanh()

    def geglu(self, x: Tensor) -> Tensor:
        gate, up = x.chunk(2, dim=-1)
        return self.gelu(gate) * up

    def swiglu(self, x: Tensor) -> Tensor:
        gate, up = x.chunk(2, dim=-1)
        return functional.silu(gate) * up

    def rotate(self, qkv: Tensor, turns: Tensor, heads: int) -> None:
        turning = qkv[:, :heads, : 2 * turns.shape[2]]
        first, second = turning.chunk(2, dim=-1)
        cosine, sine = turns[:, :1], turns[:, 1:]
        turning[:] = torch.cat([first * cosine - second * sine, second * cosine + first * sine], dim=-1)

    def new_cache(self, kv_heads: int, slots: int, width: int, old: Tensor | None) -> Tensor:
        cache = torch.zeros(2, kv_heads, slots, width, dtype=self._dtype, device=self._device)
        if old is not None:
            cache[:, :, : old.shape[2]] = old
        return cache

    def visibility(self, sent: Sent, window: int | None) -> Visibility:
        masks = []
        for rows, slots in sent.layout.bundles:
            behind = sent.positions[rows][:, :, None] - torch.arange(slots.shape[1], device=self._device)
            masks.append((behind >= 0) & (behind < window) if window else behind >= 0)
        return Visibility(sent.layout, masks)

    def attend(
        self, qkv: Tensor, cache: Tensor, visibility: Visibility, scale: float | None = None, cap: float | None = None
    ) -> Tensor:
        layout = visibility.layout
        kv_heads = cache.shape[1]
        queries = qkv[:, : -2 * kv_heads].unflatten(1, (kv_heads, -1))  # [rows, kv_heads, group, width]
        fresh = qkv[:, -2 * kv_heads :]
        # A masked NaN would still reach earlier rows, as 0 * NaN. So it stays out of the cache, and marks its own row.
        cache[:, :, layout.own] = fresh.nan_to_num(0, 0, 0).unflatten(1, (2, kv_heads)).permute(1, 2, 0, 3)
        outs = []
        for (rows, slots), mask in zip(layout.bundles, visibility.masks, strict=True):
            gathered = cache.index_select(2, slots.flatten()).unflatten(2, slots.shape)
            keys, values = gathered.transpose(1, 2)  # Each is [feeds, kv_heads, slots, width].
            # A group's heads become rows of their own, since a mask with grouped heads rules out CUDA's fast kernels.
            folded = queries[rows].transpose(1, 2).flatten(2, 3)  # [feeds, kv_heads, rows * group, width]
            seen = mask[:, :, None].expand(-1, -1, queries.shape[2], -1).flatten(1, 2)[:, None]
            out = _attention(folded, keys, values, seen, scale or qkv.shape[2] ** -0.5, cap)
            outs.append(out.unflatten(2, (rows.shape[1], -1)).transpose(1, 2).flatten(2).flatten(0, 1))
        return torch.cat(outs)[layout.places] + (fresh * 0).sum((1, 2))[:, None]


def _attention(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor, scale: float, cap: float | None) -> Tensor:
    if not cap:
        return functional.scaled_dot_product_attention(queries, keys, values, mask, scale=scale)
    scores = (queries @ keys.mT * (scale / cap)).tanh() * cap  # torch's fused attention has no cap.
    out: Tensor = scores.masked_fill(~mask, -torch.inf).softmax(-1, dtype=torch.float32).to(values.dtype) @ values
    return out
