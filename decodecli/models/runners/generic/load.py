"""Loading a checkpoint with transformers, and refusing any that would not decode as published."""

from typing import Any

import torch

from decodecli.errors import DecodeError, first_line
from decodecli.models.checkpoint import Checkpoint
from decodecli.models.quiet import quiet_transformers
from decodecli.models.runners.contract import Runner


def load_generic(checkpoint: Checkpoint, device: str, dtype: str) -> Runner:
    with quiet_transformers():
        from decodecli.models.runners.generic.choose import choose_runner

        try:
            return choose_runner(_load(checkpoint, dtype).to(device))
        except DecodeError:
            raise
        except (MemoryError, torch.OutOfMemoryError):
            raise DecodeError(f"{checkpoint.name} does not fit on {device}; try --dtype bfloat16") from None
        except Exception as error:  # loaders for many formats and families, each with errors of its own
            if "trust_remote_code" in str(error):
                raise DecodeError(
                    f"{checkpoint.name} needs its own code; read it, then pass --trust-remote-code"
                ) from None
            if type(error).__name__ in ("SafetensorError", "UnpicklingError"):
                raise checkpoint.damaged("its weights") from None
            raise DecodeError(f"cannot load {checkpoint.name}: {first_line(error)}") from None


def _load(checkpoint: Checkpoint, dtype: str) -> Any:
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM

    config = AutoConfig.from_pretrained(checkpoint.folder, trust_remote_code=checkpoint.trust_remote_code)
    if not _writes_text(config):
        raise DecodeError(
            f"{checkpoint.name} is an encoder-only or non-text model ({config.model_type}), which cannot generate; "
            "choose a causal or encoder-decoder one, such as openai-community/gpt2"
        )
    # SDPA silently skips the cap that such models put on attention scores.
    attention = {"attn_implementation": "eager"} if getattr(config, "attn_logit_softcapping", None) else {}
    model, report = (AutoModelForSeq2SeqLM if config.is_encoder_decoder else AutoModelForCausalLM).from_pretrained(
        checkpoint.folder,
        dtype=getattr(torch, dtype),
        trust_remote_code=checkpoint.trust_remote_code,
        output_loading_info=True,
        ignore_mismatched_sizes=True,  # so that the report names them
        **attention,
    )
    if missing := sorted(
        [*report["missing_keys"], *(f"{name} (wrong shape)" for name, *_ in report["mismatched_keys"])]
    ):
        raise checkpoint.lacks(missing)
    return model


def _writes_text(config: Any) -> bool:
    from transformers.models.auto import modeling_auto as auto

    if hasattr(config, "auto_map") and config.model_type not in auto.MODEL_MAPPING_NAMES:
        return True
    if config.is_encoder_decoder:
        return config.model_type in auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES
    # BERT and its kin have a causal class too, but it looks ahead unless the config makes it a decoder.
    looks_ahead = config.model_type in auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES and not getattr(
        config, "is_decoder", False
    )
    return config.model_type in auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES and not looks_ahead
