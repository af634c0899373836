"""A KV cache in shared slots, presented to a transformers model as an ordinary DynamicCache."""

import weakref
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer

from decodecli.models.runners.generic.kernel_attention import SlotView, cached_width
from decodecli.models.runners.generic.wrapper import ModelWrapper, pad_rows
from decodecli.models.runners.slots import EncoderState, KVSlotPool, capacity_for
from decodecli.models.runners.transfer import upload

# Padding reads one slot and writes another, so that a NaN in one row can never reach another row.
PAD_READ_SLOT = 0
PAD_WRITE_SLOT = 1
RESERVED_SLOTS = 2


class SlotAccess(NamedTuple):
    """The slots that one forward pass reads and writes."""

    read: SlotView  # [rows, past + new]
    write: torch.Tensor | None  # [rows, new], or None if the pass only reads.
    end: int  # Every slot index is below this.


class SlotStore:
    def __init__(self) -> None:
        self._tensors: dict[Hashable, torch.Tensor] = {}  # Each tensor is [heads, slots, at least its width].
        self._widths: dict[Hashable, int] = {}

    @property
    def token_bytes(self) -> int:
        return sum(tensor[:, 0].nbytes for tensor in self._tensors.values())

    def write(self, name: Hashable, new: torch.Tensor, access: SlotAccess) -> None:
        """Store `new` [rows, heads, new, width], growing the tensor if necessary."""
        assert access.write is not None
        _, heads, _, width = new.shape
        stored = self._tensors.get(name)
        if stored is None or stored.shape[1] < access.end:
            grown = new.new_zeros(heads, capacity_for(access.end), cached_width(new))
            if stored is not None:
                grown[:, : stored.shape[1]] = stored
            self._widths[name] = width
            stored = self._tensors[name] = grown
        stored[:, access.write, :width] = new.transpose(0, 1)

    def read(self, name: Hashable, access: SlotAccess) -> torch.Tensor:
        """Return [rows, heads, past + new, width]."""
        return access.read.select(self._tensors[name], self._widths[name])

    def as_cache(self, layers: int, access: SlotAccess) -> Any:
        """Every layer keeps all past tokens. Sliding windows still work, since the model applies them in its mask."""
        cache = DynamicCache()
        cache.layers = [SlotLayer(self, layer, access) for layer in range(layers)]
        cache.layer_class_to_replicate = None
        return cache


class SlotLayer(DynamicLayer):  # type: ignore[misc]
    """One attention layer's cache for one forward pass."""

    def __init__(self, store: SlotStore, layer: int, access: SlotAccess) -> None:
        DynamicLayer.__init__(self)
        self.is_initialized = True
        self._store = store
        self._names = (layer, "keys"), (layer, "values")
        self._access = access
        self._length = access.read.slots.shape[1]
        if access.write is None:  # Cross-attention reads these attributes without calling `update`.
            self.keys, self.values = self._read()
        else:
            self._length -= access.write.shape[1]

    def get_seq_length(self) -> int:
        return self._length

    def update(self, keys: torch.Tensor, values: torch.Tensor, *_: Any, **__: Any) -> tuple[torch.Tensor, ...]:
        self._length = self._access.read.slots.shape[1]
        for name, new in zip(self._names, (keys, values), strict=True):
            self._store.write(name, new, self._access)
        return self._read()

    def _read(self) -> tuple[torch.Tensor, ...]:
        return tuple(self._store.read(name, self._access) for name in self._names)


class CrossInputs(NamedTuple):
    encoded: torch.Tensor  # [rows, longest, width]
    mask: torch.Tensor  # [rows, longest]
    cache: Any


class CrossAttentionCache:
    """Holds the encoder's output and the cross-attention keys and values, which are computed once for each input."""

    def __init__(self, model: ModelWrapper) -> None:
        self._model = model
        self._layers = model.shape.layers
        # A slot also holds the encoder's output, which is about as large as one layer's keys.
        token_bytes = model.shape.token_bytes
        self.pool = KVSlotPool(token_bytes + token_bytes // max(2 * self._layers, 1), RESERVED_SLOTS)
        self._store = SlotStore()
        self._last_rows: list[weakref.ref[EncoderState]] = []
        self._last: CrossInputs | None = None

    def encode(self, encoders: Sequence[EncoderState]) -> CrossInputs:
        """Run the encoder. The decoder call that receives the result fills the cross-attention cache."""
        self._last = None  # The last result would keep the store's old tensors alive if they grow now.
        slots, end = self._slots(encoders)
        access = SlotAccess(SlotView(slots), slots.masked_fill(slots == PAD_READ_SLOT, PAD_WRITE_SLOT), end)
        encoded, mask = self._model.encode([encoder.tokens for encoder in encoders])
        self._store.write("encoded", encoded[:, None], access)
        return CrossInputs(encoded, mask, self._store.as_cache(self._layers, access))

    def lookup(self, encoders: Sequence[EncoderState]) -> CrossInputs:
        """Without the kernel a lookup copies the cache, so the result is reused until the batch's inputs change."""
        if self._last is None or [row() for row in self._last_rows] != list(encoders):
            self._last = None
            slots, end = self._slots(encoders)
            access = SlotAccess(SlotView(slots), None, end)
            encoded = self._store.read("encoded", access)[:, 0]
            self._last_rows = [weakref.ref(encoder) for encoder in encoders]
            cache = self._store.as_cache(self._layers, access)
            self._last = CrossInputs(encoded, (slots != PAD_READ_SLOT).long(), cache)
        return self._last

    def _slots(self, encoders: Sequence[EncoderState]) -> tuple[torch.Tensor, int]:
        """Return the slots [rows, longest], padded on the right, and one more than the highest slot."""
        slots = pad_rows([encoder.path for encoder in encoders], PAD_READ_SLOT, "right")
        return upload([slots], self._model.module.device)[0], int(slots.max()) + 1
