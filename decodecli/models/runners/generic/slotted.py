"""For attention models: keys and values live in shared slots, and each pass gathers the ones that its rows see."""

from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from transformers import DynamicCache, EncoderDecoderCache

from decodecli.models.runners.contract import Feed, ModelShape, Node
from decodecli.models.runners.generic.base import GenericRunner
from decodecli.models.runners.generic.sources import Source, SourceBatch
from decodecli.models.runners.generic.store import BLANK, DISCARD, RESERVED, SlotStore
from decodecli.models.runners.generic.wrapper import Wrapped
from decodecli.models.runners.slots import Path, SlotPool

_PREFILL_TOKENS = 2048  # padding included; bounds the memory of one pass


class SlottedRunner(GenericRunner):
    caching = "shared cache"

    def __init__(self, model: Wrapped, shape: ModelShape, *, pads: bool) -> None:
        super().__init__(model, shape)
        self.pads = pads  # whether rows of different lengths may share a pass
        self.pool = SlotPool(RESERVED)
        self._store = SlotStore(len(DynamicCache(config=model.model.config).layers))
        self._sources = SourceBatch()

    def kind(self, feed: Feed) -> Hashable:
        past = 0 if feed.state is None else len(feed.state.slots)
        return bool(past) if self.pads else (past, len(feed.tokens))

    def passes(self, feeds: Sequence[Feed]) -> Iterator[list[Feed]]:
        for group in super().passes(feeds):
            if group[0].state is None:
                yield from _of_like_length(group)
            else:
                yield group

    def run(self, feeds: Sequence[Feed]) -> list[Node]:
        starting = feeds[0].state is None
        paths = [self.pool.extend(feed.state, len(feed.tokens), Source() if feed.source else None) for feed in feeds]
        new = max(len(feed.tokens) for feed in feeds)
        slots = _pad_left([path.slots for path in paths], BLANK)  # [rows, past + new]
        real = slots != BLANK
        cache: Any = self._store.view(
            read=self.model.tensor(slots),
            write=self.model.tensor(np.where(real, slots, DISCARD)[:, -new:]),
            size=self.pool.size,
        )

        encoded = source_mask = None
        if self.model.encoder_decoder and starting:
            encoded, source_mask = self.model.encode([feed.source for feed in feeds])
            cache = EncoderDecoderCache(cache, DynamicCache())
        elif self.model.encoder_decoder:
            encoded, source_mask, cross = self._sources.gather([path.context for path in paths])
            cache = EncoderDecoderCache(cache, cross)

        output = self.model.call(
            self.model.tensor(_pad_left([feed.tokens for feed in feeds], 0)),
            feeds,
            encoded,
            source_mask,
            cache=cache,
            use_cache=True,
            mask=self.model.tensor(real),
            positions=self.model.tensor(np.maximum(real.cumsum(axis=1) - 1, 0)[:, -new:]),
        )
        if encoded is not None and starting:
            _keep_sources(feeds, paths, encoded, cache.cross_attention_cache)
        return self.model.nodes(output, feeds, paths)


def _keep_sources(feeds: Sequence[Feed], paths: Sequence[Path], encoded: torch.Tensor, cross: Any) -> None:
    for row, (feed, path) in enumerate(zip(feeds, paths, strict=True)):
        length = len(feed.source)
        path.context.encoded = encoded[row, :length].clone()
        path.context.cross = [
            both[row, :, :length].clone() for layer in cross.layers for both in (layer.keys, layer.values)
        ]


def _of_like_length(prompts: list[Feed]) -> Iterator[list[Feed]]:
    """Padding is computed like any token, so a short prompt does not share a prefill with a much longer one."""
    group: list[Feed] = []
    real = 0
    for feed in sorted(prompts, key=lambda feed: len(feed.source) + len(feed.tokens)):
        length = len(feed.source) + len(feed.tokens)
        padded = length * (len(group) + 1)
        if group and (padded > _PREFILL_TOKENS or padded - real - length > 128):
            yield group
            group, real = [], 0
        group.append(feed)
        real += length
    yield group


def _pad_left(rows: Sequence[Any], filler: int) -> Any:
    padded = np.full((len(rows), max(map(len, rows))), filler, np.int64)
    for target, row in zip(padded, rows, strict=True):
        target[-len(row) :] = row
    return padded
