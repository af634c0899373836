"""Attention on the CPU kernel, in any model's forward pass, that reads keys and values in their slots."""

from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils._pytree import tree_map_only

from decodecli.models import kernel
from decodecli.models.arrays import Floats

# With more queries to a row, one copy of its keys serves them all, and torch's matrix products are quicker.
_MOST_QUERIES = 8


def kept_width(like: torch.Tensor) -> int:
    width = like.shape[-1]
    return kernel.padded_head(width) if _suits_kernel(like) else width


def _suits_kernel(tensor: torch.Tensor) -> bool:
    return bool(kernel.native) and tensor.is_cpu and tensor.dtype == torch.float32


class Seen:
    """The slots that the rows of one pass attend to."""

    def __init__(self, slots: torch.Tensor) -> None:
        self.slots = slots  # [rows, columns]

    def within(self, stored: torch.Tensor, width: int) -> torch.Tensor:
        """[heads, slots, at least width] to [rows, heads, columns, width]."""
        return InSlots.of(self, stored, width) if _suits_kernel(stored) else self.gathered(stored, width)

    def gathered(self, stored: torch.Tensor, width: int) -> torch.Tensor:
        found = stored.index_select(1, self.slots.flatten())[..., :width]
        return found.view(len(stored), *self.slots.shape, width).transpose(0, 1)

    @cached_property
    def paths(self) -> NDArray[np.int32]:
        return self.slots.numpy().astype(np.int32).ravel()

    @cached_property
    def spans(self) -> NDArray[np.int32]:
        rows, columns = self.slots.shape
        return (np.arange(rows, dtype=np.int32)[:, None] + np.array([0, 1], np.int32)) * np.int32(columns)


class InSlots(torch.Tensor):
    """It stands for keys or values. A model that uses it in any way but torch's own attention gets them gathered."""

    seen: Seen
    stored: torch.Tensor

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def of(seen: Seen, stored: torch.Tensor, width: int) -> torch.Tensor:
        rows, columns = seen.slots.shape
        made = torch.Tensor._make_wrapper_subclass(InSlots, (rows, len(stored), columns, width), dtype=stored.dtype)
        vars(made).update(seen=seen, stored=stored)
        return made

    @cached_property
    def gathered(self) -> torch.Tensor:
        # It has the strides that this tensor claims, so that any view of it is possible.
        return self.seen.gathered(self.stored, self.shape[-1]).contiguous()

    @classmethod
    def __torch_dispatch__(cls, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        is_attention = operation is torch.ops.aten.scaled_dot_product_attention.default
        if is_attention and (attended := _attend(*args, **kwargs or {})) is not None:
            return attended
        args, kwargs = tree_map_only(InSlots, lambda tensor: tensor.gathered, (args, kwargs or {}))
        return operation(*args, **kwargs)


def _attend(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> torch.Tensor | None:
    """As `scaled_dot_product_attention`. None where the kernel does not suit."""
    if not isinstance(key, InSlots) or not isinstance(value, InSlots) or type(query) is not torch.Tensor:
        return None
    if (
        dropout_p
        or is_causal
        or scale == 0
        or query.ndim != 4
        or key.seen is not value.seen
        or key.shape != value.shape
    ):
        return None
    rows, heads, queries, width = query.shape
    if queries > _MOST_QUERIES or rows != key.shape[0] or width > kernel.native.MAX_HEAD or not _suits_kernel(query):
        return None

    # To the kernel, each query is a row of its own.
    by_query = np.ascontiguousarray(query.numpy().transpose(0, 2, 1, 3)).reshape(-1, heads, width)
    spans = key.seen.spans.repeat(queries, axis=0)
    bias = None if attn_mask is None else _bias(attn_mask.numpy(), rows, heads, queries, key.shape[2])
    out = np.empty((rows * queries, heads * width), np.float32)
    stored = key.stored.numpy(), value.stored.numpy()
    kernel.native.attend(by_query, *stored, key.seen.paths, spans, None, bias, 0, out, scale or 0, 0)
    return torch.from_numpy(out.reshape(rows, queries, heads, width).transpose(0, 2, 1, 3))


def _bias(mask: NDArray[Any], rows: int, heads: int, queries: int, columns: int) -> Floats:
    """[rows * queries, heads, columns]"""
    added = np.where(mask, np.float32(0), -np.inf) if mask.dtype == np.bool_ else mask
    by_query = np.broadcast_to(added, (rows, heads, queries, columns)).transpose(0, 2, 1, 3)
    return np.ascontiguousarray(by_query).reshape(-1, heads, columns)
