"""For attention models: keys and values live in shared slots, and each call gathers the ones that its rows see."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from transformers import DynamicCache, EncoderDecoderCache

from decodecli.models.arrays import Ints
from decodecli.models.runners.contract import Feed, ModelShape, Reading
from decodecli.models.runners.generic.base import GenericRunner
from decodecli.models.runners.generic.sources import Source, SourceBatch, keep_sources
from decodecli.models.runners.generic.store import BLANK, DISCARD, RESERVED, SlotStore
from decodecli.models.runners.generic.wrapper import Wrapped
from decodecli.models.runners.slots import Path, Slot, SlotPool

_MOST_TOKENS = 2048  # In one call, padding included. It bounds the memory of activations.
_MOST_PADDING = 128


class SlottedRunner(GenericRunner):
    caching = "shared cache"
    resumes = "anywhere"

    def __init__(self, model: Wrapped, shape: ModelShape, *, pads: bool) -> None:
        super().__init__(model, shape)
        self.pads = pads  # Whether rows of different lengths may share a call.
        self.pool = SlotPool(shape.token_bytes, RESERVED)
        self._store = SlotStore(len(DynamicCache(config=model.model.config).layers))
        self._sources = SourceBatch()

    def kind(self, feed: Feed) -> Hashable:
        if self.pads:
            return feed.state is None
        return feed.state is None, length_before(feed), len(feed.tokens)

    def calls(self, feeds: Sequence[Feed]) -> Iterator[list[Feed]]:
        for group in super().calls(feeds):
            yield from _of_like_length(group)

    def run(self, feeds: Sequence[Feed]) -> list[Reading]:
        sources = [_source_of(feed) for feed in feeds]
        slots, paths = zip(*map(self._extend, feeds, sources), strict=True)
        # Each path is aligned at its end, with no gap inside it, so that distances between tokens stay true.
        read = _pad_left(paths, BLANK)  # [rows, past + new]
        # A row with fewer new tokens is padded over its ancestors' columns, whose slots it must not write.
        write = _pad_left([[slot.index for slot in own] for own in slots], DISCARD)  # [rows, new]
        cache: Any = self._store.view(self.model.tensor(read), self.model.tensor(write), int(read.max()) + 1)

        encodes = self.model.encoder_decoder and feeds[0].state is None
        encoded = source_mask = None
        if encodes:
            encoded, source_mask = self.model.encode([feed.source for feed in feeds])
            cache = EncoderDecoderCache(cache, DynamicCache())
        elif self.model.encoder_decoder:
            encoded, source_mask, cross = self._sources.gather(sources)
            cache = EncoderDecoderCache(cache, cross)

        real = read != BLANK
        positions = np.maximum(real.cumsum(axis=1) - 1, 0)
        output = self.model.call(
            self.model.tensor(_pad_left([feed.tokens for feed in feeds], 0)),
            feeds,
            encoded,
            source_mask,
            cache=cache,
            use_cache=True,
            mask=self.model.tensor(real),
            positions=self.model.tensor(positions[:, -write.shape[1] :]),
        )
        readings = self.model.readings(output, feeds, slots)
        if not encodes:
            return readings
        keep_sources(sources, [len(feed.source) for feed in feeds], encoded, cache.cross_attention_cache)
        return [replace(reading, encoded=source) for reading, source in zip(readings, sources, strict=True)]

    def _extend(self, feed: Feed, source: Source | None) -> tuple[list[Slot], Path]:
        parent = feed.state if isinstance(feed.state, Slot) else None
        return self.pool.extend(parent, feed.tokens, source)


def length_before(feed: Feed) -> int:
    return feed.state.length if isinstance(feed.state, Slot) else 0


def _source_of(feed: Feed) -> Any:
    """A feed's state is a slot, or else the source itself, before the decoder's first token."""
    if isinstance(feed.state, Slot):
        return feed.state.shared
    return Source() if feed.source else feed.state


def _of_like_length(feeds: list[Feed]) -> Iterator[list[Feed]]:
    """Padding is computed like any token, so a short feed does not share a call with a much longer one."""
    group: list[Feed] = []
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


def _new_tokens(feed: Feed) -> int:
    return len(feed.source) + len(feed.tokens)


def _pad_left(rows: Sequence[Any], filler: int) -> Ints:
    padded = np.full((len(rows), max(map(len, rows))), filler, np.int64)
    for target, row in zip(padded, rows, strict=True):
        target[-len(row) :] = row
    return padded
