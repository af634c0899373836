"""Feeds to one flat list of rows, and back."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

import numpy as np

from decodecli.errors import PoolFull
from decodecli.models.arrays import Floats, Ints
from decodecli.models.runners.contract import Feed, Reading, Resumes
from decodecli.models.runners.fast.family import Family
from decodecli.models.runners.fast.ops import SCRATCH, Ops, Rows, Sent, Tensor
from decodecli.models.runners.slots import Path, SlotPool, capacity_for

# Reading only this many tokens at once bounds the memory of activations, and lets Ctrl-C in.
_MOST_TOKENS = 384


class Results(NamedTuple):
    logits: Tensor  # [scored rows, vocabulary]
    summaries: Tensor  # [scored rows, a few]
    hidden: list[Tensor]  # For each wanted layer: [inspected rows, width]


class FastRunner:
    name = "fast"
    resumes: Resumes = "anywhere"

    def __init__(self, model: Family, ops: Ops, device: str, dtype: str) -> None:
        self.model = model
        self.ops = ops
        self.backend = ops.name
        self.device = device
        self.dtype = dtype
        numbers = 2 * model.shape.layers * model.kv_heads * model.head_width
        self.shape = replace(model.shape, token_bytes=numbers * (4 if dtype == "float32" else 2))
        self.pool = SlotPool(self.shape.token_bytes, reserved=SCRATCH + 1)
        self._caches: list[Tensor] = [None] * self.shape.layers

    def forward(self, feeds: Sequence[Feed]) -> list[Reading]:
        slots, paths = zip(*(self.pool.extend(feed.state, feed.tokens) for feed in feeds), strict=True)
        self._make_room(1 + max(slot.index for own in slots for slot in own))
        depth = self.shape.layers + 1
        layers = sorted({layer % depth for feed in feeds for layer in feed.layers})

        results = self._in_steps(_flatten(feeds, paths), layers)
        summaries, *hidden = self.ops.to_host([results.summaries, *results.hidden])
        logits = iter(self.ops.rows_of(results.logits, summaries))

        readings = []
        inspected = 0
        for feed, own in zip(feeds, slots, strict=True):
            rows = slice(inspected, inspected + len(feed.tokens))
            own_hidden = {layer: hidden[layers.index(layer % depth)][rows] for layer in feed.layers}
            readings.append(Reading(own, list(islice(logits, len(feed.logits_at))), own_hidden))
            if feed.layers:
                inspected = rows.stop
        return readings

    def step(self, sent: Sent, layers: Sequence[int]) -> Results:
        """All the work of the device. It is a function of tensors alone, so it can be captured as one graph."""
        hidden = []
        for layer, states in enumerate(self.model.hidden_states(sent, self._caches)):
            if layer in layers:
                hidden.append(states[sent.inspected])
        logits = self.model.logits(states[sent.scored])
        return Results(logits, self.ops.summarise(logits), hidden)

    def head(self, states: Floats) -> Floats:
        return self.ops.to_host([self.model.head(self.ops.tensor(states))])[0]

    def watch(self, tokens: Sequence[int]) -> None:
        self.ops.watch(tokens)

    def fix_pool(self, size: int) -> None:
        """All of it is taken now, so that the cache never moves."""
        slots = SCRATCH + 1 + size // self.shape.token_bytes
        self._caches = [self._new_cache(slots, None) for _ in self._caches]
        self.shape = replace(self.shape, pool_bytes=size)

    def _in_steps(self, rows: Rows, layers: Sequence[int]) -> Results:
        parts = []
        for part in _parts(rows):
            logits, summaries, hidden = self.step(self.ops.send(part), layers)
            scored = slice(len(part.scored))  # What follows is padding.
            parts.append([logits[scored], summaries[scored], *(states[: len(part.inspected)] for states in hidden)])
        logits, summaries, *hidden = map(self.ops.stack, zip(*parts, strict=True))
        return Results(logits, summaries, hidden)

    def _make_room(self, slots: int) -> None:
        for layer, cache in enumerate(self._caches):
            if cache is None or cache.shape[2] < slots:
                if self.shape.pool_bytes is not None:
                    raise PoolFull
                self._caches[layer] = self._new_cache(capacity_for(slots), cache)

    def _new_cache(self, slots: int, old: Tensor | None) -> Tensor:
        return self.ops.new_cache(self.model.kv_heads, slots, self.model.head_width, old)


def _flatten(feeds: Sequence[Feed], paths: Sequence[Path]) -> Rows:
    spans: list[tuple[int, int]] = []
    scored: list[int] = []
    inspected: list[int] = []
    start = 0
    for feed, path in zip(feeds, paths, strict=True):
        end = start + len(path)
        spans += [(start, own + 1) for own in range(end - len(feed.tokens), end)]
        scored += [len(spans) + offset for offset in feed.logits_at]
        if feed.layers:
            inspected += range(len(spans) - len(feed.tokens), len(spans))
        start = end
    tokens = np.array([token for feed in feeds for token in feed.tokens])
    wanted = (np.array(rows, np.int64) for rows in (scored, inspected))
    return Rows(tokens, np.concatenate(paths), np.array(spans, np.int32), *wanted)


def _parts(rows: Rows) -> Iterator[Rows]:
    if len(rows.tokens) <= _MOST_TOKENS:
        yield rows
        return
    for start in range(0, len(rows.tokens), _MOST_TOKENS):
        own = slice(start, start + _MOST_TOKENS)
        spans = rows.spans[own]
        paths = rows.paths[spans[0, 0] : spans[-1, 1]]
        yield Rows(
            rows.tokens[own], paths, spans - spans[0, 0], _within(rows.scored, own), _within(rows.inspected, own)
        )


def _within(rows: Ints, part: slice) -> Ints:
    inside: Ints = rows[(part.start <= rows) & (rows < part.stop)] - part.start
    return inside
