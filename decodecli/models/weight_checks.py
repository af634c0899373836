"""Checks that a model is all that its checkpoint describes. A loader skips the tensors that it has no place for."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping

from decodecli.errors import ModelError, log
from decodecli.models.checkpoint import Checkpoint, some_of

_HEADS = ("lm_head", "embed_out")
# A checkpoint may nest the model in these wrappers, of which peft adds the first.
_WRAPPERS = re.compile(r"^((base_model|model|language_model|transformer|gpt_neox|backbone|rwkv)\.)*")
_LAYER = re.compile(r"(.+?)\.(\d+)\.")

# Published checkpoints hold these tensors beside the weights, and no output depends on them.
_LEFTOVERS = re.compile(
    "|".join(
        (
            # Masks and tables of positions, which the model computes.
            r"(^|\.)(attn|attention|crossattention)\.(bias|masked_bias|causal_mask)$",
            r"(^|\.)(rotary_emb\..*|inv_freq|position_ids|embed_positions\.(weights|_float_tensor))$",
            # The original T5 saved a position bias for cross-attention, and never applied it.
            r"\.EncDecAttention\.relative_attention_bias\.",
            # The ranges for quantising the KV cache and activations, which stay unquantised here.
            r"\.(attn_)?(k|v|kv|q|prob|prob_output|input|output|activation)_(scale|zero_point)$",
            # The bookkeeping of trainers and quantisers.
            r"\.(_extra_state|num_batches_tracked|tokens_per_expert|weight_format|weight_shape)$",
        )
    )
)
_QUANTISATION = re.compile(r"scale|zero|qweight|packed|quant|absmax|g_idx|\.biases$|\.SCB$")
_UNQUANTISED = "use an unquantised checkpoint of the model"


def is_offset(tensor: str) -> bool:
    """Whether the tensor is only ever added or subtracted, so that it changes nothing if it is all zeros."""
    return tensor.endswith(("bias", "zero_point"))


def unwrapped(tensor: str) -> str:
    return _WRAPPERS.sub("", tensor)


def check_unused(
    checkpoint: Checkpoint, used: Iterable[str], unused: Iterable[str], is_zero: Callable[[str], bool]
) -> None:
    """Refuse a checkpoint with an unused tensor inside a layer that runs, such as a scale, a bias or a LoRA matrix.

    A part of its own, such as a value head or a vision tower, may stay unused. `is_zero` takes a name from `unused`.
    """
    running = {unwrapped(name) for name in used}
    places = {*_HEADS, *(name.rpartition(".")[0] for name in running)}
    places |= {f"{stack}.{number}" for stack, number in _layers(running)}
    skipped = sorted(name for name in unused if unwrapped(name) not in running and not _LEFTOVERS.search(name))
    inside = [name for name in skipped if not places.isdisjoint(_modules_around(unwrapped(name)))]
    if needed := [name for name in inside if not (is_offset(name) and is_zero(name))]:
        raise _would_be_ignored(checkpoint, needed)
    _warn_of_unused_layers(checkpoint, running, [unwrapped(name) for name in skipped])


def check_scales(checkpoint: Checkpoint, dtypes: Mapping[str, str]) -> None:
    """Refuse quantised weights that have no scales, which transformers would take at face value.

    `dtypes` gives each stored tensor's type, as torch names it.
    """
    others = (name for name in dtypes if not name.endswith((".weight", ".bias")) and not _LEFTOVERS.search(name))
    scaled = {module for name in others for module in _modules_around(name)}
    for name, dtype in dtypes.items():
        module, _, leaf = name.rpartition(".")
        if leaf != "weight" or module in scaled or re.fullmatch(r"b?float(16|32|64)", dtype):
            continue
        cause = f"{checkpoint.name} stores {name} as {dtype}, with no scale"
        if not dtype.startswith("float8") or checkpoint.is_quantised:
            raise ModelError(cause, "use a complete checkpoint", _UNQUANTISED)
        # A checkpoint may simply have been cast to FP8.
        log.warning(f"{cause}, so such weights are used as they are; if they were scaled, outputs will be wrong")
        return


def warn_of_borrowed_head(checkpoint: Checkpoint, stored: Collection[str]) -> None:
    """transformers ties T5's LM head whenever the checkpoint has none, even if the config says that it has its own."""
    is_untied = checkpoint.config.get("tie_word_embeddings") is False
    if is_untied and "shared.weight" in stored and "lm_head.weight" not in stored:
        log.warning(
            f"the config of {checkpoint.name} says that its LM head is not tied, but the weights hold none, so the "
            "embeddings are used; if lm_head.weight was lost, outputs will be wrong"
        )


def _would_be_ignored(checkpoint: Checkpoint, tensors: list[str]) -> ModelError:
    if pieces := [name for name in tensors if "lora_" in name.lower()]:
        cause = f"{checkpoint.name} holds an unmerged adapter, and its {some_of(pieces)} would be ignored"
        return ModelError(cause, "save the model after peft's merge_and_unload", "save the adapter on its own")
    if scales := [name for name in tensors if _QUANTISATION.search(name)]:
        cause = f"{checkpoint.name} is quantised in a form that transformers does not load"
        return ModelError(f"{cause}, so its {some_of(scales)} would be ignored", _UNQUANTISED)
    cause = f"the config of {checkpoint.name} has no place for its {some_of(tensors)}, which would be ignored"
    return ModelError(cause, "correct config.json", "remove those tensors if the model never used them")


def _warn_of_unused_layers(checkpoint: Checkpoint, used: Collection[str], unused: Collection[str]) -> None:
    """Whole layers are unused if the config names too few, which is also how people prune a model on purpose."""
    used_layers = _layers(used)
    stacks = {stack for stack, _ in used_layers}
    # DeepSeek and GLM number their layers for multi-token prediction after the model's own.
    predictors = _layers(name for name in unused if ".eh_proj." in name)
    left = sorted(layer for layer in _layers(unused) - used_layers - predictors if layer[0] in stacks)
    if not left:
        return
    stack = left[0][0]
    named = sum(other == stack for other, _ in used_layers)
    saved = named + sum(other == stack for other, _ in left)
    if saved - named != checkpoint.config.get("num_nextn_predict_layers"):
        log.warning(
            f"the config of {checkpoint.name} names {named} of the {saved} layers that its weights hold, so the rest "
            "are not used; if that is not intended, correct config.json"
        )


def _layers(tensors: Iterable[str]) -> set[tuple[str, int]]:
    """The layers that the tensors belong to. For example, `layers.3.mlp.weight` belongs to ("layers", 3)."""
    return {(match[1], int(match[2])) for match in map(_LAYER.match, tensors) if match}


def _modules_around(tensor: str) -> list[str]:
    """The modules that hold a tensor. For example, `mlp.up.weight` is in `mlp` and in `mlp.up`."""
    return [tensor[: dot.start()] for dot in re.finditer(r"\.", tensor)]
