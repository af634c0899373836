"""The quickest way to run a model that still gives its own logits. Slow is fine; wrong is not."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from decodecli.models.arrays import Floats
from decodecli.models.runners.contract import ForwardInput, ModelShape
from decodecli.models.runners.generic.base import GenericRunner
from decodecli.models.runners.generic.longrope import LongRopeRunner, rope_switch
from decodecli.models.runners.generic.native import NativeRunner
from decodecli.models.runners.generic.slotted import SlottedRunner
from decodecli.models.runners.generic.uncached import UncachedRunner
from decodecli.models.runners.generic.wrapper import Wrapped

# Families that the contract test covers. Any other must pass a trial when it loads, and so must recurrent ones:
# whether they can go on with several tokens at once depends on the release of transformers.
_TESTED = ("gpt2", "llama", "mistral", "qwen2", "qwen3", "gemma2", "gemma3_text", "bloom", "t5", "bart")
# These take no position ids, but depend only on distances, which padding on the left keeps.
_RELATIVE = ("bloom", "mpt", "t5", "mt5", "umt5")


def choose_runner(transformers_model: Any) -> GenericRunner:
    model = Wrapped(transformers_model)
    shape = model.shape()
    reference = UncachedRunner(model, shape)
    tested = model.config.model_type in _TESTED and not _is_remote(model)
    for runner in _cached_runners(model, shape):
        if tested or _agrees(runner, reference):
            return runner
    return reference


def _cached_runners(model: Wrapped, shape: ModelShape) -> Iterator[GenericRunner]:
    if model.cache_name is None:
        return
    if switch := rope_switch(model.config):
        yield LongRopeRunner(model, shape, switch)
        return
    if _has_plain_cache(model):
        chunked = getattr(model.config, "attention_chunk_size", None)
        if (model.takes_positions or model.config.model_type in _RELATIVE) and not chunked:
            yield SlottedRunner(model, shape, pads=True)
        yield SlottedRunner(model, shape, pads=False)
    yield NativeRunner(model, shape, one_at_a_time=False)
    yield NativeRunner(model, shape, one_at_a_time=True)


def _has_plain_cache(model: Wrapped) -> bool:
    if _is_remote(model) or getattr(model.model, "_is_stateful", False):
        return False
    try:
        layers = DynamicCache(config=model.model.config).layers
    except (AttributeError, KeyError, TypeError, ValueError):
        return False
    return bool(layers) and all(type(layer) in (DynamicLayer, DynamicSlidingWindowLayer) for layer in layers)


def _is_remote(model: Wrapped) -> bool:
    return not type(model.model).__module__.startswith("transformers.")


def _agrees(runner: GenericRunner, reference: GenericRunner) -> bool:
    try:
        got = _trial(runner)
        expected = _trial(reference)
    except Exception:  # however the model objects, the next runner gets its turn
        return False
    tolerance = 1e-4 if runner.dtype == "float32" else 0.03
    return bool(np.abs(got - expected).max() <= tolerance * np.abs(expected).max())


class _Sequence(NamedTuple):
    tokens: tuple[int, ...]
    source: tuple[int, ...] = ()
    state: Any = None


def _trial(runner: GenericRunner) -> Floats:
    """Logits from two prompts of different lengths, forks, and edges of unequal length, one from a row left behind."""
    size = runner.shape.vocabulary
    short = tuple(token % size for token in range(11, 13))
    long = tuple(token % size for token in range(13, 20))
    logits: list[Floats] = []

    def extend(*edges: tuple[_Sequence, tuple[int, ...]]) -> list[_Sequence]:
        feeds = [_feed(before, tokens) for before, tokens in edges]
        extended = []
        for (before, tokens), reading in zip(edges, runner.forward(feeds), strict=True):
            logits.extend(row.values for row in reading.logits)
            extended.append(_Sequence(before.tokens + tokens, before.source, reading.states[-1]))
        return extended

    if runner.shape.encoder_decoder:
        prompts = extend((_Sequence((), short), short[:1]), (_Sequence((), long), short[:1]))
    else:
        prompts = extend((_Sequence(()), short), (_Sequence(()), long))
    forks = extend(*((prompt, (token,)) for prompt in prompts for token in short))
    extend((forks[3], long[:1]), (prompts[0], long[:3]), (forks[0], long[:2]))
    return np.stack(logits)


def _feed(before: _Sequence, tokens: tuple[int, ...]) -> ForwardInput:
    logits_at = (-3, -1) if len(tokens) > 2 else (-1,)
    if before.state is None:
        return ForwardInput(before.tokens + tokens, source=before.source, logits_at=logits_at)
    return ForwardInput(tokens, before.state, logits_at=logits_at)
