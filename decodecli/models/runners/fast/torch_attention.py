"""Attention on torch, over bundles of rows that each see their own path alone."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from decodecli.models.arrays import Ints
from decodecli.models.runners.fast.padding import bundles, padded
from decodecli.models.runners.fast.rows import Sight


class Layout(NamedTuple):
    """A `Sight` on the device."""

    lengths: Tensor  # [rows]: how many slots each sees.
    places: Tensor  # [rows]: where each is among the bundles' rows.
    bundles: list[tuple[Tensor, Tensor]]  # The rows and the slots of each.

    @staticmethod
    def arrays(sight: Sight) -> list[Ints]:
        found, places = bundles(sight)
        return [padded(sight.lengths), padded(places), *(array for bundle in found for array in bundle)]

    @staticmethod
    def of(uploaded: list[Tensor]) -> "Layout":
        lengths, places, *rest = uploaded
        return Layout(lengths, places, list(zip(rest[::2], rest[1::2], strict=True)))


class Visibility(NamedTuple):
    layout: Layout
    masks: list[Tensor]  # For each bundle: [feeds, 1 or heads, rows, slots], as truths or as a bias.
    own: Tensor | None = None  # The slots to fill first.


def masks(layout: Layout, window: int | None = None) -> Iterator[Tensor]:
    for rows, slots in layout.bundles:
        from_end = layout.lengths[rows][:, None, :, None] - torch.arange(slots.shape[1], device=rows.device)
        yield (from_end > 0) & (from_end <= window) if window else from_end > 0


def biases(layout: Layout, positions: Tensor, relative: Tensor) -> Iterator[Tensor]:
    reach = relative.shape[1] // 2
    for rows, slots in layout.bundles:
        ahead = torch.arange(slots.shape[1], device=rows.device) - positions[rows][:, :, None]
        yield relative[:, ahead.clamp(-reach, reach) + reach].transpose(0, 1)


def keep(kv: Tensor, cache: Tensor, slots: Tensor) -> None:
    cache[:, :, slots] = kv.unflatten(1, (2, -1)).permute(1, 2, 0, 3)


def attend(qkv: Tensor, cache: Tensor, visibility: Visibility, scale: float, cap: float | None) -> Tensor:
    if visibility.own is None:
        return _over_bundles(qkv, cache, visibility, scale, cap)
    queries, fresh = qkv.tensor_split([-2 * cache.shape[1]], dim=1)
    # A masked NaN would still reach earlier rows, as 0 * NaN. So it stays out of the cache, and marks its own row.
    keep(fresh.nan_to_num(0, 0, 0), cache, visibility.own)
    return _over_bundles(queries, cache, visibility, scale, cap) + (fresh * 0).sum((1, 2))[:, None]


def _over_bundles(queries: Tensor, cache: Tensor, visibility: Visibility, scale: float, cap: float | None) -> Tensor:
    queries = queries.unflatten(1, (cache.shape[1], -1))  # [rows, kv_heads, group, width]
    group = queries.shape[2]
    outs = []
    for (rows, slots), mask in zip(visibility.layout.bundles, visibility.masks, strict=True):
        gathered = cache.index_select(2, slots.flatten()).unflatten(2, slots.shape)
        keys, values = gathered.transpose(1, 2)  # Each is [feeds, kv_heads, slots, width].
        # A group's heads become rows of their own, since a mask with grouped heads rules out CUDA's fast kernels.
        folded = queries[rows].transpose(1, 2).flatten(2, 3)  # [feeds, kv_heads, rows * group, width]
        seen = mask[:, :, :, None].expand(-1, -1, -1, group, -1).flatten(2, 3)
        out = _attention(folded, keys, values, seen, scale, cap)
        outs.append(out.unflatten(2, (rows.shape[1], -1)).transpose(1, 2).flatten(2).flatten(0, 1))
    return torch.cat(outs)[visibility.layout.places]


def _attention(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor, scale: float, cap: float | None) -> Tensor:
    if not cap:
        return functional.scaled_dot_product_attention(queries, keys, values, mask, scale=scale)
    scores = (queries @ keys.mT * (scale / cap)).tanh() * cap  # torch's fused attention has no cap.
    out: Tensor = scores.masked_fill(~mask, -torch.inf).softmax(-1, dtype=torch.float32).to(values.dtype) @ values
    return out
