"""The fast runner for a model that torch holds: a caller's, or one with an adapter merged into it."""

from typing import Any

import numpy as np
import torch

from decodecli.errors import first_line
from decodecli.models.checkpoint import bare_name
from decodecli.models.in_memory import has_hooks
from decodecli.models.probe import agree, probe_logits, probe_tokens
from decodecli.models.runners.contract import ForwardInput
from decodecli.models.runners.fast.load import build_fast, check_family
from decodecli.models.runners.fast.ops import Stored
from decodecli.models.runners.fast.runner import FastRunner
from decodecli.models.runners.fast.weights import Unsupported


def fast_from_module(model: Any, device: str, dtype: str) -> FastRunner:
    """Raises `Unsupported` unless the runner gives the model's own logits."""
    config = model.config.to_diff_dict()
    check_family(config)
    if has_hooks(model):
        raise Unsupported("it has hooks, or a forward pass of its own")
    if not all(type(module).__module__.startswith(("torch.", "transformers.")) for module in model.modules()):
        raise Unsupported("it has modules that are not transformers' own")
    if len({parameter.device for parameter in model.parameters()}) > 1:
        raise Unsupported("it is spread over several devices")
    try:
        runner = build_fast(config, ModuleTensors(model), device, dtype)
    except (MemoryError, RuntimeError) as error:
        raise Unsupported(f"a second copy of its weights does not fit ({first_line(error)})") from None
    tokens = probe_tokens(model)
    source = tokens if runner.shape.encoder_decoder else ()
    [reading] = runner.forward([ForwardInput(tokens, source=source, logits_at=tuple(range(-len(tokens), 0)))])
    if not agree(np.stack([row.values for row in reading.logits]), probe_logits(model, tokens), dtype):
        raise Unsupported("it computes something other than its config says")
    return runner


class ModuleTensors:
    def __init__(self, model: Any) -> None:
        self._tensors = {bare_name(name): tensor for name, tensor in model.state_dict().items()}

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def read(self, name: str, *shape: int) -> Stored:
        """Always a copy, so that training the model further changes no part of the runner."""
        tensor = self._tensors.get(name)
        if tensor is None or tensor.shape != shape or not tensor.is_floating_point():
            raise Unsupported(f"its {name} is not as its config says")
        return narrowest(tensor)


def narrowest(tensor: torch.Tensor) -> Stored:
    """A copy. Weights that were widened from 16 bits lose nothing by going back, and are then read twice as fast."""
    for dtype, view in ((torch.bfloat16, np.uint16), (torch.float16, np.float16)):
        # Most tensors that do not fit show it in their first row.
        if all(torch.equal(part.to(dtype).to(part.dtype), part) for part in (tensor[:1], tensor)):
            return np.array(tensor.to(dtype).cpu().view(torch.int16).numpy(), order="C").view(view)
    return np.array(tensor.float().cpu().numpy(), order="C")
