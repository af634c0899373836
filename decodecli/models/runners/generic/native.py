"""For recurrent and hybrid models: each prompt keeps a cache of the model's own making, copied at every fork."""

import copy
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch

from decodecli.models.runners.contract import Feed, Node
from decodecli.models.runners.generic.base import GenericRunner


class _State(NamedTuple):
    cache: Any  # shared by all the rows of one pass
    row: int
    length: int
    encoded: torch.Tensor | None  # [1, source length, width]


class NativeRunner(GenericRunner):
    caching = "the model's own cache"

    def kind(self, feed: Feed) -> Hashable:
        return id(feed) if feed.state is None else id(feed.state.cache)

    def run(self, feeds: Sequence[Feed]) -> list[Node]:
        first = feeds[0]
        if first.state is None:
            cache, past, encoded = None, 0, self.model.encode([first.source])[0] if first.source else None
        else:
            # The model updates its cache in place, and the parents may be extended again.
            cache, past, encoded = copy.deepcopy(first.state.cache), first.state.length, first.state.encoded
            cache.reorder_cache(self.model.tensor([feed.state.row for feed in feeds]))
        length = past + len(first.tokens)
        output = self.model.call(
            self.model.tensor([feed.tokens for feed in feeds]),
            feeds,
            None if encoded is None else encoded.expand(len(feeds), -1, -1),
            cache=cache,
            use_cache=True,
            positions=self.model.tensor([range(past, length)] * len(feeds)),
        )
        states = [_State(self.model.cache_of(output), row, length, encoded) for row in range(len(feeds))]
        return self.model.nodes(output, feeds, states)
