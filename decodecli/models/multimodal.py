"""The text side of a multimodal model. Prompts are text, so the towers for images and sound are never needed."""

import re
from collections.abc import Iterator
from functools import cache
from typing import Any

import torch
from transformers import AutoModel, PreTrainedModel
from transformers.models.auto import modeling_auto as auto

# These words, in the name of a nested config, mark a part that reads or writes something other than text.
_TOWER_CONFIG = re.compile(r"vision|audio|vq_|qformer|perceiver|protein|codec|tokenizer_encoder|talker|2wav")
# These wrappers cannot be called with text alone, but each has a whole language model as the named attribute.
_LANGUAGE_MODELS = {
    **dict.fromkeys(("blip-2", "instructblip", "instructblipvideo"), "language_model"),
    **dict.fromkeys(("qwen2_5_omni", "qwen3_omni_moe"), "thinker"),
    "kosmos-2": "text_model",
}


class AbsentTower(torch.nn.Module):
    """Takes the place of a tower. It has no weights, and calling it is an error."""

    device = None  # Qwen2-Audio reads this even when it is given no sound.

    @classmethod
    def _from_config(cls, config: Any, **_: Any) -> "AbsentTower":
        return cls()


def text_side(model: Any) -> Any:
    """The module to call with token ids. For most wrappers, and for any other model, that is the model itself."""
    name = _LANGUAGE_MODELS.get(model.config.model_type)
    return getattr(model, name) if name else model


def towers(model: Any) -> dict[str, Any]:
    """The model's outermost towers, by name."""
    kinds = {type(config) for name, config in _nested_configs(model.config) if _TOWER_CONFIG.search(name)}
    kinds.discard(type(model.config.get_text_config(decoder=True)))
    found: dict[str, Any] = {}
    for name, module in model.named_modules():
        is_tower = isinstance(module, PreTrainedModel) and type(module.config) in kinds
        if (is_tower or isinstance(module, AbsentTower)) and not name.startswith(tuple(f"{one}." for one in found)):
            found[name] = module
    return found


def drop_towers(model: Any) -> tuple[str, ...]:
    """Free the model's towers, and return the prefixes of their tensors' names."""
    names = list(towers(model))
    for name in names:
        model.set_submodule(name, AbsentTower())
    return tuple(f"{name}." for name in names)


def skip_timm_towers(config: Any) -> None:
    """Change the config so that no tower is built with timm, which need not be installed."""
    for name in config.sub_configs:
        nested = getattr(config, name, None)
        if nested is not None and auto.MODEL_MAPPING_NAMES.get(nested.model_type) == "TimmWrapperModel":
            config_class: type = type(nested)
            nested.__class__ = _absent_config_class(config_class)


@cache
def _absent_config_class(config_class: Any) -> type:
    """A subclass of a tower's config, from which AutoModel builds an AbsentTower. The wrapper still reads its sizes."""
    subclass = type(f"Absent{config_class.__name__}", (config_class,), {"__module__": __name__})
    AutoModel.register(subclass, AbsentTower)
    return subclass


def _nested_configs(config: Any) -> Iterator[tuple[str, Any]]:
    for name in config.sub_configs:
        if (nested := getattr(config, name, None)) is not None:
            yield name, nested
            yield from _nested_configs(nested)
