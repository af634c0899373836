"""Feeds to one flat list of rows, and back."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import accumulate

import numpy as np

from decodecli.models.arrays import Floats
from decodecli.models.runners.contract import Feed, Reading, Resumes
from decodecli.models.runners.fast.family import Family
from decodecli.models.runners.fast.ops import Ops, Rows, Tensor
from decodecli.models.runners.slots import Path, SlotPool, capacity_for

# Reading only this many tokens at once bounds the memory of activations, and lets Ctrl-C in.
_MOST_TOKENS = 384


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
        self.pool = SlotPool(self.shape.token_bytes)
        self._caches: list[Tensor] = [None] * self.shape.layers

    def forward(self, feeds: Sequence[Feed]) -> list[Reading]:
        slots, paths = zip(*(self.pool.extend(feed.state, feed.tokens) for feed in feeds), strict=True)
        self._make_room(1 + max(slot.index for own in slots for slot in own))

        depth = self.shape.layers + 1
        layers = {layer % depth for feed in feeds for layer in feed.layers}
        ends = list(accumulate(len(feed.tokens) for feed in feeds))
        scored = [end + offset for feed, end in zip(feeds, ends, strict=True) for offset in feed.logits_at]
        final, parts = self._hidden_states(_flatten(feeds, paths, scored), layers)
        logits: Floats = np.zeros((0, self.shape.vocabulary), np.float32)
        if scored:
            logits = self.ops.to_host(self.model.logits(final))  # [scored rows, vocabulary]
        hidden = {layer: self.ops.to_host(self.ops.stack(parts[layer])) for layer in layers}

        readings = []
        for feed, own, end in zip(feeds, slots, ends, strict=True):
            rows = slice(end - len(feed.tokens), end)
            own_hidden = {layer: hidden[layer % depth][rows] for layer in feed.layers}
            readings.append(Reading(own, logits[: len(feed.logits_at)], own_hidden))
            logits = logits[len(feed.logits_at) :]
        return readings

    def head(self, states: Floats) -> Floats:
        return self.ops.to_host(self.model.head(self.ops.tensor(states)))

    def _hidden_states(self, rows: Rows, layers: Iterable[int]) -> tuple[Tensor, dict[int, list[Tensor]]]:
        """The last states of the scored rows, and for each of `layers` its states in parts, each [tokens, width]."""
        final = []
        parts: dict[int, list[Tensor]] = {layer: [] for layer in layers}
        for start in range(0, len(rows.tokens), _MOST_TOKENS):
            sent = self.ops.send(_part(rows, start, start + _MOST_TOKENS))
            for layer, states in enumerate(self.model.hidden_states(sent, self._caches)):
                if layer in parts:
                    parts[layer].append(states)
            final.append(states[sent.scored])
        return self.ops.stack(final), parts

    def _make_room(self, slots: int) -> None:
        for layer, cache in enumerate(self._caches):
            if cache is None or cache.shape[2] < slots:
                capacity = capacity_for(slots)
                self._caches[layer] = self.ops.new_cache(self.model.kv_heads, capacity, self.model.head_width, cache)


def _flatten(feeds: Sequence[Feed], paths: Sequence[Path], scored: Sequence[int]) -> Rows:
    spans = []
    start = 0
    for feed, path in zip(feeds, paths, strict=True):
        end = start + len(path)
        spans += [(start, own + 1) for own in range(end - len(feed.tokens), end)]
        start = end
    tokens = np.array([token for feed in feeds for token in feed.tokens])
    return Rows(tokens, np.concatenate(paths), np.array(spans, np.int32), np.array(scored, np.int64))


def _part(rows: Rows, start: int, end: int) -> Rows:
    spans = rows.spans[start:end]
    scored = rows.scored[(start <= rows.scored) & (rows.scored < end)] - start
    return Rows(rows.tokens[start:end], rows.paths[spans[0, 0] : spans[-1, 1]], spans - spans[0, 0], scored)
