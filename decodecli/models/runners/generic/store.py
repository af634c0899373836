"""Slot storage that a transformers model takes for an ordinary cache."""

from typing import Any

import torch
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer

from decodecli.models.runners.slots import capacity_for

# Padding reads one slot and writes another, so that a NaN in one row can never reach the next.
BLANK = 0
DISCARD = 1
RESERVED = 2


class SlotStore:
    def __init__(self, layers: int) -> None:
        self._layers: list[dict[str, torch.Tensor]] = [{} for _ in range(layers)]  # each [slots, heads, head width]

    def view(self, read: torch.Tensor, write: torch.Tensor, size: int) -> Any:
        """A cache for one pass, whose rows see the slots `read` [rows, past + new] and fill `write` [rows, new].

        Every layer keeps its whole past. Sliding windows still hold, since the model applies them in its mask.
        """
        cache = DynamicCache()
        cache.layers = [_Layer(tensors, read, write, size) for tensors in self._layers]
        cache.layer_class_to_replicate = None
        return cache


class _Layer(DynamicLayer):  # type: ignore[misc]
    def __init__(self, tensors: dict[str, torch.Tensor], read: torch.Tensor, write: torch.Tensor, size: int) -> None:
        super().__init__()
        self.is_initialized = True
        self._tensors = tensors
        self._read = read
        self._write = write
        self._size = size
        self._length = read.shape[1] - write.shape[1]

    def get_seq_length(self) -> int:
        return self._length

    def update(self, keys: torch.Tensor, values: torch.Tensor, *_: Any, **__: Any) -> tuple[torch.Tensor, torch.Tensor]:
        self._length = self._read.shape[1]
        return self._exchange("keys", keys), self._exchange("values", values)

    def _exchange(self, name: str, new: torch.Tensor) -> torch.Tensor:
        """[rows, heads, new, head width] in, [rows, heads, past + new, head width] out."""
        store = self._tensors.get(name)
        if store is None or len(store) < self._size:
            grown = new.new_zeros(capacity_for(self._size), new.shape[1], new.shape[3])
            if store is not None:
                grown[: len(store)] = store
            store = self._tensors[name] = grown
        store[self._write] = new.transpose(1, 2)
        seen = store.index_select(0, self._read.flatten())
        return seen.view(*self._read.shape, *store.shape[1:]).transpose(1, 2)
