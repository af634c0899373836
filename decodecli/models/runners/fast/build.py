"""Building a fast runner. Each function raises Unsupported for a model that needs the generic runner."""

from collections.abc import Callable
from typing import Any

import numpy as np

from decodecli.errors import first_line
from decodecli.models import hub, kernel
from decodecli.models.checkpoint import Checkpoint
from decodecli.models.failures import is_out_of_memory
from decodecli.models.runners.contract import ForwardInput
from decodecli.models.runners.fast.gpt2 import Gpt2
from decodecli.models.runners.fast.kernel_ops import KernelOps
from decodecli.models.runners.fast.llama import Llama
from decodecli.models.runners.fast.llama_variants import VARIANTS
from decodecli.models.runners.fast.model import Config, FastModel
from decodecli.models.runners.fast.ops import Ops
from decodecli.models.runners.fast.runner import FastRunner
from decodecli.models.runners.fast.t5 import T5
from decodecli.models.runners.fast.weights import FileTensors, ModuleTensors, Tensors, Unsupported, Weights

# The forward pass for each `model_type` of transformers.
MODELS: dict[str, Callable[[Config, Weights], FastModel]] = {"gpt2": Gpt2, "t5": T5, **dict.fromkeys(VARIANTS, Llama)}


def fast_from_checkpoint(checkpoint: Checkpoint, device: str, dtype: str) -> FastRunner:
    _check_model_type(checkpoint.config)
    if checkpoint.trust_remote_code and checkpoint.config.get("auto_map"):
        raise Unsupported("it comes with code of its own")
    if not hub.weight_files(checkpoint.folder, "model.safetensors"):
        raise Unsupported("its weights are not in safetensors")
    tensors = FileTensors(checkpoint)
    runner = fast_from_tensors(checkpoint.config, tensors, device, dtype)
    tensors.check_unread()
    return runner


def fast_from_module(module: Any, device: str, dtype: str) -> FastRunner:
    """Copy a transformers model's weights, and check that the runner reproduces the model's logits."""
    from decodecli.models.in_memory import has_hooks, logits_match, probe_logits, probe_tokens  # This imports torch.

    config = module.config.to_diff_dict()
    _check_model_type(config)
    if has_hooks(module):
        raise Unsupported("it has hooks, or a forward pass of its own")
    if not all(type(child).__module__.startswith(("torch.", "transformers.")) for child in module.modules()):
        raise Unsupported("it has modules that are not transformers' own")
    if len({parameter.device for parameter in module.parameters()}) > 1:
        raise Unsupported("it is spread over several devices")
    try:
        runner = fast_from_tensors(config, ModuleTensors(module), device, dtype)
    except (MemoryError, RuntimeError) as error:
        failure = "does not fit" if is_out_of_memory(error) else "cannot be made"
        raise Unsupported(f"a second copy of its weights {failure} ({first_line(error)})") from None
    tokens = probe_tokens(module)
    source = tokens if runner.shape.encoder_decoder else ()
    [output] = runner.forward([ForwardInput(tokens, source=source, logits_at=tuple(range(-len(tokens), 0)))])
    if not logits_match(np.stack([row.values for row in output.logits]), probe_logits(module, tokens), dtype):
        raise Unsupported("it computes something other than its config says")
    return runner


def _check_model_type(config: Config) -> None:
    if str(config.get("model_type")) not in MODELS:
        raise Unsupported(f"it has no forward pass for the type {config.get('model_type')}")


def fast_from_tensors(config: Config, tensors: Tensors, device: str, dtype: str) -> FastRunner:
    if (config["model_type"], dtype) == ("t5", "float16"):
        raise Unsupported("T5 overflows in float16, unless a part of it is kept in float32")
    ops = _choose_ops(device, dtype)
    try:
        model = MODELS[config["model_type"]](config, Weights(tensors, ops))
    except (TypeError, ValueError, AttributeError, LookupError, ZeroDivisionError) as error:
        # The usual cause is a config value of the wrong type, which transformers checks for and can name.
        raise Unsupported(f"it cannot be built from its config and weights ({first_line(error)})") from None
    return FastRunner(model, ops, device, dtype)


def _choose_ops(device: str, dtype: str) -> Ops:
    if kernel.supports(device, dtype):
        return KernelOps()
    from decodecli.models.runners.fast.torch_ops import TorchOps

    return TorchOps(device, dtype)
