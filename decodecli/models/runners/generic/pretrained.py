"""Loading a checkpoint with transformers, and refusing one that would not decode as published."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM
from transformers.modeling_utils import load_state_dict
from transformers.models.auto import modeling_auto as auto

from decodecli.errors import DecodeError, ModelError, Option, first_line
from decodecli.models import hub
from decodecli.models.checkpoint import Checkpoint
from decodecli.models.devices import dtype_name
from decodecli.models.failures import is_out_of_memory
from decodecli.models.weight_checks import check_scales, check_unused, is_offset, unwrapped, warn_of_borrowed_head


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
    check_generates_text(checkpoint.name, config)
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


def check_generates_text(name: str, config: Any) -> None:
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
