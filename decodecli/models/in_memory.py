"""Using a transformers or peft model that is already in memory, without changing it."""

import copy
import json
import logging
import weakref
from collections.abc import Iterator
from itertools import chain
from typing import Any

import torch

from decodecli.errors import DecodeError, first_line
from decodecli.models.fingerprint import fingerprint

_SAMPLES_OF_A_TENSOR = 1024

log = logging.getLogger("decodecli")


class Loan:
    """Notices that the caller has gone on changing a model, as in training, after a workbench was made of it."""

    def __init__(self, given: Any, running: Any) -> None:
        """`running` is our twin of it if the runner uses that, and None if the runner has weights of its own."""
        self._given = weakref.ref(given)
        self._given_fingerprint = fingerprint(_samples(given))
        self._running = running
        self._running_fingerprint = None if running is None else fingerprint(_samples(running))

    def check(self) -> None:
        # What was read with the old weights is kept for reuse, and would be mixed with what the new ones give.
        if self._running is not None and fingerprint(_samples(self._running)) != self._running_fingerprint:
            raise DecodeError("the model's weights have changed since this workbench was made", "make a new one")
        given = self._given()
        if given is not None and (now := fingerprint(_samples(given))) != self._given_fingerprint:
            self._given_fingerprint = now
            log.warning("the model has changed, and this workbench keeps its earlier weights; make a new one to use it")


def checked(model: Any) -> Any:
    """The model itself, out of what `torch.compile` wraps it in."""
    from transformers import PreTrainedModel

    model = getattr(model, "_orig_mod", model)
    body = model.get_base_model() if hasattr(model, "get_base_model") else model
    if not isinstance(body, PreTrainedModel):
        raise DecodeError(
            f"model should be a Hub name, a folder, or a transformers or peft model, not {type(model).__name__}"
        )
    if not body.can_generate():
        raise DecodeError(
            f"a {type(body).__name__} cannot generate", "load it with AutoModelForCausalLM or AutoModelForSeq2SeqLM"
        )
    if any(parameter.is_meta for parameter in model.parameters()):
        raise DecodeError(
            "some of the model's weights are offloaded or not loaded", "load it whole, or give its folder"
        )
    return model


def twin(model: Any, device: str | None, dtype: str) -> Any:
    """A model of our own, in evaluation mode, that shares the caller's tensors where they need not move or widen.

    Its modules, config and parameter objects are new, so only a write into a tensor could reach the caller's model.
    """
    converts = model.dtype != getattr(torch, dtype)
    replacements: dict[int, Any] = {}
    for parameter in model.parameters():
        if type(parameter) is not torch.nn.Parameter:  # quantised, in a form that only its own library knows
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
        raise DecodeError(
            f"cannot use this model in place ({first_line(error)})", "save it, and give its folder"
        ) from None


def runtime(model: Any) -> dict[str, Any]:
    """Its name is that of the checkpoint that it began as, so the fingerprint tells it from others of that name."""
    found = {"model": model.name_or_path or f"<{type(model).__name__}>", "revision": None, "in_memory": True}
    found["fingerprint"] = fingerprint(_samples(model))
    is_off = any(getattr(module, "disable_adapters", None) is True for module in model.modules())
    if getattr(model, "peft_config", None) and not is_off:
        active = model.active_adapters
        found["adapter"] = "+".join(active() if callable(active) else active)
    return found


def has_hooks(model: Any) -> bool:
    """Whether the caller's own code runs in a forward pass, as it does to steer or to watch a model."""
    for module in model.modules():
        hooks = chain(module._forward_hooks.values(), module._forward_pre_hooks.values())
        if any(not str(getattr(hook, "__module__", "")).startswith("transformers.") for hook in hooks):
            return True
        if "forward" in vars(module):
            return True
    return False


def _samples(model: Any) -> Iterator[bytes]:
    for name, parameter in model.named_parameters():
        flat = parameter.detach().flatten()
        some = flat[:: max(len(flat) // _SAMPLES_OF_A_TENSOR, 1)]
        yield json.dumps([name, len(flat)]).encode() + some.float().cpu().numpy().tobytes()
