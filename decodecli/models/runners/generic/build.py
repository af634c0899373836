"""Building a generic runner: finding the fastest KV cache that is correct for a transformers model."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from typing import Any

from transformers import DynamicCache

from decodecli.errors import ModelError, first_line, log
from decodecli.models.checkpoint import Checkpoint
from decodecli.models.failures import is_out_of_memory
from decodecli.models.runners.generic.hybrid import HybridRunner
from decodecli.models.runners.generic.kernel_linear import move_to_kernel
from decodecli.models.runners.generic.model_classes import check_generates_text
from decodecli.models.runners.generic.native import NativeCacheRunner
from decodecli.models.runners.generic.pretrained import load_pretrained
from decodecli.models.runners.generic.runner import GenericRunner, UncachedRunner
from decodecli.models.runners.generic.slotted import LongRopeRunner, SlotCacheRunner, longrope_threshold
from decodecli.models.runners.generic.trial import Trial
from decodecli.models.runners.generic.wrapper import ModelWrapper

# Our tests cover these families. Any other model is checked against an uncached run when it loads. That includes
# recurrent models, since their support for resuming with several tokens depends on the version of transformers.
_TESTED = ("gpt2", "llama", "mistral", "qwen2", "qwen3", "gemma2", "gemma3_text", "bloom", "t5", "bart")
# These families take no position ids, but depend only on relative positions, which left padding preserves.
_RELATIVE = ("bloom", "mpt", "t5", "mt5", "umt5")
# These are the classes of transformers' cache layers for which we have batched replacements.
_ATTENTION_LAYERS = {"DynamicLayer", "DynamicSlidingWindowLayer", "DummyLayer"}
_RECURRENT_LAYERS = {
    "LinearAttentionLayer",
    "LinearAttentionAndFullAttentionLayer",
    "LinearAttentionAndSlidingWindowAttentionLayer",
}


def generic_from_checkpoint(checkpoint: Checkpoint, device: str, dtype: str) -> GenericRunner:
    module = load_pretrained(checkpoint, device, dtype)
    return generic_from_module(checkpoint.name, module, on_kernel=move_to_kernel(module))


def generic_from_module(name: str, module: Any, *, on_kernel: bool = False) -> GenericRunner:
    if not _is_remote_code(module):
        check_generates_text(name, module.config)
    try:
        return _fastest_correct(name, ModelWrapper(module, on_kernel=on_kernel))
    except Exception as error:  # The first forward pass runs the family's own code, which may raise anything.
        if is_out_of_memory(error):
            raise
        raise ModelError(f"cannot run {name}: {first_line(error)}") from None


def _fastest_correct(name: str, model: ModelWrapper) -> GenericRunner:
    uncached = UncachedRunner(model)
    trial = Trial(uncached)
    is_tested = model.config.model_type in _TESTED and not _is_remote_code(model.module)  # These skip the trial.
    failures = 0
    chosen: GenericRunner = uncached
    for make in _cached_runners(model):
        if runner := make() if is_tested else trial.passing(make):
            chosen = runner
            break
        failures += 1
    if failures and chosen.drawback:
        log.warning("%s failed the check of a faster KV cache, so %s", name, chosen.drawback)
    return chosen


def _cached_runners(model: ModelWrapper) -> Iterator[Callable[[], GenericRunner]]:
    """The runners that might suit the model, fastest first."""
    if model.cache_name is None:
        return
    if threshold := longrope_threshold(model.config):
        yield partial(LongRopeRunner, model, threshold)
        return
    layers = _cache_layers(model)
    if layers and layers <= _ATTENTION_LAYERS and not getattr(model.module, "_is_stateful", False):
        chunked = getattr(model.config, "attention_chunk_size", None)
        if (model.takes_positions or model.config.model_type in _RELATIVE) and not chunked:
            yield partial(SlotCacheRunner, model, pads=True)
        yield partial(SlotCacheRunner, model, pads=False)
    elif layers & _RECURRENT_LAYERS and layers <= _ATTENTION_LAYERS | _RECURRENT_LAYERS and not model.encoder_decoder:
        for one_at_a_time, pads_prompts in product((False, True), (True, False)):
            yield partial(HybridRunner, model, pads_prompts=pads_prompts, one_at_a_time=one_at_a_time)
    for one_at_a_time in (False, True):
        yield partial(NativeCacheRunner, model, one_at_a_time=one_at_a_time)


def _cache_layers(model: ModelWrapper) -> set[str]:
    """The classes of the layers in the model's cache, or none unless that cache is the one that its config implies."""
    if _is_remote_code(model.module):
        return set()
    try:
        implied = [type(layer).__name__ for layer in DynamicCache(config=model.module.config).layers]
        own = None if model.encoder_decoder else model.new_cache()
    except (AttributeError, KeyError, TypeError, ValueError, IndexError):
        return set()
    own = getattr(own, "self_attention_cache", own)  # Decoders that descend from BERT allow for cross-attention.
    # A model that adds layers to its cache, as Dory does, would err by too little for a 16-bit trial to notice.
    is_implied = own is None or (type(own) is DynamicCache and len(own.layers) == len(implied))
    return set(implied) if is_implied else set()


def _is_remote_code(module: Any) -> bool:
    return not type(module).__module__.startswith("transformers.")
