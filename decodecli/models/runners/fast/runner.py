"""Feeds to one flat list of rows, and back."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from decodecli.models.arrays import Floats
from decodecli.models.runners.contract import Feed, Node
from decodecli.models.runners.fast.family import Family
from decodecli.models.runners.fast.ops import Ops, Rows, Tensor
from decodecli.models.runners.slots import Path, SlotPool, capacity_for

_MOST_TOKENS = 384  # at once; bounds the memory of activations, and lets Ctrl-C in


class FastRunner:
    name = "fast"

    def __init__(self, model: Family, ops: Ops, device: str, dtype: str) -> None:
        self.model, self.ops = model, ops
        self.backend, self.device, self.dtype = ops.name, device, dtype
        numbers = 2 * model.shape.layers * model.kv_heads * model.head_width
        self.shape = replace(model.shape, token_bytes=numbers * (4 if dtype == "float32" else 2))
        self.pool = SlotPool()
        self._caches: list[Tensor] = [None] * self.shape.layers

    def forward(self, feeds: Sequence[Feed]) -> list[Node]:
        paths = [self.pool.extend(feed.state, len(feed.tokens)) for feed in feeds]
        self._make_room()
        rows, ends = _flatten(feeds, paths), np.cumsum([len(feed.tokens) for feed in feeds]).tolist()

        depth = self.shape.layers + 1
        wanted = {layer % depth for feed in feeds for layer in feed.layers}
        states: dict[int, list[Tensor]] = {layer: [] for layer in (*wanted, depth - 1)}
        for start in range(0, ends[-1], _MOST_TOKENS):
            for layer, x in enumerate(self.model.hidden_states(_part(rows, start, start + _MOST_TOKENS), self._caches)):
                if layer in states:
                    states[layer].append(x)

        last = np.array([at for feed, end in zip(feeds, ends, strict=True) for at in range(end - feed.keep, end)])
        logits = self.ops.to_host(self.model.head(self.ops.take(states[depth - 1], last)))  # [kept rows, vocabulary]
        hidden: dict[int, Floats] = {
            layer: np.concatenate(list(map(self.ops.to_host, states[layer]))) for layer in wanted
        }
        nodes, kept = [], 0
        for feed, path, end in zip(feeds, paths, ends, strict=True):
            own = {layer: hidden[layer % depth][end - len(feed.tokens) : end] for layer in feed.layers}
            nodes.append(Node(path, logits[kept : kept + feed.keep], own))
            kept += feed.keep
        return nodes

    def _make_room(self) -> None:
        slots = capacity_for(self.pool.size)
        for layer, cache in enumerate(self._caches):
            if cache is None or cache.shape[2] < self.pool.size:
                self._caches[layer] = self.ops.new_cache(self.model.kv_heads, slots, self.model.head_width, cache)


def _flatten(feeds: Sequence[Feed], paths: Sequence[Path]) -> Rows:
    spans, start = [], 0
    for feed, path in zip(feeds, paths, strict=True):
        end = start + len(path.slots)
        spans += [(start, own + 1) for own in range(end - len(feed.tokens), end)]
        start = end
    tokens = np.array([token for feed in feeds for token in feed.tokens])
    return Rows(tokens, np.concatenate([path.slots for path in paths]), np.array(spans, np.int32))


def _part(rows: Rows, start: int, end: int) -> Rows:
    spans = rows.spans[start:end]
    return Rows(rows.tokens[start:end], rows.paths[spans[0, 0] : spans[-1, 1]], spans - spans[0, 0])
