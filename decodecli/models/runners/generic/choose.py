"""The quickest way to run a model that still gives its own logits. Slow is fine; wrong is not."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from decodecli.models.arrays import Floats
from decodecli.models.runners.contract import Feed, ModelShape
from decodecli.models.runners.generic.base import GenericRunner
from decodecli.models.runners.generic.longrope import LongRopeRunner, rope_switch
from decodecli.models.runners.generic.native import NativeRunner
from decodecli.models.runners.generic.slotted import SlottedRunner
from decodecli.models.runners.generic.uncached import UncachedRunner
from decodecli.models.runners.generic.wrapper import Wrapped

# Families that the contract test covers. Any other must pass a trial when it loads.
_TESTED = ("gpt2", "llama", "mistral", "qwen2", "qwen3", "gemma2", "gemma3_text", "bloom", "mamba", "t5", "bart")
# These take no position ids, but depend only on distances, which padding on the left keeps.
_RELATIVE = ("bloom", "mpt", "t5", "mt5", "umt5")


def choose_runner(transformers_model: Any) -> GenericRunner:
    model = Wrapped(transformers_model)
    shape = model.shape()
    reference = UncachedRunner(model, shape)
    trusted = model.config.model_type in _TESTED and not _is_remote(model)
    return next((one for one in _cached_runners(model, shape) if trusted or _agrees(one, reference)), reference)


def _cached_runners(model: Wrapped, shape: ModelShape) -> Iterator[GenericRunner]:
    if model.cache_name is None:
        return
    if rope_switch(model.config):
        yield LongRopeRunner(model, shape)
        return
    if _has_plain_cache(model):
        chunked = getattr(model.config, "attention_chunk_size", None)
        if (model.takes_positions or model.config.model_type in _RELATIVE) and not chunked:
            yield SlottedRunner(model, shape, pads=True)
        yield SlottedRunner(model, shape, pads=False)
    yield NativeRunner(model, shape)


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
        got, expected = _trial(runner), _trial(reference)
    except Exception:  # however the model objects, the next runner gets its turn
        return False
    tolerance = 1e-4 if runner.dtype == "float32" else 0.03
    return bool(np.abs(got - expected).max() <= tolerance * np.abs(expected).max())


def _trial(runner: GenericRunner) -> Floats:
    """Logits from two prompts of different lengths, a fork, and a row that falls behind."""
    size = runner.shape.vocabulary
    short, long = (tuple(token % size for token in tokens) for tokens in ((11, 12), (13, 14, 15, 16, 17, 18, 19)))
    if runner.shape.encoder_decoder:
        roots = runner.forward([Feed(short[:1], source=short), Feed(short[:1], source=long)])
    else:
        roots = runner.forward([Feed(short), Feed(long)])
    forks = runner.forward([Feed((token,), root.state) for root in roots for token in short])
    leaves = runner.forward([Feed(long[:1], node.state) for node in (forks[3], roots[0], forks[0])])
    return np.concatenate([node.logits for node in (*roots, *forks, *leaves)])
