"""A GGUF file as a transformers model with dequantised weights, for the generic runner."""

import tempfile
from pathlib import Path
from typing import Any

import torch
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, AutoModelForCausalLM, GgufConfig

from decodecli.errors import DecodeError, first_line
from decodecli.models.checkpoint import bare_name, some_of
from decodecli.models.failures import is_out_of_memory
from decodecli.models.gguf.config import FAMILIES
from decodecli.models.gguf.file import GgufFile
from decodecli.models.gguf.tensors import GgufTensors
from decodecli.models.runners.fast.ops import widen
from decodecli.models.runners.fast.weights import Unsupported


def load_module(file: GgufFile, device: str, dtype: str) -> Any:
    """Raises Unsupported for a model that transformers cannot reproduce."""
    load = _from_our_config if file.architecture in FAMILIES else _with_transformers_loader
    try:
        module, report = load(file, dtype=getattr(torch, dtype), device_map=device, output_loading_info=True)
    except Exception as error:  # Each model family raises its own errors.
        if isinstance(error, DecodeError | Unsupported) or is_out_of_memory(error):
            raise
        raise Unsupported(f"transformers says: {first_line(error)}") from None
    if missing := sorted(report["missing_keys"]):
        raise Unsupported(f"transformers does not find its weights {some_of(missing)}")
    return module


def _from_our_config(file: GgufFile, **options: Any) -> Any:
    """transformers' own loader drops a file's RoPE scaling, so these families load as they do for the fast runner."""
    tensors = GgufTensors(file)
    config = AutoConfig.for_model(**tensors.config, pad_token_id=None, bos_token_id=None, eos_token_id=None)
    model_class = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    with torch.device("meta"):
        shapes = {name: weight.shape for name, weight in model_class(config).named_parameters()}
    weights = {
        name: torch.from_numpy(widen(tensors.read(bare_name(name), *shape))).to(options["dtype"])
        for name, shape in shapes.items()
    }
    tensors.check_unread()
    if getattr(config, "attn_logit_softcapping", None):  # SDPA silently skips the soft cap on attention scores.
        options["attn_implementation"] = "eager"
    return model_class.from_pretrained(None, config=config, state_dict=weights, **options)


def _with_transformers_loader(file: GgufFile, **options: Any) -> Any:
    if len(file.parts) > 1:
        raise Unsupported("transformers cannot read a split file")
    is_scaled = file.get(f"{file.architecture}.rope.scaling.type", "none") != "none"
    if is_scaled or any(name.startswith("rope_") for name in file.tensors):
        raise Unsupported("transformers would ignore its RoPE scaling")
    with tempfile.TemporaryDirectory() as folder:  # The files beside the model must not be taken for its config.
        Path(folder, "model.gguf").symlink_to(file.location.path)
        return AutoModelForCausalLM.from_pretrained(
            folder, gguf_file="model.gguf", quantization_config=GgufConfig(dequantize=True), **options
        )
