"""Running a transformers model's attention on the CPU kernel, which reads the KV cache without gathering it."""

from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from decodecli.models import kernel
from decodecli.models.arrays import Floats
from decodecli.models.devices import dtype_name
from decodecli.models.runners.generic.lazy_tensor import LazyTensor, passes_check

# With more queries in a row, it is faster to gather the row's keys once and use torch's matrix products.
_MAX_QUERIES = 8


def cached_width(like: torch.Tensor) -> int:
    width = like.shape[-1]
    return kernel.padded_head_width(width) if _on_kernel(like) else width


def attends_on_kernel(device: str, dtype: str) -> bool:
    """The first call that could use the kernel checks that it works, and prints a note if it does not."""
    return kernel.supports(device, dtype) and passes_check("attention", _trial)


def _on_kernel(tensor: torch.Tensor) -> bool:
    return kernel.supports(tensor.device.type, dtype_name(tensor.dtype))


class SlotView:
    """The KV cache slots that each row of a forward pass attends to."""

    def __init__(self, slots: torch.Tensor) -> None:
        self.slots = slots  # [rows, columns]

    def select(self, stored: torch.Tensor, width: int) -> torch.Tensor:
        """Map [heads, slots, at least width] to [rows, heads, columns, width], without a copy if the kernel is used."""
        if attends_on_kernel(stored.device.type, dtype_name(stored.dtype)):
            return LazyKV.of(self, stored, width)
        return self.gather(stored, width)

    def gather(self, stored: torch.Tensor, width: int) -> torch.Tensor:
        gathered = stored.index_select(1, self.slots.flatten())[..., :width]
        return gathered.view(len(stored), *self.slots.shape, width).transpose(0, 1)

    @cached_property
    def paths(self) -> NDArray[np.int32]:
        return self.slots.numpy().astype(np.int32).ravel()

    @cached_property
    def spans(self) -> NDArray[np.int32]:
        rows, columns = self.slots.shape
        return (np.arange(rows, dtype=np.int32)[:, None] + np.array([0, 1], np.int32)) * np.int32(columns)


class LazyKV(LazyTensor):
    """Keys or values that are still in their slots. Any operation other than SDPA gathers them first."""

    slot_view: SlotView
    stored: torch.Tensor

    @staticmethod
    def of(slot_view: SlotView, stored: torch.Tensor, width: int) -> torch.Tensor:
        rows, columns = slot_view.slots.shape
        return LazyKV.with_shape((rows, len(stored), columns, width), slot_view=slot_view, stored=stored)

    def unpack(self) -> torch.Tensor:
        return self.slot_view.gather(self.stored, self.shape[-1]).contiguous()

    @staticmethod
    def shortcut(operation: Any, args: Any, kwargs: Any) -> torch.Tensor | None:
        return _attend(*args, **kwargs) if operation is torch.ops.aten.scaled_dot_product_attention.default else None


@torch.inference_mode()
def _trial() -> list[tuple[torch.Tensor, torch.Tensor]]:
    """Attend with grouped heads and a mask, and use the keys in another way, both in their slots and gathered."""
    width = 8
    query = torch.randn(2, 4, 1, width, dtype=torch.float32)
    stored = torch.zeros(2, 2, 6, cached_width(query), dtype=torch.float32)
    stored[..., :width] = torch.randn(2, 2, 6, width)
    view = SlotView(torch.tensor([[0, 4, 2], [5, 4, 1]]))
    mask = (view.slots > 0)[:, None, None]

    def results(keys: torch.Tensor, values: torch.Tensor) -> list[torch.Tensor]:
        attend = torch.nn.functional.scaled_dot_product_attention
        return [attend(query, keys, values, mask, scale=0.3, enable_gqa=True), keys.transpose(2, 3) * 2]

    found = results(*(LazyKV.of(view, one, width) for one in stored))
    return list(zip(found, results(*(view.gather(one, width) for one in stored)), strict=True))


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
    """Compute `scaled_dot_product_attention` on the kernel, or return None if the kernel does not support the call."""
    if not isinstance(key, LazyKV) or not isinstance(value, LazyKV) or type(query) is not torch.Tensor:
        return None
    same_layout = key.slot_view is value.slot_view and key.shape == value.shape
    if dropout_p or is_causal or scale == 0 or query.ndim != 4 or not same_layout:
        return None
    rows, heads, queries, width = query.shape
    if queries > _MAX_QUERIES or rows != key.shape[0] or width > kernel.native.MAX_HEAD or not _on_kernel(query):
        return None

    # The kernel treats each query as a separate row.
    by_query = np.ascontiguousarray(query.numpy().transpose(0, 2, 1, 3)).reshape(-1, heads, width)
    spans = key.slot_view.spans.repeat(queries, axis=0)
    bias = None if attn_mask is None else _bias(attn_mask.numpy(), rows, heads, queries, key.shape[2])
    out = np.empty((rows * queries, heads * width), np.float32)
    stored = key.stored.numpy(), value.stored.numpy()
    kernel.native.attend(by_query, *stored, key.slot_view.paths, spans, None, bias, 0, out, scale or 0, 0)
    return torch.from_numpy(out.reshape(rows, queries, heads, width).transpose(0, 2, 1, 3))


def _bias(mask: NDArray[Any], rows: int, heads: int, queries: int, columns: int) -> Floats:
    """Convert an attention mask to an additive bias [rows * queries, heads, columns]."""
    added = np.where(mask, np.float32(0), -np.inf) if mask.dtype == np.bool_ else mask
    by_query = np.broadcast_to(added, (rows, heads, queries, columns)).transpose(0, 2, 1, 3)
    return np.ascontiguousarray(by_query).reshape(-1, heads, columns)
