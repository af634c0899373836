"""For recurrent and hybrid models: each prompt keeps a cache of the model's own making, copied at every fork."""

import copy
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from decodecli.models.logits import Logits
from decodecli.models.runners.contract import ForwardInput, ForwardOutput, ModelShape
from decodecli.models.runners.generic.base import GenericRunner
from decodecli.models.runners.generic.wrapper import Wrapped


class _State(NamedTuple):
    cache: Any  # All the rows of one call share it.
    row: int
    length: int
    encoded: torch.Tensor | None  # [1, source length, width]
    size: int


class NativeRunner(GenericRunner):
    caching = "the model's own cache"
    resumes = "at_ends"

    def __init__(self, model: Wrapped, shape: ModelShape, *, one_at_a_time: bool) -> None:
        super().__init__(model, shape)
        # Some models forget their state when they are given several tokens to go on with.
        self._one_at_a_time = one_at_a_time

    def kind(self, feed: ForwardInput) -> Hashable:
        if feed.state is None:
            return id(feed)
        return id(feed.state.cache), len(feed.tokens)

    def run(self, feeds: Sequence[ForwardInput]) -> list[ForwardOutput]:
        first = feeds[0]
        if self._one_at_a_time and first.state is not None and len(first.tokens) > 1:
            return [self._token_by_token(feed) for feed in feeds]

        if first.state is None:
            cache = None
            past = 0
            encoded = self.model.encode([first.source])[0] if first.source else None
        else:
            # The model updates its cache in place, and the parents may be extended again.
            cache = copy.deepcopy(first.state.cache)
            cache.reorder_cache(self.model.tensor([feed.state.row for feed in feeds]))
            past = first.state.length
            encoded = first.state.encoded

        length = past + len(first.tokens)
        output = self.model.call(
            self.model.tensor([feed.tokens for feed in feeds]),
            feeds,
            None if encoded is None else encoded.expand(len(feeds), -1, -1),
            cache=cache,
            use_cache=True,
            positions=self.model.tensor([range(past, length)] * len(feeds)),
        )
        cache = self.model.cache_of(output)
        size = _bytes_in(cache, set()) // len(feeds)
        unsaved = [None] * (len(first.tokens) - 1)
        states = [[*unsaved, _State(cache, row, length, encoded, size)] for row in range(len(feeds))]
        return self.model.readings(output, feeds, states)

    def _token_by_token(self, feed: ForwardInput) -> ForwardOutput:
        state = feed.state
        logits: list[Logits] = []
        hidden = []
        for offset, token in enumerate(feed.tokens, -len(feed.tokens)):
            logits_at = (-1,) if offset in feed.logits_at else ()
            [reading] = self.run([ForwardInput((token,), state, layers=feed.layers, logits_at=logits_at)])
            state = reading.states[0]
            logits += reading.logits
            hidden.append(reading.hidden)
        joined = {layer: np.concatenate([one[layer] for one in hidden]) for layer in feed.layers}
        return ForwardOutput([*[None] * (len(feed.tokens) - 1), state], logits, joined)


def _bytes_in(value: Any, seen: set[int]) -> int:
    """Of all the tensors in a cache, whose layout is each model's own."""
    if id(value) in seen or isinstance(value, type):
        return 0
    seen.add(id(value))
    if isinstance(value, torch.Tensor):
        return value.nbytes
    if isinstance(value, list | tuple):
        return sum(_bytes_in(part, seen) for part in value)
    parts = value if isinstance(value, dict) else getattr(value, "__dict__", {})
    return sum(_bytes_in(part, seen) for part in parts.values())
