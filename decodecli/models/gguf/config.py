"""The transformers config of a GGUF file, for the families that the fast runner has.

Where a file omits a value, llama.cpp's default applies, since the model is the one that llama.cpp would run.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from decodecli.errors import log
from decodecli.models.arrays import Floats
from decodecli.models.gguf.file import GgufFile
from decodecli.models.runners.fast.rope import rope_frequencies
from decodecli.models.runners.fast.weights import Unsupported

Config = dict[str, Any]

# These keys repeat what other keys or the tensors' shapes say, or do not affect text.
_WITHOUT_EFFECT = ("vocab_size", "attention.causal", "attention.value_length", "rope.scaling.finetuned", "pooling_type")
_OTHER_TOWERS = ("vision.", "audio.", "mm.")


class Hyperparameters:
    """The metadata of a file's architecture. It notes which keys were read."""

    def __init__(self, file: GgufFile, tensor: Callable[[str], Floats]) -> None:
        prefix = f"{file.architecture}."
        self.file = file
        self.tensor = tensor
        self._values = {key.removeprefix(prefix): one for key, one in file.metadata.items() if key.startswith(prefix)}
        self.unread = {key for key in self._values if key not in _WITHOUT_EFFECT and not key.startswith(_OTHER_TOWERS)}

    def get(self, key: str, default: Any = None) -> Any:
        self.unread.discard(key)
        return self._values.get(key, default)

    def size(self, key: str, default: int | None = None) -> int:
        value = self.get(key, default)
        if isinstance(value, list):
            raise Unsupported(f"its {key} varies between layers")
        if type(value) is not int or value < 1:
            raise self.file.corrupt(f"its {key} is {value!r:.40}")
        return value

    def has_tensor(self, name: str) -> bool:
        return name in self.file.tensors


def _gpt2(given: Hyperparameters) -> Config:
    return {
        "n_positions": given.size("context_length"),
        "n_embd": given.size("embedding_length"),
        "n_inner": given.size("feed_forward_length"),
        "n_head": given.size("attention.head_count"),
        "n_layer": given.size("block_count"),
        "layer_norm_epsilon": given.get("attention.layer_norm_epsilon"),
    }


def _sizes(given: Hyperparameters) -> Config:
    return {
        "max_position_embeddings": given.size("context_length"),
        "hidden_size": given.size("embedding_length"),
        "intermediate_size": given.size("feed_forward_length"),
        "num_hidden_layers": given.size("block_count"),
        "num_attention_heads": given.size("attention.head_count"),
    }


def _head_width(given: Hyperparameters) -> int:
    return given.size("attention.key_length", given.size("embedding_length") // given.size("attention.head_count"))


def _gpt_neox(given: Hyperparameters) -> Config:
    return _sizes(given) | {
        "layer_norm_eps": given.get("attention.layer_norm_epsilon"),
        "use_parallel_residual": given.get("use_parallel_residual"),
        "rope_parameters": _rope(given),
    }


def _llama_like(given: Hyperparameters) -> Config:
    if given.get("expert_count") or given.get("expert_used_count"):
        raise Unsupported("it is a mixture of experts")
    return _sizes(given) | {
        "num_key_value_heads": given.size("attention.head_count_kv", given.size("attention.head_count")),
        "head_dim": _head_width(given),
        "rms_norm_eps": given.get("attention.layer_norm_rms_epsilon"),
        "rope_parameters": _rope(given),
    }


def _llama(given: Hyperparameters) -> Config:
    biases = {"attention_bias": "blk.0.attn_q.bias", "mlp_bias": "blk.0.ffn_up.bias"}
    return _llama_like(given) | {key: given.has_tensor(name) for key, name in biases.items()}


def _granite(given: Hyperparameters) -> Config:
    return _llama(given) | {
        "embedding_multiplier": given.get("embedding_scale") or 1.0,
        "attention_multiplier": given.get("attention.scale") or _head_width(given) ** -0.5,
        "residual_multiplier": given.get("residual_scale") or 1.0,
        "logits_scaling": given.get("logit_scale"),
    }


def _olmo2(given: Hyperparameters) -> Config:
    if given.get("attention.sliding_window"):
        raise Unsupported("it is an OLMo 3 model")
    return _llama_like(given)


def _phi3(given: Hyperparameters) -> Config:
    given.get("attention.sliding_window")  # llama.cpp runs this family without its sliding window.
    config = _llama_like(given)
    original = given.get("rope.scaling.original_context_length", config["max_position_embeddings"])
    return config | {"original_max_position_embeddings": original}


def _gemma(given: Hyperparameters, period: int, layers_of_27b: int, default_window: int) -> Config:
    config = _llama_like(given)
    layers = config["num_hidden_layers"]
    window = given.get("attention.sliding_window", default_window)
    pattern = given.get("attention.sliding_window_pattern", period)
    slides = pattern if isinstance(pattern, list) else [(layer + 1) % pattern for layer in range(layers)]
    is_27b = layers == layers_of_27b  # The file does not state the scale of attention, so llama.cpp infers it.
    return config | {
        "sliding_window": window or config["max_position_embeddings"],
        "layer_types": ["sliding_attention" if window and one else "full_attention" for one in slides],
        "query_pre_attn_scalar": config["hidden_size"] // config["num_attention_heads"]
        if is_27b
        else config["head_dim"],
    }


def _gemma2(given: Hyperparameters) -> Config:
    return _gemma(given, period=2, layers_of_27b=46, default_window=4096) | {
        "attn_logit_softcapping": given.get("attn_logit_softcapping", 50.0),
        "final_logit_softcapping": given.get("final_logit_softcapping", 30.0),
    }


def _gemma3(given: Hyperparameters) -> Config:
    config = _gemma(given, period=6, layers_of_27b=62, default_window=0)
    local = {"rope_type": "default", "rope_theta": given.get("rope.freq_base_swa", 10_000.0)}
    return config | {
        "rope_parameters": {"full_attention": config["rope_parameters"], "sliding_attention": local},
        "final_logit_softcapping": given.get("final_logit_softcapping") or None,
    }


def _rope(given: Hyperparameters) -> Config:
    width = _head_width(given)
    rope = {"rope_type": "default", "rope_theta": given.get("rope.freq_base", 10_000.0)}
    if (rotated := given.size("rope.dimension_count", width)) != width:
        rope["partial_rotary_factor"] = rotated / width
    kind = given.get("rope.scaling.type", "linear")
    factor = given.get("rope.scaling.factor") or given.get("rope.scale_linear") or 1.0
    original = {"original_max_position_embeddings": given.get("rope.scaling.original_context_length")}
    if given.has_tensor("rope_freqs.weight"):
        return _llama3_rope(rope, width, given.tensor("rope_freqs.weight"))
    if given.has_tensor("rope_factors_long.weight"):
        factors = {f"{one}_factor": given.tensor(f"rope_factors_{one}.weight").tolist() for one in ("long", "short")}
        scale = {"attention_factor": given.get("rope.scaling.attn_factor", 1.0)}
        return rope | {"rope_type": "longrope"} | factors | original | scale
    if kind == "none" or factor == 1:
        return rope
    return rope | {"rope_type": kind, "factor": factor} | (original if kind == "yarn" else {})


def _llama3_rope(rope: Config, head_width: int, divisors: Floats) -> Config:
    """A file stores what Llama 3's scaling does to each frequency. This finds the parameters that do the same."""
    wanted = rope_frequencies(rope, head_width) / divisors
    scaling = {"rope_type": "llama3", "factor": float(divisors.max()), "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    for power in range(4, 18):
        scaled = rope | scaling | {"original_max_position_embeddings": 1 << power}
        if np.allclose(rope_frequencies(scaled, head_width), wanted, rtol=1e-4, atol=0):
            return scaled
    raise Unsupported("its rotary frequencies are scaled in an unrecognised way")


class Family(NamedTuple):
    model_type: str  # transformers' name for it.
    config: Callable[[Hyperparameters], Config]
    prefix: str = "model."  # What the names of the base model's tensors start with, in transformers.
    pairs_neighbours: bool = False  # Whether the converter reorders queries and keys for RoPE on adjacent values.


FAMILIES = {  # By llama.cpp's name of the architecture.
    "gpt2": Family("gpt2", _gpt2, "transformer."),
    "gptneox": Family("gpt_neox", _gpt_neox, "gpt_neox."),
    "llama": Family("llama", _llama, pairs_neighbours=True),
    "smollm3": Family("smollm3", _llama, pairs_neighbours=True),
    "granite": Family("granite", _granite, pairs_neighbours=True),
    "qwen2": Family("qwen2", _llama_like),
    "qwen3": Family("qwen3", _llama_like),
    "olmo2": Family("olmo2", _olmo2),
    "phi3": Family("phi3", _phi3),
    "gemma2": Family("gemma2", _gemma2),
    "gemma3": Family("gemma3_text", _gemma3),
}


def transformers_config(file: GgufFile, tensor: Callable[[str], Floats]) -> Config:
    """`tensor` reads one of the file's tensors. Raises Unsupported for a model that no config here describes."""
    family = FAMILIES[file.architecture]
    given = Hyperparameters(file, tensor)
    if not given.has_tensor("token_embd.weight"):
        raise file.corrupt("it lacks the tensor token_embd.weight")
    try:
        config = family.config(given)
    except (TypeError, ValueError, ZeroDivisionError) as error:
        raise file.corrupt(f"its hyperparameters do not fit together ({error})") from None
    if given.unread:
        keys = ", ".join(sorted(given.unread))
        log.warning("%s sets %s, which only llama.cpp applies; under float arithmetic it may differ", file.name, keys)
    return config | {
        "model_type": family.model_type,
        "vocab_size": file.tensors["token_embd.weight"].shape[0],
        "tie_word_embeddings": not given.has_tensor("output.weight"),
    }
