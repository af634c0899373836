"""Loading a checkpoint with transformers, and refusing one that would not decode as published."""

import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from transformers import AutoConfig
from transformers.modeling_utils import load_state_dict

from decodecli.errors import DecodeError, ModelError, Option, first_line
from decodecli.models import hub
from decodecli.models.checkpoint import Checkpoint
from decodecli.models.devices import dtype_name
from decodecli.models.failures import is_out_of_memory
from decodecli.models.multimodal import drop_towers, skip_timm_towers
from decodecli.models.runners.generic.model_classes import model_class
from decodecli.models.weight_checks import check_scales, check_unused, is_offset, unwrapped, warn_of_borrowed_head

# transformers computes in these formats only with kernels from the Hub, so their weights are dequantised instead.
_DEQUANTISED = ("fp8", "mxfp4")
_KERNEL_FETCHERS = ("kernels", "transformers.integrations.hub_kernels")


def load_pretrained(checkpoint: Checkpoint, device: str, dtype: str, *, wrapper: bool = False) -> Any:
    """Load a transformers model, and refuse any checkpoint that would not decode as published.

    A multimodal model loses its towers. With `wrapper`, its other modules keep the names that they have in the whole.
    """
    try:
        return _load(checkpoint, device, dtype, wrapper)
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


def _load(checkpoint: Checkpoint, device: str, dtype: str, wrapper: bool) -> Any:
    config = _read_config(checkpoint)
    loader = model_class(checkpoint.name, config, wrapper=wrapper)
    text_config = config.get_text_config(decoder=True)
    if getattr(text_config, "num_hidden_layers", 1) < 1:
        raise ModelError(f"the config of {checkpoint.name} names no layers", "correct config.json")
    dtypes, zeros = _survey(checkpoint)
    check_scales(checkpoint, dtypes)
    # Some other formats, such as EETQ, cannot be loaded without a kernel from the Hub.
    stays_quantised = not _dequantise(config) and checkpoint.is_quantised
    with _without_adapter(checkpoint) as folder, nullcontext() if stays_quantised else _without_hub_kernels():
        module, report = loader.from_pretrained(
            folder,
            config=config,
            dtype=getattr(torch, dtype),
            device_map=device,  # Each tensor goes straight to the device, so the host need not hold the whole model.
            trust_remote_code=checkpoint.trust_remote_code,
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # This makes the report name the mismatched tensors.
            use_kernels=False,  # On a GPU, transformers would otherwise download code from the Hub and run it.
            # SDPA silently skips the soft cap on attention scores. None overrides a config that asks for a kernel.
            attn_implementation="eager" if getattr(text_config, "attn_logit_softcapping", None) else None,
        )
    towers = drop_towers(module)
    # The model computes some of its buffers, whatever the checkpoint holds for them.
    buffers = dict(module.named_buffers())
    unused = [name for name in report["unexpected_keys"] if name not in buffers and not name.startswith(towers)]
    check_unused(checkpoint, module.state_dict(), unused, lambda name: unwrapped(name) in zeros)
    mismatched = [f"{name} (wrong shape)" for name, *_ in report["mismatched_keys"]]
    if missing := sorted(name for name in (*report["missing_keys"], *mismatched) if not name.startswith(towers)):
        raise checkpoint.missing_weights(missing)
    warn_of_borrowed_head(checkpoint, dtypes)
    return module


def _read_config(checkpoint: Checkpoint) -> Any:
    config = AutoConfig.from_pretrained(checkpoint.folder, trust_remote_code=checkpoint.trust_remote_code)
    if thinker := getattr(config, "thinker_config", None):  # The rest of a Qwen Omni model only speaks this one's text.
        if hasattr(config, "quantization_config"):
            thinker.quantization_config = config.quantization_config
        config = thinker
    skip_timm_towers(config)
    return config


def _dequantise(config: Any) -> bool:
    """Change the config to dequantise the weights if their format is one of _DEQUANTISED, and return whether it is."""
    for part in (config, config.get_text_config(decoder=True)):
        quantisation = getattr(part, "quantization_config", None)
        if isinstance(quantisation, dict) and quantisation.get("quant_method") in _DEQUANTISED:
            quantisation["dequantize"] = True
            return True
    return False


@contextmanager
def _without_hub_kernels() -> Iterator[None]:
    """GPT-Neo and RWKV ask the Hub for a kernel whatever `use_kernels` says, and do without it if that fails."""
    with ExitStack() as patches:
        for name in _KERNEL_FETCHERS:
            if hasattr(sys.modules.get(name), "get_kernel"):
                patches.enter_context(patch(f"{name}.get_kernel", side_effect=OSError("kernels are not downloaded")))
        yield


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
