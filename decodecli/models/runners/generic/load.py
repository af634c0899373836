"""Loading a checkpoint with transformers, and refusing any that would not decode as published."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from decodecli.errors import DecodeError, first_line
from decodecli.models import hub
from decodecli.models.checkpoint import Checkpoint
from decodecli.models.quiet import quiet_transformers
from decodecli.models.runners.contract import Runner
from decodecli.models.window import stretched_window


def load_generic(checkpoint: Checkpoint, device: str, dtype: str) -> Runner:
    with quiet_transformers():
        from decodecli.models.runners.generic.on_kernel import move_to_kernel

        model = load_module(checkpoint, device, dtype)
        move_to_kernel(model)
        return generic_from_module(checkpoint.name, model)


def load_module(checkpoint: Checkpoint, device: str, dtype: str) -> Any:
    try:
        return _load(checkpoint, device, dtype)
    except DecodeError:
        raise
    except (MemoryError, torch.OutOfMemoryError):
        raise DecodeError(f"{checkpoint.name} does not fit on {device}", "try --dtype bfloat16") from None
    except Exception as error:  # loaders for many formats and families, each with errors of its own
        if "trust_remote_code" in str(error):
            raise DecodeError(
                f"{checkpoint.name} needs its own code", "read it, then pass --trust-remote-code"
            ) from None
        if type(error).__name__ in ("SafetensorError", "UnpicklingError"):
            raise checkpoint.damaged("its weights") from None
        raise DecodeError(f"cannot load {checkpoint.name}: {first_line(error)}") from None


def generic_from_module(name: str, model: Any) -> Runner:
    from decodecli.models.runners.generic.choose import choose_runner

    if type(model).__module__.startswith("transformers."):
        _check_writes_text(name, model.config)
    try:
        runner = choose_runner(model)
    except Exception as error:  # a first pass through any family's code
        raise DecodeError(f"cannot run {name}: {first_line(error)}") from None
    if window := runner.shape.window:
        config = model.config.get_text_config(decoder=True).to_dict()
        runner.shape = replace(runner.shape, window=stretched_window(config, window))
    return runner


def _load(checkpoint: Checkpoint, device: str, dtype: str) -> Any:
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM

    config = AutoConfig.from_pretrained(checkpoint.folder, trust_remote_code=checkpoint.trust_remote_code)
    _check_writes_text(checkpoint.name, config)
    if getattr(config, "num_hidden_layers", 1) < 1:
        raise DecodeError(f"the config of {checkpoint.name} names no layers", "correct config.json")
    # SDPA silently skips the cap that such models put on attention scores.
    attention = {"attn_implementation": "eager"} if getattr(config, "attn_logit_softcapping", None) else {}
    kind = AutoModelForSeq2SeqLM if config.is_encoder_decoder else AutoModelForCausalLM
    with _without_adapter(checkpoint) as folder:
        model, report = kind.from_pretrained(
            folder,
            dtype=getattr(torch, dtype),
            device_map=device,  # Each tensor goes straight there, so the host need not hold the whole model.
            trust_remote_code=checkpoint.trust_remote_code,
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # so that the report names them
            **attention,
        )
    misshapen = [f"{name} (wrong shape)" for name, *_ in report["mismatched_keys"]]
    if missing := sorted([*report["missing_keys"], *misshapen]):
        raise checkpoint.lacks(missing)
    checkpoint.note_unused_layers(model.state_dict(), report["unexpected_keys"])
    return model


@contextmanager
def _without_adapter(checkpoint: Checkpoint) -> Iterator[Path]:
    """transformers applies an adapter that lies beside the weights if peft is installed, and not otherwise."""
    if not checkpoint.has_adapter:
        yield checkpoint.folder
        return
    with tempfile.TemporaryDirectory() as links:
        for path in checkpoint.folder.iterdir():
            if path.name != hub.ADAPTER_CONFIG:
                Path(links, path.name).symlink_to(path)
        yield Path(links)


def _check_writes_text(name: str, config: Any) -> None:
    if not _writes_text(config):
        raise DecodeError(
            f"{name} is an encoder-only or non-text model ({config.model_type}), which cannot generate",
            "choose a causal or encoder-decoder one, such as openai-community/gpt2",
        )


def _writes_text(config: Any) -> bool:
    from transformers.models.auto import modeling_auto as auto

    if hasattr(config, "auto_map") and config.model_type not in auto.MODEL_MAPPING_NAMES:
        return True
    if config.is_encoder_decoder:
        return config.model_type in auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES
    # BERT and its kin have a causal class too, but it looks ahead unless the config makes it a decoder.
    is_masked = config.model_type in auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
    looks_ahead = is_masked and not getattr(config, "is_decoder", False)
    return config.model_type in auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES and not looks_ahead
