"""Whether the fast runner can take a model, and on which back end."""

from collections.abc import Callable, Mapping
from typing import Any

from decodecli.errors import DecodeError, first_line
from decodecli.models import kernel
from decodecli.models.checkpoint import Checkpoint
from decodecli.models.hub import weight_files
from decodecli.models.runners.fast.decoder import Decoder
from decodecli.models.runners.fast.families import TRAITS
from decodecli.models.runners.fast.family import Family
from decodecli.models.runners.fast.gpt2 import Gpt2
from decodecli.models.runners.fast.kernel_ops import KernelOps
from decodecli.models.runners.fast.ops import Ops
from decodecli.models.runners.fast.runner import FastRunner
from decodecli.models.runners.fast.t5 import T5
from decodecli.models.runners.fast.weights import FileTensors, Tensors, Unsupported, Weights

FAMILIES: dict[str, Callable[[Mapping[str, Any], Weights], Family]] = {
    "gpt2": Gpt2,
    "t5": T5,
    **dict.fromkeys(TRAITS, Decoder),
}


def load_fast(checkpoint: Checkpoint, device: str, dtype: str) -> FastRunner:
    """Raises `Unsupported` for anything outside the allow-list."""
    check_family(checkpoint.config)
    if checkpoint.trust_remote_code and checkpoint.config.get("auto_map"):
        raise Unsupported("it comes with code of its own")
    if not weight_files(checkpoint.folder, "model.safetensors"):
        raise Unsupported("its weights are not in safetensors")
    tensors = FileTensors(checkpoint)
    try:
        runner = build_fast(checkpoint.config, tensors, device, dtype)
    except (MemoryError, RuntimeError) as error:
        raise DecodeError(
            f"{checkpoint.name} does not fit on {device} ({first_line(error)})", "try a smaller model"
        ) from None
    tensors.note_unused_layers()
    return runner


def check_family(config: Mapping[str, Any]) -> None:
    kind = str(config.get("model_type"))
    if kind not in FAMILIES:
        raise Unsupported(f"it has no forward pass for the type {kind}")


def build_fast(config: Mapping[str, Any], tensors: Tensors, device: str, dtype: str) -> FastRunner:
    if (config["model_type"], dtype) == ("t5", "float16"):
        raise Unsupported("T5 overflows in float16, unless a part of it is kept in float32")
    ops = _choose_ops(device, dtype)
    try:
        family = FAMILIES[config["model_type"]](config, Weights(tensors, ops))
    except (TypeError, ValueError, AttributeError, LookupError, ZeroDivisionError) as error:
        # transformers checks each key's type, so the generic runner can name the one at fault.
        raise Unsupported(f"its config has a value of the wrong kind ({first_line(error)})") from None
    return FastRunner(family, ops, device, dtype)


def _choose_ops(device: str, dtype: str) -> Ops:
    if kernel.native and (device, dtype) == ("cpu", "float32"):
        return KernelOps()
    from decodecli.models.runners.fast.torch_ops import TorchOps

    return TorchOps(device, dtype)
