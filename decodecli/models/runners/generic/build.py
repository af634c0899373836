"""Building a generic runner: loading with transformers, and finding the fastest KV cache that is correct."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM, DynamicCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer
from transformers.modeling_utils import load_state_dict
from transformers.models.auto import modeling_auto as auto

from decodecli.errors import DecodeError, ModelError, Option, first_line
from decodecli.models import hub
from decodecli.models.arrays import Floats
from decodecli.models.checkpoint import Checkpoint
from decodecli.models.devices import dtype_name
from decodecli.models.failures import is_out_of_memory
from decodecli.models.runners.contract import ForwardInput
from decodecli.models.runners.generic.kernel_linear import move_to_kernel
from decodecli.models.runners.generic.native import NativeCacheRunner
from decodecli.models.runners.generic.runner import GenericRunner, UncachedRunner
from decodecli.models.runners.generic.slotted import LongRopeRunner, SlotCacheRunner, longrope_threshold
from decodecli.models.runners.generic.wrapper import ModelWrapper
from decodecli.models.weight_checks import check_scales, check_unused, is_offset, unwrapped, warn_of_borrowed_head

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
        _check_generates_text(name, module.config)
    try:
        model = ModelWrapper(module, on_kernel=on_kernel)
        reference = UncachedRunner(model)
        tested = model.config.model_type in _TESTED and not _is_remote_code(module)
        return next((runner for runner in _cached_runners(model) if tested or _matches(runner, reference)), reference)
    except Exception as error:  # The first forward pass runs the family's own code, which may raise anything.
        if is_out_of_memory(error):
            raise
        raise ModelError(f"cannot run {name}: {first_line(error)}") from None


def load_pretrained(checkpoint: Checkpoint, device: str, dtype: str) -> Any:
    """Load a transformers model, and refuse any checkpoint that would not decode as published."""
    try:
        return _load(checkpoint, device, dtype)
    except Exception as error:  # Each file format and model family raises its own errors.
        if isinstance(error, DecodeError) or is_out_of_memory(error):
            raise
        raise _load_error(checkpoint, error) from None


def _load_error(checkpoint: Checkpoint, error: Exception) -> ModelError:
    name = checkpoint.name
    if "trust_remote_code" in str(error) and not checkpoint.trust_remote_code:
        return ModelError(f"{name} needs its own code", Option("read it, then pass {}", "trust_remote_code", True))
    if "automatic conversion of the weights" in str(error):  # The error only points to a report that is silenced.
        cause = f"transformers cannot convert the weights of {name} to its own layout"
        return ModelError(cause, "load it with transformers' from_pretrained to see which tensors are at fault")
    return ModelError(f"cannot load {name}: {first_line(error)}")


def _load(checkpoint: Checkpoint, device: str, dtype: str) -> Any:
    config = AutoConfig.from_pretrained(checkpoint.folder, trust_remote_code=checkpoint.trust_remote_code)
    _check_generates_text(checkpoint.name, config)
    if getattr(config, "num_hidden_layers", 1) < 1:
        raise ModelError(f"the config of {checkpoint.name} names no layers", "correct config.json")
    dtypes, zeros = _survey(checkpoint)
    check_scales(checkpoint, dtypes)
    # SDPA silently skips the soft cap on attention scores.
    attention = {"attn_implementation": "eager"} if getattr(config, "attn_logit_softcapping", None) else {}
    auto_model = AutoModelForSeq2SeqLM if config.is_encoder_decoder else AutoModelForCausalLM
    with _without_adapter(checkpoint) as folder:
        module, report = auto_model.from_pretrained(
            folder,
            dtype=getattr(torch, dtype),
            device_map=device,  # Each tensor goes straight to the device, so the host need not hold the whole model.
            trust_remote_code=checkpoint.trust_remote_code,
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # This makes the report name the mismatched tensors.
            **attention,
        )
    # The model computes some of its buffers, whatever the checkpoint holds for them.
    unused = set(report["unexpected_keys"]) - dict(module.named_buffers()).keys()
    check_unused(checkpoint, module.state_dict(), unused, lambda name: unwrapped(name) in zeros)
    mismatched = [f"{name} (wrong shape)" for name, *_ in report["mismatched_keys"]]
    if missing := sorted([*report["missing_keys"], *mismatched]):
        raise checkpoint.missing_weights(missing)
    warn_of_borrowed_head(checkpoint, dtypes)
    return module


def _survey(checkpoint: Checkpoint) -> tuple[dict[str, str], set[str]]:
    """The type of each stored tensor, and the offsets that are all zeros. The files are mapped, so little is read."""
    dtypes = {}
    zeros = set()
    for path in hub.complete_weights(checkpoint.folder, hub.MODEL_WEIGHTS):
        with checkpoint.reading(path):
            tensors = load_state_dict(path)
        for name, tensor in tensors.items():
            if not torch.is_tensor(tensor):  # A trainer may pickle its own state among the weights.
                continue
            dtypes[name] = dtype_name(tensor.dtype)
            if is_offset(name) and not tensor.float().any():
                zeros.add(unwrapped(name))
    return dtypes, zeros


@contextmanager
def _without_adapter(checkpoint: Checkpoint) -> Iterator[Path]:
    """Hide an adapter that lies beside the weights, which transformers would apply whenever peft is installed."""
    if not checkpoint.has_adapter:
        yield checkpoint.folder
        return
    with tempfile.TemporaryDirectory() as links:
        for path in checkpoint.folder.iterdir():
            if path.name != hub.ADAPTER_CONFIG:
                Path(links, path.name).symlink_to(path)
        yield Path(links)


def _check_generates_text(name: str, config: Any) -> None:
    if not _generates_text(config):
        raise ModelError(
            f"{name} is an encoder-only or non-text model ({config.model_type}), which cannot generate",
            "choose a causal or encoder-decoder one, such as openai-community/gpt2",
        )


def _generates_text(config: Any) -> bool:
    if hasattr(config, "auto_map") and config.model_type not in auto.MODEL_MAPPING_NAMES:
        return True
    if config.is_encoder_decoder:
        return config.model_type in auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES
    # Models such as BERT have a causal class too, but its attention is bidirectional unless `is_decoder` is set.
    is_masked = config.model_type in auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
    is_bidirectional = is_masked and not getattr(config, "is_decoder", False)
    return config.model_type in auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES and not is_bidirectional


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
