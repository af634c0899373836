"""The generic runner for a model with a cache of its own design. That cache is kept whole, and is copied to fork."""

import copy
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch

from decodecli.models.runners.contract import ForwardInput, ForwardOutput
from decodecli.models.runners.generic.pieces import forward_in_pieces
from decodecli.models.runners.generic.runner import GenericRunner
from decodecli.models.runners.generic.wrapper import ModelWrapper


class _State(NamedTuple):
    cache: Any  # All sequences of one call share this cache.
    row: int
    length: int
    encoded: torch.Tensor | None  # [1, source length, width]
    size: int


class NativeCacheRunner(GenericRunner):
    caching = "the model's own cache"
    resumes = "at_ends"
    drawback = "different prompts cannot share a forward pass"

    def __init__(self, model: ModelWrapper, *, one_at_a_time: bool) -> None:
        super().__init__(model)
        self._one_at_a_time = one_at_a_time

    def forward(self, inputs: Sequence[ForwardInput]) -> list[ForwardOutput]:
        if self._one_at_a_time:
            return forward_in_pieces(super().forward, inputs, one_at_a_time=True)
        return super().forward(inputs)

    def batch_key(self, seq: ForwardInput) -> Hashable:
        if seq.state is None:
            return id(seq)
        return id(seq.state.cache), len(seq.tokens)

    def run_batch(self, batch: Sequence[ForwardInput]) -> list[ForwardOutput]:
        first = batch[0]
        if first.state is None:
            cache = None
            past = 0
            encoded = self.model.encode([first.source])[0] if first.source else None
        else:
            # The model updates its cache in place, but the earlier states must stay usable.
            cache = copy.deepcopy(first.state.cache)
            cache.reorder_cache(self.model.tensor([seq.state.row for seq in batch]))
            past = first.state.length
            encoded = first.state.encoded

        length = past + len(first.tokens)
        result = self.model.call(
            self.model.tensor([seq.tokens for seq in batch]),
            batch,
            None if encoded is None else encoded.expand(len(batch), -1, -1),
            cache=cache,
            use_cache=True,
            positions=self.model.tensor([range(past, length)] * len(batch)),
        )
        cache = self.model.cache_of(result)
        size = _bytes_in(cache, set()) // len(batch)
        no_states = [None] * (len(first.tokens) - 1)
        states = [[*no_states, _State(cache, row, length, encoded, size)] for row in range(len(batch))]
        return self.model.split_result(result, batch, states)


def _bytes_in(value: Any, seen: set[int]) -> int:
    """The total size of the tensors in a cache, whose structure varies by model."""
    if id(value) in seen or isinstance(value, type):
        return 0
    seen.add(id(value))
    if isinstance(value, torch.Tensor):
        return value.nbytes
    if isinstance(value, list | tuple):
        return sum(_bytes_in(part, seen) for part in value)
    parts = value if isinstance(value, dict) else getattr(value, "__dict__", {})
    return sum(_bytes_in(part, seen) for part in parts.values())
