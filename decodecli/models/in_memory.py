"""Working with a transformers or peft model that is already in memory, without modifying it."""

import copy
import json
import weakref
from itertools import chain
from typing import Any

import numpy as np
import torch
from transformers import PreTrainedModel

from decodecli.errors import ModelError, first_line, log
from decodecli.models.arrays import Floats
from decodecli.models.failures import is_out_of_memory
from decodecli.models.fingerprint import fingerprint
from decodecli.models.multimodal import AbsentTower, text_side, towers

_SAMPLES_PER_TENSOR = 1024


class WeightChangeDetector:
    """Detects that the caller has changed a model's weights, as training does, since the model was loaded."""

    def __init__(self, original: Any, running: Any) -> None:
        """`running` is the shallow copy that the runner uses, or None if the runner has its own copy of the weights."""
        self._original = weakref.ref(original)
        self._original_fingerprint = _fingerprint(original)
        self._running = running
        self._running_fingerprint = None if running is None else _fingerprint(running)

    def check(self) -> None:
        # The prefix cache holds results of the old weights, which would be mixed with results of the new ones.
        if self._running is not None and _fingerprint(self._running) != self._running_fingerprint:
            raise ModelError("the model's weights have changed since this workbench was made", "make a new one")
        original = self._original()
        if original is not None and (now := _fingerprint(original)) != self._original_fingerprint:
            self._original_fingerprint = now
            log.warning("the model has changed, and this workbench keeps its earlier weights; make a new one to use it")


def check_model(model: Any) -> Any:
    """Check that the model can generate, and return it without any wrapper from `torch.compile`."""
    model = getattr(model, "_orig_mod", model)
    base = model.get_base_model() if hasattr(model, "get_base_model") else model
    if not isinstance(base, PreTrainedModel):
        kind = type(model).__name__
        raise ModelError(f"model should be a Hub name, a folder, or a transformers or peft model, not {kind}")
    if not text_side(base).can_generate():
        fix = "load it with AutoModelForCausalLM or AutoModelForSeq2SeqLM"
        raise ModelError(f"a {type(base).__name__} cannot generate", fix)
    if any(parameter.is_meta for parameter in model.parameters()):
        raise ModelError("some of the model's weights are offloaded or not loaded", "load it whole", "give its folder")
    return model


def shallow_copy(model: Any, device: str | None, dtype: str) -> Any:
    """Copy the model, in evaluation mode, sharing each tensor that needs no change of device or dtype.

    The copy has new modules, config and parameters, so only a write into a tensor could affect the original. It
    has none of a multimodal model's towers.
    """
    converts = model.dtype != getattr(torch, dtype)
    left_out = towers(model)
    prefixes = tuple(f"{name}." for name in left_out)
    replacements: dict[int, Any] = {id(tower): AbsentTower() for tower in left_out.values()}
    for name, parameter in model.named_parameters():
        if name.startswith(prefixes):
            continue
        if type(parameter) is not torch.nn.Parameter:  # Only its own library can convert a quantised weight.
            replacements[id(parameter)] = parameter
            continue
        values = parameter.detach().to(device)
        if converts and values.is_floating_point():
            values = values.to(getattr(torch, dtype))
        replacements[id(parameter)] = torch.nn.Parameter(values, requires_grad=False)
    for buffer in model.buffers():
        replacements[id(buffer)] = buffer.detach().to(device, copy=True)
    try:
        return copy.deepcopy(model, replacements).eval()
    except (TypeError, RuntimeError) as error:
        if is_out_of_memory(error):
            raise
        cause = f"cannot use this model in place ({first_line(error)})"
        raise ModelError(cause, "save it and give its folder") from None


def runtime(model: Any) -> dict[str, Any]:
    """A record's fields for the model. The name is the original checkpoint's, so a fingerprint is needed too."""
    fields = {"model": model.name_or_path or f"<{type(model).__name__}>", "revision": None, "in_memory": True}
    fields["fingerprint"] = _fingerprint(model)
    is_off = any(getattr(module, "disable_adapters", None) is True for module in model.modules())
    if getattr(model, "peft_config", None) and not is_off:
        active = model.active_adapters
        fields["adapter"] = "+".join(active() if callable(active) else active)
    return fields


def has_hooks(model: Any) -> bool:
    """Whether the caller's own code runs in a forward pass, as it does to steer or to inspect a model."""
    for module in model.modules():
        hooks = chain(module._forward_hooks.values(), module._forward_pre_hooks.values())
        if any(not str(getattr(hook, "__module__", "")).startswith("transformers.") for hook in hooks):
            return True
        if "forward" in vars(module):
            return True
    return False


def probe_tokens(model: Any) -> tuple[int, ...]:
    """Tokens for checking that two forms of a model agree. They include the last id, which may be newly added."""
    size = model.get_input_embeddings().weight.shape[0]
    return tuple((size - 1) * sixths // 6 for sixths in (1, 4, 6, 2, 5, 3))


def probe_logits(model: Any, tokens: tuple[int, ...]) -> Floats:
    """The logits [tokens, vocabulary] of one uncached forward pass."""
    model = text_side(model)
    ids = torch.tensor([tokens], device=model.device)
    decoder = {"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}
    with torch.no_grad():
        output = model(input_ids=ids, **decoder, use_cache=False, return_dict=True)
    logits: Floats = output.logits[0].float().cpu().numpy()
    return logits


def logits_match(logits: Floats, expected: Floats, dtype: str) -> bool:
    tolerance = 1e-4 if dtype == "float32" else 0.05
    max_error = tolerance * np.abs(expected).max()
    return logits.shape == expected.shape and bool(np.abs(logits - expected).max() <= max_error)


def _fingerprint(model: Any) -> str:
    samples = []
    for name, parameter in model.named_parameters():
        flat = parameter.detach().flatten()
        some = flat[:: max(len(flat) // _SAMPLES_PER_TENSOR, 1)]
        samples.append(json.dumps([name, len(flat)]).encode() + some.float().cpu().numpy().tobytes())
    return fingerprint(samples)
