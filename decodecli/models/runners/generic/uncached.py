"""For models whose state cannot be forked safely: it gives none, so each row is read from its start."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from decodecli.models.runners.contract import ForwardInput, ForwardOutput
from decodecli.models.runners.generic.base import GenericRunner


class _Encoded(NamedTuple):
    states: torch.Tensor  # [1, source length, width]
    size: int


class UncachedRunner(GenericRunner):
    caching = "no cache"
    resumes = "never"

    def kind(self, feed: ForwardInput) -> Hashable:
        source_length = len(feed.source) if feed.state is None else feed.state.states.shape[1]
        return len(feed.tokens), source_length

    def run(self, feeds: Sequence[ForwardInput]) -> list[ForwardOutput]:
        ids = self.model.tensor([feed.tokens for feed in feeds])
        unsaved = [[None] * len(feed.tokens) for feed in feeds]
        if not self.model.encoder_decoder:
            return self.model.readings(self.model.call(ids, feeds), feeds, unsaved)

        sources = [feed.state or self._encode(feed.source) for feed in feeds]
        output = self.model.call(ids, feeds, torch.cat([source.states for source in sources]))
        readings = self.model.readings(output, feeds, unsaved)
        return [replace(reading, encoded=source) for reading, source in zip(readings, sources, strict=True)]

    def _encode(self, source: Sequence[int]) -> _Encoded:
        states, _ = self.model.encode([source])
        return _Encoded(states, states.nbytes)
