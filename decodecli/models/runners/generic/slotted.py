"""For attention models: keys and values live in shared slots, and each call shows its rows the ones that they see."""

import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from transformers import DynamicCache, EncoderDecoderCache

from decodecli.errors import PoolFull
from decodecli.models.arrays import Ints
from decodecli.models.runners.contract import ForwardInput, ForwardOutput, ModelShape
from decodecli.models.runners.generic.base import GenericRunner
from decodecli.models.runners.generic.cross import Sources
from decodecli.models.runners.generic.in_place import Seen
from decodecli.models.runners.generic.store import BLANK, DISCARD, RESERVED, Access, SlotStore
from decodecli.models.runners.generic.wrapper import Wrapped
from decodecli.models.runners.slots import KVSlotPool, Slot
from decodecli.models.runners.transfer import upload

_MOST_TOKENS = 2048  # In one call, padding included. It bounds the memory of activations.
_MOST_PADDING = 128


class SlottedRunner(GenericRunner):
    caching = "shared cache"
    resumes = "anywhere"

    def __init__(self, model: Wrapped, shape: ModelShape, *, pads: bool) -> None:
        super().__init__(model, shape)
        self.pads = pads  # Whether rows of different lengths may share a call.
        self.pool = KVSlotPool(shape.token_bytes, RESERVED)
        # An encoder-decoder's config may give the encoder's depth as the model's.
        self._layers = shape.layers if shape.encoder_decoder else len(DynamicCache(config=model.model.config).layers)
        self._store = SlotStore()
        self._sources = Sources(model, shape)

    def kind(self, feed: ForwardInput) -> Hashable:
        if self.pads:
            return feed.state is None
        return feed.state is None, length_before(feed), len(feed.tokens)

    def calls(self, feeds: Sequence[ForwardInput]) -> Iterator[list[ForwardInput]]:
        for group in super().calls(feeds):
            yield from _of_like_length(group)

    def run(self, feeds: Sequence[ForwardInput]) -> list[ForwardOutput]:
        sources = [self._sources.pool.source_of(feed) for feed in feeds]
        slots, paths = zip(*map(self.pool.extend, feeds, sources), strict=True)
        if self.pool.bytes_in_use + self._sources.pool.bytes_in_use > (self.shape.pool_bytes or math.inf):
            raise PoolFull

        # Each path is aligned at its end, with no gap inside it, so that distances between tokens stay true.
        read = _pad_left(paths, BLANK)  # [rows, past + new]
        # A row with fewer new tokens is padded over its ancestors' columns, whose slots it must not write.
        write = _pad_left([[slot.index for slot in own] for own in slots], DISCARD)  # [rows, new]
        real = (read != BLANK).astype(np.int64)
        places = np.maximum(real.cumsum(axis=1) - 1, 0)[:, -write.shape[1] :]
        tokens = _pad_left([feed.tokens for feed in feeds], 0)
        ids, seen, filled, mask, positions = upload([tokens, read, write, real, places], self.model.model.device)

        cache = self._store.as_cache(self._layers, Access(Seen(seen), filled, int(read.max()) + 1))
        encoded = source_mask = None
        if self.model.encoder_decoder:
            prepare = self._sources.encode if feeds[0].source else self._sources.recall
            encoded, source_mask, cross = prepare([source for source in sources if source])
            cache = EncoderDecoderCache(cache, cross)
        output = self.model.call(
            ids, feeds, encoded, source_mask, cache=cache, use_cache=True, mask=mask, positions=positions
        )
        readings = self.model.readings(output, feeds, slots)
        if not feeds[0].source:
            return readings
        return [replace(reading, encoded=source) for reading, source in zip(readings, sources, strict=True)]


def length_before(feed: ForwardInput) -> int:
    return feed.state.length if isinstance(feed.state, Slot) else 0


def _of_like_length(feeds: list[ForwardInput]) -> Iterator[list[ForwardInput]]:
    """Padding is computed like any token, so a short feed does not share a call with a much longer one."""
    group: list[ForwardInput] = []
    real = 0
    for feed in sorted(feeds, key=_new_tokens):
        length = _new_tokens(feed)
        padded = length * (len(group) + 1)
        if group and (padded > _MOST_TOKENS or padded - real - length > _MOST_PADDING):
            yield group
            group = []
            real = 0
        group.append(feed)
        real += length
    yield group


def _new_tokens(feed: ForwardInput) -> int:
    return len(feed.source) + len(feed.tokens)


def _pad_left(rows: Sequence[Any], filler: int) -> Ints:
    padded = np.full((len(rows), max(map(len, rows))), filler, np.int64)
    for target, row in zip(padded, rows, strict=True):
        target[-len(row) :] = row
    return padded
