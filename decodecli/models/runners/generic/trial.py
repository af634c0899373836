"""The trial at loading, which compares a way of caching with the model's own uncached forward passes."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch

from decodecli.models.arrays import Floats
from decodecli.models.runners.contract import ForwardInput
from decodecli.models.runners.generic.runner import GenericRunner

_NEGLIGIBLE = 1e-4  # An error below this share of the largest logit passes in any dtype.
_NOISE_MARGIN = 3  # A larger error passes if it is at most this many times the model's own rounding noise.


class Trial:
    def __init__(self, uncached: GenericRunner) -> None:
        self._uncached = uncached

    def passing(self, make: Callable[[], GenericRunner]) -> GenericRunner | None:
        """Make a runner, and return it if it gives the expected logits."""
        try:
            runner = make()
            error = np.abs(_trial_logits(runner) - self._expected).max()
            passes = error <= _NEGLIGIBLE * np.abs(self._expected).max() or error <= _NOISE_MARGIN * self._noise
        except Exception:  # Whatever the model raises, the next runner should be tried.
            return None
        return runner if passes else None

    @cached_property
    def _expected(self) -> Floats:
        return _trial_logits(self._uncached)

    @cached_property
    def _noise(self) -> float:
        """How far rounding alone moves the logits, which depends on the dtype, the depth and the weights.

        Changing the last bit of the embeddings makes every later operation round differently.
        """
        module = self._uncached.model.module
        factor = 1 + torch.finfo(module.dtype).eps
        with ExitStack() as hooks:
            for table in module.modules():
                if isinstance(table, torch.nn.Embedding):
                    hooks.enter_context(table.register_forward_hook(lambda _, __, embedded: embedded * factor))
            nudged = _trial_logits(self._uncached)
        return float(np.abs(nudged - self._expected).max())


class _Sequence(NamedTuple):
    tokens: tuple[int, ...]
    source: tuple[int, ...] = ()
    state: Any = None

    def input_for(self, tokens: tuple[int, ...]) -> ForwardInput:
        logits_at = (-3, -1) if len(tokens) > 2 else (-1,)
        if self.state is None:
            return ForwardInput(self.tokens + tokens, source=self.source, logits_at=logits_at)
        return ForwardInput(tokens, self.state, logits_at=logits_at)


def _trial_logits(runner: GenericRunner) -> Floats:
    """Run two prompts of different lengths, fork them, and extend old and new states by different numbers of tokens."""
    short = tuple(token % runner.shape.vocabulary for token in range(11, 13))
    long = tuple(token % runner.shape.vocabulary for token in range(13, 20))
    logits: list[Floats] = []

    def extend(*steps: tuple[_Sequence, tuple[int, ...]]) -> list[_Sequence]:
        outputs = runner.forward([seq.input_for(tokens) for seq, tokens in steps])
        logits.extend(row.values for output in outputs for row in output.logits)
        pairs = zip(steps, outputs, strict=True)
        return [_Sequence(seq.tokens + tokens, seq.source, output.states[-1]) for (seq, tokens), output in pairs]

    if runner.shape.encoder_decoder:
        prompts = extend((_Sequence((), short), short[:1]), (_Sequence((), long), short[:1]))
    else:
        prompts = extend((_Sequence(()), short), (_Sequence(()), long))
    forks = extend(*((prompt, (token,)) for prompt in prompts for token in short))
    extend((forks[3], long[:1]), (prompts[0], long[:3]), (forks[0], long[:2]))
    return np.stack(logits)
