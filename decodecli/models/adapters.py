"""Applying a PEFT adapter, and folding it into the base's weights so that it costs nothing to run."""

from typing import Any

import numpy as np
import peft
import torch
from peft.tuners.tuners_utils import BaseTunerLayer

from decodecli.errors import DecodeError, first_line
from decodecli.models.checkpoint import Checkpoint
from decodecli.models.probe import agree, probe_logits, probe_tokens


def attach(base: Any, adapter: Checkpoint) -> Any:
    """`base`, a model of our own, inside a `PeftModel`."""
    folder = str(adapter.folder)
    try:
        config = peft.PeftConfig.from_pretrained(folder)
        _check_kind(config)
        saved = peft.load_peft_weights(folder, device="cpu")
    except DecodeError:
        raise
    except Exception as error:  # JSON, safetensors and pickles each fail in their own way
        raise adapter.damaged(f"its config or weights ({first_line(error)})") from None
    try:
        # Layers are first filled at random, which must not disturb the caller's own draws.
        with torch.random.fork_rng(devices=[]):
            _resize_vocabulary(base, saved)
            model = peft.PeftModel.from_pretrained(base, folder, config=config, strict_adapter_check="ignore")
        # Only this second reading returns what did and did not find its place.
        report = model.load_adapter(folder, "default", torch_device="cpu", strict_adapter_check="ignore")
    except (ValueError, RuntimeError, LookupError, TypeError) as error:
        raise _misfit(adapter, " ".join(str(error).split())[:200]) from None
    if report.missing_keys:
        raise _misfit(adapter, f"it lacks {report.missing_keys[0]}")
    # peft saves a trained embedding, and the rows that a tied head shares with it, under names that it never reads.
    placed = model.state_dict()
    unread = [key for key in report.unexpected_keys if ".modules_to_save." not in key]
    if unplaced := [key for key in unread if f"{key}.default" not in placed]:
        raise _misfit(adapter, f"there is no place for {unplaced[0]}")
    return model


def merge(model: Any, dtype: str) -> tuple[Any, str | None]:
    """The transformers model that gives what `model`, which is our own, does; and why, if its adapter stays apart."""
    for config in model.peft_config.values():
        _check_kind(config)
    body = model.get_base_model() if hasattr(model, "get_base_model") else model
    layers = [module for module in body.modules() if isinstance(module, BaseTunerLayer)]
    quantised = getattr(body, "is_quantized", False)
    if not quantised:
        for layer in layers:
            _copy_parameters(layer.get_base_layer())

    tokens = probe_tokens(body)
    expected = probe_logits(model, tokens)
    if not np.isfinite(expected).all():
        raise DecodeError(
            "with its adapter the model gives logits that are not numbers",
            "if it adds tokens, save it with save_embedding_layers=True",
        )
    reason = None
    if quantised:
        reason = "its adapter cannot be merged into quantised weights"
    elif any(layer.disable_adapters for layer in layers):
        reason = "its adapter is switched off"
    else:
        try:
            _fold(body)
        except (NotImplementedError, ValueError, RuntimeError, TypeError) as error:
            # Each layer is merged whole or not at all, so the model is still the same one.
            reason = f"its adapter cannot be merged: {first_line(error)}"
    if not agree(probe_logits(body, tokens), expected, dtype):
        raise DecodeError("this adapter gives other logits outside peft's own wrapper", "merge it, and give the result")
    return body.eval(), reason


def _misfit(adapter: Checkpoint, cause: str) -> DecodeError:
    return DecodeError(
        f"the adapter {adapter.name} does not fit this model ({cause})", "use the base it was trained on"
    )


def _check_kind(config: Any) -> None:
    if config.is_prompt_learning or getattr(config, "alora_invocation_tokens", None):
        kind = "an activated LoRA" if not config.is_prompt_learning else config.peft_type.value
        raise DecodeError(
            f"the adapter is {kind}, which acts on the prompt", "use one that changes weights, such as LoRA"
        )
    if config.task_type not in (None, "CAUSAL_LM", "SEQ_2_SEQ_LM"):
        task = getattr(config.task_type, "value", config.task_type)
        raise DecodeError(f"the adapter is for {task}, not for writing text", "use one for CAUSAL_LM or SEQ_2_SEQ_LM")


def _resize_vocabulary(base: Any, saved: dict[str, torch.Tensor]) -> None:
    """An adapter that was trained with new tokens brings embeddings of another size."""
    embedding = base.get_input_embeddings()
    name = next(name for name, module in base.named_modules() if module is embedding)
    before = len(embedding.weight)
    tables = (values for key, values in saved.items() if f".{name}." in key and key.endswith(".weight"))
    size = max(map(len, tables), default=before)
    if size != before:
        base.resize_token_embeddings(size, mean_resizing=False)
        # A new row that the adapter does not fill must show, rather than stay random.
        for table in (base.get_input_embeddings(), base.get_output_embeddings()):
            table.weight.data[before:] = torch.nan


def _copy_parameters(module: Any) -> None:
    """So that a merge reaches neither a tied layer nor the tensors that a caller's model shares with ours."""
    for name, parameter in list(module.named_parameters(recurse=False)):
        setattr(module, name, torch.nn.Parameter(parameter.detach().clone(), requires_grad=False))


def _fold(parent: Any) -> None:
    """As peft's `merge_and_unload`, but also for layers that transformers put in itself, and keeping the config."""
    for name, child in list(parent.named_children()):
        if hasattr(child, "unload_and_optionally_merge_module"):
            child = child.unload_and_optionally_merge_module(merge=True, safe_merge=True, adapter_names=None)
        elif isinstance(child, BaseTunerLayer):
            child.merge(safe_merge=True)
            child = child.get_base_layer()
        setattr(parent, name, child)
        _fold(child)
