"""Slot storage that a transformers model takes for an ordinary cache."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer

from decodecli.models.runners.generic.in_place import Seen, kept_width
from decodecli.models.runners.slots import capacity_for

# Padding reads one slot and writes another, so that a NaN in one row can never reach the next.
BLANK = 0
DISCARD = 1
RESERVED = 2


class Access(NamedTuple):
    """The slots of one pass."""

    seen: Seen  # [rows, past + new]
    filled: torch.Tensor | None  # [rows, new]; None where the pass only reads.
    size: int  # Every slot is below it.


class SlotStore:
    def __init__(self) -> None:
        self._tensors: dict[Hashable, torch.Tensor] = {}  # Each is [heads, slots, at least its width].
        self._widths: dict[Hashable, int] = {}

    def write(self, name: Hashable, new: torch.Tensor, access: Access) -> None:
        """`new` is [rows, heads, new, width]."""
        assert access.filled is not None
        _, heads, _, width = new.shape
        stored = self._tensors.get(name)
        if stored is None or stored.shape[1] < access.size:
            grown = new.new_zeros(heads, capacity_for(access.size), kept_width(new))
            if stored is not None:
                grown[:, : stored.shape[1]] = stored
            self._widths[name] = width
            stored = self._tensors[name] = grown
        stored[:, access.filled, :width] = new.transpose(0, 1)

    def read(self, name: Hashable, access: Access) -> torch.Tensor:
        """[rows, heads, past + new, width]"""
        return access.seen.within(self._tensors[name], self._widths[name])

    def as_cache(self, layers: int, access: Access) -> Any:
        """Every layer keeps its whole past. Sliding windows still hold, since the model applies them in its mask."""
        cache = DynamicCache()
        cache.layers = [_Layer(self, layer, access) for layer in range(layers)]
        cache.layer_class_to_replicate = None
        return cache


class _Layer(DynamicLayer):  # type: ignore[misc]
    def __init__(self, store: SlotStore, layer: int, access: Access) -> None:
        super().__init__()
        self.is_initialized = True
        self._store = store
        self._names = (layer, "keys"), (layer, "values")
        self._access = access
        self._length = access.seen.slots.shape[1]
        if access.filled is None:  # Cross-attention reads these with no update.
            self.keys, self.values = self._read()
        else:
            self._length -= access.filled.shape[1]

    def get_seq_length(self) -> int:
        return self._length

    def update(self, keys: torch.Tensor, values: torch.Tensor, *_: Any, **__: Any) -> tuple[torch.Tensor, ...]:
        self._length = self._access.seen.slots.shape[1]
        for name, new in zip(self._names, (keys, values), strict=True):
            self._store.write(name, new, self._access)
        return self._read()

    def _read(self) -> tuple[torch.Tensor, ...]:
        return tuple(self._store.read(name, self._access) for name in self._names)
