"""For models whose state cannot be forked safely: every pass reads each row from its start."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import torch

from decodecli.models.runners.contract import Feed, Node
from decodecli.models.runners.generic.base import GenericRunner


class _State(NamedTuple):
    tokens: tuple[int, ...]
    encoded: torch.Tensor | None  # [1, source length, width]


class UncachedRunner(GenericRunner):
    caching = "no cache"

    def kind(self, feed: Feed) -> Hashable:
        if feed.state is None:
            return len(feed.tokens), len(feed.source)
        encoded = feed.state.encoded
        return len(feed.state.tokens) + len(feed.tokens), 0 if encoded is None else encoded.shape[1]

    def run(self, feeds: Sequence[Feed]) -> list[Node]:
        states = [self._advance(feed) for feed in feeds]
        sources = [state.encoded for state in states if state.encoded is not None]
        ids = self.model.tensor([state.tokens for state in states])
        return self.model.nodes(self.model.call(ids, feeds, torch.cat(sources) if sources else None), feeds, states)

    def _advance(self, feed: Feed) -> _State:
        if feed.state is not None:
            return _State(feed.state.tokens + feed.tokens, feed.state.encoded)
        return _State(feed.tokens, self.model.encode([feed.source])[0] if feed.source else None)
