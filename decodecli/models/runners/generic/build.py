"""Building a generic runner: finding the fastest KV cache that is correct for a transformers model."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from decodecli.errors import ModelError, first_line
from decodecli.models.arrays import Floats
from decodecli.models.checkpoint import Checkpoint
from decodecli.models.failures import is_out_of_memory
from decodecli.models.runners.contract import ForwardInput
from decodecli.models.runners.generic.kernel_linear import move_to_kernel
from decodecli.models.runners.generic.model_classes import check_generates_text
from decodecli.models.runners.generic.native import NativeCacheRunner
from decodecli.models.runners.generic.pretrained import load_pretrained
from decodecli.models.runners.generic.runner import GenericRunner, UncachedRunner
from decodecli.models.runners.generic.slotted import LongRopeRunner, SlotCacheRunner, longrope_threshold
from decodecli.models.runners.generic.wrapper import ModelWrapper

# Our tests cover these families. Any other model is checked against an uncached run when it loads. That includes
# recurrent models, since their support for resuming with several tokens depends on the version of transformers.
_TESTED = ("gpt2", "llama", "mistral", "qwen2", "qwen3", "gemma2", "gemma3_text", "bloom", "t5", "bart")
# These families take no position ids, but depend only on relative positions, which left padding preserves.
_RELATIVE = ("bloom", "mpt", "t5", "mt5", "umt5")


def generic_from_checkpoint(checkpoint: Checkpoint, device: str, dtype: str) -> GenericRunner:
    module = load_pretrained(checkpoint, device, dtype)
    return generic_from_module(checkpoint.name, module, on_kernel=move_to_kernel(module))


def generic_from_module(name: str, module: Any, *, on_kernel: bool = False) -> GenericRunner:
    if not _is_remote_code(module):
        check_generates_text(name, module.config)
    try:
        model = ModelWrapper(module, on_kernel=on_kernel)
        reference = UncachedRunner(model)
        tested = model.config.model_type in _TESTED and not _is_remote_code(module)
        return next((runner for runner in _cached_runners(model) if tested or _matches(runner, reference)), reference)
    except Exception as error:  # The first forward pass runs the family's own code, which may raise anything.
        if is_out_of_memory(error):
            raise
        raise ModelError(f"cannot run {name}: {first_line(error)}") from None


def _cached_runners(model: ModelWrapper) -> Iterator[GenericRunner]:
    """The runners that might suit the model, fastest first."""
    if model.cache_name is None:
        return
    if threshold := longrope_threshold(model.config):
        yield LongRopeRunner(model, threshold)
        return
    if _has_standard_cache(model.module):
        chunked = getattr(model.config, "attention_chunk_size", None)
        if (model.takes_positions or model.config.model_type in _RELATIVE) and not chunked:
            yield SlotCacheRunner(model, pads=True)
        yield SlotCacheRunner(model, pads=False)
    yield NativeCacheRunner(model, one_at_a_time=False)
    yield NativeCacheRunner(model, one_at_a_time=True)


def _has_standard_cache(module: Any) -> bool:
    if _is_remote_code(module) or getattr(module, "_is_stateful", False):
        return False
    try:
        layers = DynamicCache(config=module.config).layers
    except (AttributeError, KeyError, TypeError, ValueError):
        return False
    return bool(layers) and all(type(layer) in (DynamicLayer, DynamicSlidingWindowLayer) for layer in layers)


def _is_remote_code(module: Any) -> bool:
    return not type(module).__module__.startswith("transformers.")


def _matches(runner: GenericRunner, reference: GenericRunner) -> bool:
    try:
        logits = _trial_logits(runner)
        expected = _trial_logits(reference)
    except Exception:  # Whatever the model raises, the next runner should be tried.
        return False
    tolerance = 1e-4 if runner.dtype == "float32" else 0.03
    return bool(np.abs(logits - expected).max() <= tolerance * np.abs(expected).max())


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
