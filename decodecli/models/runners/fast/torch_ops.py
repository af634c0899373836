"""The ops on torch: cuda, mps, and any CPU without the kernel. Only `to_host` waits for the device."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from decodecli.models.arrays import Floats, Ints
from decodecli.models.runners.fast.ops import Rows, Stored


class Visibility(NamedTuple):
    own: Tensor  # [rows]: the slot that each row fills
    seen: Tensor  # [seen]: the slots that any row sees
    mask: Tensor  # [rows, seen]


class TorchOps:
    name = "torch"

    def __init__(self, device: str, dtype: str) -> None:
        self._device = torch.device(device)
        self._dtype: torch.dtype = getattr(torch, dtype)

    def matrix(self, weight: Stored) -> Tensor:
        return self.tensor(weight)

    def tensor(self, values: Stored) -> Tensor:
        is_bfloat16 = values.dtype == np.uint16
        host = torch.from_numpy(np.ascontiguousarray(values.view(np.int16) if is_bfloat16 else values))
        return (host.view(torch.bfloat16) if is_bfloat16 else host).to(self._dtype).to(self._device)

    def to_host(self, x: Tensor) -> Floats:
        return x.float().cpu().numpy()

    def take(self, parts: Sequence[Tensor], rows: Ints) -> Tensor:
        return torch.cat(list(parts))[self._indices(rows)]

    def embed(self, table: Tensor, ids: Ints) -> Tensor:
        return table[self._indices(ids)]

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

    def visibility(self, rows: Rows, window: int | None) -> Visibility:
        seen, columns = np.unique(rows.paths, return_inverse=True)
        mask = np.zeros((len(rows.spans), len(seen)), np.bool_)
        for row, (start, end) in zip(mask, rows.spans.tolist(), strict=True):
            row[columns[max(start, end - (window or end)) : end]] = True
        own = rows.paths[rows.spans[:, 1] - 1]
        return Visibility(self._indices(own), self._indices(seen), torch.from_numpy(mask).to(self._device))

    def attend(
        self, qkv: Tensor, cache: Tensor, visibility: Visibility, scale: float | None = None, cap: float | None = None
    ) -> Tensor:
        """All rows form one masked attention, so a slot is read once however many of them share it."""
        kv_heads = cache.shape[1]
        queries, fresh = qkv[:, : -2 * kv_heads], qkv[:, -2 * kv_heads :]
        # A masked NaN would still reach other rows, as 0 * NaN. So it is kept out of the cache, and marks its own row.
        cache[:, :, visibility.own] = fresh.nan_to_num(0, 0, 0).unflatten(1, (2, kv_heads)).permute(1, 2, 0, 3)
        keys, values = cache.index_select(2, visibility.seen)[:, None]  # each [1, kv_heads, seen, width]
        queries = queries.transpose(0, 1)[None]  # [1, heads, rows, width]
        if cap:
            out = _capped_attention(queries, keys, values, visibility.mask, scale or qkv.shape[2] ** -0.5, cap)
        else:
            out = functional.scaled_dot_product_attention(
                queries, keys, values, visibility.mask, scale=scale, enable_gqa=True
            )
        return out[0].transpose(0, 1).flatten(1) + (fresh * 0).sum((1, 2))[:, None]

    def _indices(self, values: Ints) -> Tensor:
        return torch.from_numpy(values.astype(np.int64)).to(self._device)


def _capped_attention(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor, scale: float, cap: float) -> Tensor:
    """torch's fused attention has no cap."""
    groups = queries.unflatten(1, (keys.shape[1], -1))  # [1, kv_heads, heads in a group, rows, width]
    scores = (groups @ keys[:, :, None].mT * (scale / cap)).tanh() * cap
    weights = scores.masked_fill(~mask, -torch.inf).softmax(-1, dtype=torch.float32).to(values.dtype)
    out: Tensor = weights @ values[:, :, None]
    return out.flatten(1, 2)
