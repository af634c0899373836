"""The generic runner for recurrent and hybrid models. It keeps the model's own cache, and copies it at each fork."""

import copy
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch

from decodecli.models.logits import Logits
from decodecli.models.runners.contract import ForwardInput, ForwardOutput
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

    def __init__(self, model: ModelWrapper, *, one_at_a_time: bool) -> None:
        super().__init__(model)
        # Some models drop their state when they resume with more than one token.
        self._one_at_a_time = one_at_a_time

    def batch_key(self, seq: ForwardInput) -> Hashable:
        if seq.state is None:
            return id(seq)
        return id(seq.state.cache), len(seq.tokens)

    def run_batch(self, batch: Sequence[ForwardInput]) -> list[ForwardOutput]:
        first = batch[0]
        if self._one_at_a_time and first.state is not None and len(first.tokens) > 1:
            return [self._token_by_token(seq) for seq in batch]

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

    def _token_by_token(self, seq: ForwardInput) -> ForwardOutput:
        state = seq.state
        logits: list[Logits] = []
        hidden = []
        for offset, token in enumerate(seq.tokens, -len(seq.tokens)):
            logits_at = (-1,) if offset in seq.logits_at else ()
            [output] = self.run_batch([replace(seq, tokens=(token,), state=state, logits_at=logits_at)])
            state = output.states[0]
            logits += output.logits
            hidden.append(output.hidden)
        by_layer = {layer: np.concatenate([one[layer] for one in hidden]) for layer in seq.layers}
        return ForwardOutput([*[None] * (len(seq.tokens) - 1), state], logits, by_layer)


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
