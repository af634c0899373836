"""Applying a PEFT adapter, and merging it into the base model's weights so that it costs nothing to run."""

import re
from typing import Any

import numpy as np
import peft
import torch
from peft.tuners.tuners_utils import BaseTunerLayer

from decodecli.errors import ModelError, first_line
from decodecli.models import hub
from decodecli.models.checkpoint import Checkpoint
from decodecli.models.devices import dtype_name
from decodecli.models.failures import is_out_of_memory
from decodecli.models.in_memory import logits_match, probe_logits, probe_tokens
from decodecli.models.multimodal import towers
from decodecli.models.weight_checks import check_scales

# torch and peft use these words for shapes and names that differ between an adapter and its base.
_OTHER_BASE = re.compile("size mismatch|not found in the base model|No modules were targeted")
_WRAPPER_PARTS = re.compile(r"\.(language_model|visual|vision_\w+|audio_\w+)\.")


def is_for_wrapper(adapter: Checkpoint) -> bool:
    """Whether the adapter was trained on a whole multimodal model, and not on its family's class for text alone."""
    return any(map(_WRAPPER_PARTS.search, _read_weights(adapter)))


def attach(base: Any, adapter: Checkpoint) -> Any:
    """Wrap `base`, which is modified, in a PeftModel with the adapter's weights."""
    folder = str(adapter.folder)
    adapter.read_json(hub.ADAPTER_CONFIG)  # This reports a damaged file, so that peft's errors are about its values.
    try:
        config = peft.PeftConfig.from_pretrained(folder)
    except (ValueError, LookupError, TypeError) as error:
        cause = f"peft {peft.__version__} refuses the config of the adapter {adapter.name} ({first_line(error)})"
        raise ModelError(cause, "correct adapter_config.json", "upgrade peft") from None
    _check_kind(config)
    saved = _read_weights(adapter)
    check_scales(adapter, {name: dtype_name(tensor.dtype) for name, tensor in saved.items()})
    in_towers = tuple(f"base_model.model.{name}." for name in towers(base))
    if saved and all(name.startswith(in_towers) for name in saved):
        cause = f"the adapter {adapter.name} changes only how the model reads images or sound, and prompts are text"
        raise ModelError(cause, "use the base model")
    try:
        # peft first initialises its layers at random, which must not advance the caller's random state.
        with torch.random.fork_rng(devices=[]):
            _resize_vocabulary(base, saved)
            model = peft.PeftModel.from_pretrained(base, folder, config=config, strict_adapter_check="ignore")
        # The weights are loaded again, because only this call reports missing and unexpected keys.
        report = model.load_adapter(folder, "default", torch_device="cpu", strict_adapter_check="ignore")
    except (ValueError, RuntimeError, LookupError, TypeError) as error:
        if is_out_of_memory(error):
            raise
        detail = " ".join(str(error).split())[:200]
        if _OTHER_BASE.search(str(error)):
            raise _mismatch(adapter, detail) from None
        raise ModelError(f"cannot apply the adapter {adapter.name}: {detail}") from None
    if report.missing_keys:
        raise _mismatch(adapter, f"it lacks {report.missing_keys[0]}")
    # peft saves a trained embedding, and the rows that a tied head shares with it, under names that it never loads.
    loaded = model.state_dict()
    for key in report.unexpected_keys:
        twins = f"{key}.default", key.replace(".modules_to_save.", ".modules_to_save.default.")
        if loaded.keys().isdisjoint(twins) and not key.startswith(("v_head.", *in_towers)):
            raise _unused(adapter, model, key)
    return model


def merge(model: Any, dtype: str) -> tuple[Any, str | None]:
    """Merge the adapter in place. Return the transformers model, and the reason if the adapter stays unmerged."""
    for config in model.peft_config.values():
        _check_kind(config)
    base = model.get_base_model() if hasattr(model, "get_base_model") else model
    layers = [module for module in base.modules() if isinstance(module, BaseTunerLayer)]
    quantised = getattr(base, "is_quantized", False)
    if not quantised:
        for layer in layers:
            _copy_parameters(layer.get_base_layer())

    tokens = probe_tokens(base)
    expected = probe_logits(model, tokens)
    if not np.isfinite(expected).all():
        fix = "if the adapter adds tokens, save it with save_embedding_layers=True"
        raise ModelError("with its adapter the model gives logits that are not finite", fix)
    reason = None
    if quantised:
        reason = "its adapter cannot be merged into quantised weights"
    elif any(layer.disable_adapters for layer in layers):
        reason = "its adapter is switched off"
    else:
        try:
            _merge_layers(base)
        except (NotImplementedError, ValueError, RuntimeError, TypeError) as error:
            # Each layer is merged completely or not at all, so the model still gives the same logits.
            reason = f"its adapter cannot be merged: {first_line(error)}"
    if not logits_match(probe_logits(base, tokens), expected, dtype):
        raise ModelError("this adapter gives different logits outside peft's wrapper", "merge it and give the result")
    return base.eval(), reason


def _read_weights(adapter: Checkpoint) -> dict[str, torch.Tensor]:
    with adapter.reading(hub.complete_weights(adapter.folder, hub.ADAPTER_WEIGHTS)[0]):
        return dict(peft.load_peft_weights(str(adapter.folder), device="cpu"))


def _mismatch(adapter: Checkpoint, cause: str) -> ModelError:
    return ModelError(f"the adapter {adapter.name} does not fit this model ({cause})", "use the base it was trained on")


def _unused(adapter: Checkpoint, model: Any, tensor: str) -> ModelError:
    """The base is at fault only if it lacks the module that the tensor belongs to."""
    module = re.split(r"\.(?:lora_|ia3_|base_layer|modules_to_save|token_adapter|[^.]*$)", tensor)[0]
    if module not in dict(model.named_modules()):
        return _mismatch(adapter, f"the model has no {tensor}")
    cause = f"the config of the adapter {adapter.name} has no place for its {tensor}, which would be ignored"
    return ModelError(cause, "correct adapter_config.json", "save the adapter again with peft")


def _check_kind(config: Any) -> None:
    if config.is_prompt_learning or getattr(config, "alora_invocation_tokens", None):
        kind = "an activated LoRA" if not config.is_prompt_learning else config.peft_type.value
        raise ModelError(f"the adapter is {kind}, which acts on the prompt", "use a weight adapter, such as LoRA")
    if config.task_type not in (None, "CAUSAL_LM", "SEQ_2_SEQ_LM"):
        task = getattr(config.task_type, "value", config.task_type)
        raise ModelError(f"the adapter is for {task}, not for writing text", "use one for CAUSAL_LM or SEQ_2_SEQ_LM")


def _resize_vocabulary(base: Any, saved: dict[str, torch.Tensor]) -> None:
    """An adapter that was trained with new tokens has embeddings of a different size from the base's."""
    embedding = base.get_input_embeddings()
    name = next(name for name, module in base.named_modules() if module is embedding)
    before = len(embedding.weight)
    tables = (values for key, values in saved.items() if f".{name}." in key and key.endswith(".weight"))
    size = max(map(len, tables), default=before)
    if size != before:
        base.resize_token_embeddings(size, mean_resizing=False)
        # New rows are set to NaN, so that a row that the adapter does not fill is noticed instead of staying random.
        for table in (base.get_input_embeddings(), base.get_output_embeddings()):
            table.weight.data[before:] = torch.nan


def _copy_parameters(module: Any) -> None:
    """Give the module its own tensors, so that merging changes neither a tied layer nor the caller's model."""
    for name, parameter in list(module.named_parameters(recurse=False)):
        setattr(module, name, torch.nn.Parameter(parameter.detach().clone(), requires_grad=False))


def _merge_layers(parent: Any) -> None:
    """Like peft's `merge_and_unload`, but this keeps the config and also merges layers that transformers injected."""
    for name, child in list(parent.named_children()):
        if hasattr(child, "unload_and_optionally_merge_module"):
            child = child.unload_and_optionally_merge_module(merge=True, safe_merge=True, adapter_names=None)
        elif isinstance(child, BaseTunerLayer):
            child.merge(safe_merge=True)
            child = child.get_base_layer()
        setattr(parent, name, child)
        _merge_layers(child)
