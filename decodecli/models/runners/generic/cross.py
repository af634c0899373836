"""What an encoder-decoder's rows cross-attend to. It is computed once for each source, into slots of its own."""

import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from decodecli.models.runners.contract import ModelShape
from decodecli.models.runners.generic.in_place import Seen
from decodecli.models.runners.generic.store import BLANK, DISCARD, RESERVED, Access, SlotStore
from decodecli.models.runners.generic.wrapper import Wrapped
from decodecli.models.runners.slots import KVSlotPool, Source
from decodecli.models.runners.transfer import upload


class Cross(NamedTuple):
    encoded: torch.Tensor  # [rows, longest, width]
    mask: torch.Tensor  # [rows, longest]
    cache: Any


class Sources:
    def __init__(self, model: Wrapped, shape: ModelShape) -> None:
        # A token also holds the encoder's output, which is about as large as one layer's keys.
        self.pool = KVSlotPool(shape.token_bytes + shape.token_bytes // max(2 * shape.layers, 1), RESERVED)
        self._model = model
        self._layers = shape.layers
        self._store = SlotStore()
        self._last_rows: list[weakref.ref[Source]] = []
        self._last: Cross | None = None

    def encode(self, sources: Sequence[Source]) -> Cross:
        """The call of the decoder that is given this fills its cache."""
        self._last = None  # It would keep the store's old tensors alive, if they now grow.
        slots, size = self._slots(sources)
        access = Access(Seen(slots), slots.masked_fill(slots == BLANK, DISCARD), size)
        encoded, mask = self._model.encode([source.tokens for source in sources])
        self._store.write("encoded", encoded[:, None], access)
        return Cross(encoded, mask, self._store.as_cache(self._layers, access))

    def recall(self, sources: Sequence[Source]) -> Cross:
        """Off the kernel this gathers, so it is kept for as long as the rows have the same sources."""
        if self._last is None or [row() for row in self._last_rows] != list(sources):
            self._last = None
            slots, size = self._slots(sources)
            access = Access(Seen(slots), None, size)
            encoded = self._store.read("encoded", access)[:, 0]
            self._last_rows = [weakref.ref(source) for source in sources]
            self._last = Cross(encoded, (slots != BLANK).long(), self._store.as_cache(self._layers, access))
        return self._last

    def _slots(self, sources: Sequence[Source]) -> tuple[torch.Tensor, int]:
        """[rows, longest], padded on the right; and a size that every slot is below."""
        slots = np.full((len(sources), max(len(source.path) for source in sources)), BLANK, np.int64)
        for row, source in zip(slots, sources, strict=True):
            row[: len(source.path)] = source.path
        [uploaded] = upload([slots], self._model.model.device)
        return uploaded, int(slots.max()) + 1
