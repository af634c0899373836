"""How each rotary family differs from Llama, with transformers' defaults. `decoder.py` has their forward pass."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from decodecli.models.runners.fast.weights import Unsupported

Config = Mapping[str, Any]


class Names(NamedTuple):
    """Of tensors, within a layer unless they are the model's. A norm that a family lacks is None."""

    embedding: str = "embed_tokens"
    final_norm: str = "norm"
    qkv: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    attention_out: str = "self_attn.o_proj"
    mlp_in: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj")
    mlp_out: str = "mlp.down_proj"
    before_attention: str | None = "input_layernorm"
    after_attention: str | None = None
    before_mlp: str | None = "post_attention_layernorm"
    after_mlp: str | None = None


def _never_slides(config: Config, layer: int) -> bool:
    if config.get("sliding_window") or config.get("layer_types"):
        raise Unsupported("its config gives sliding layers to a family that has none")
    return False


def _always_slides(config: Config, layer: int) -> bool:
    if config.get("layer_types"):
        raise Unsupported("its config gives mixed layers to a family that has none")
    return True


def _typed(otherwise: Callable[[Config, int], object]) -> Callable[[Config, int], bool]:
    """A family whose config may give each layer's type."""

    def slides(config: Config, layer: int) -> bool:
        types = config.get("layer_types")
        if set(types or ()) - {"full_attention", "sliding_attention"}:
            raise Unsupported("its config has unrecognised layer_types")
        return bool(types[layer] == "sliding_attention" if types else otherwise(config, layer))

    return slides


def _qwen_slides(config: Config, layer: int) -> bool:
    is_late = _typed(lambda config, layer: layer >= config["max_window_layers"])
    return is_late(config, layer) and bool(config["use_sliding_window"])


def is_rotated(config: Config, layer: int) -> bool:
    if listed := config.get("no_rope_layers"):
        return bool(listed[layer])  # Despite its name, 1 means that the layer has positions.
    return "no_rope_layer_interval" not in config or bool((layer + 1) % config["no_rope_layer_interval"])


@dataclass(frozen=True)
class Traits:
    # The keys that it reads beyond the sizes, with their defaults. A key has one meaning in every family that lists it.
    keys: Config
    only: Mapping[str, list[Any]] = field(default_factory=dict)  # Keys that must hold one of these, if they are there.
    names: Names = Names()  # noqa: RUF009 - It is immutable.
    activation: Literal["swiglu", "geglu", "exact_gelu"] = "swiglu"
    slides: Callable[[Config, int], bool] = _never_slides
    must_state: tuple[str, ...] = ()  # Sizes whose defaults do not follow from the others.
    qk_norm: Literal["each head", "all heads"] | None = None
    qkv_bias: bool = False  # Whatever `attention_bias` says.
    mlp_bias: bool = False  # Whatever the key of that name says.
    qkv_by_head: bool = False
    norm_offset: float = 0  # Added to a norm's weights.
    scales_embeddings: bool = False


_SILU: dict[str, list[Any]] = {"hidden_act": ["silu"]}
_LLAMA_ONLY: dict[str, list[Any]] = {
    **_SILU,
    "pretraining_tp": [1],
    "is_llama_config": [True],
    "rope_interleaved": [False],
    "use_mrope": [False],
}
_COMMON = {"rms_norm_eps": 1e-6, "rope_theta": 10_000.0, "tie_word_embeddings": False}
_BIASES = {"attention_bias": False, "mlp_bias": False}
_QWEN = _COMMON | {"use_sliding_window": False, "sliding_window": 4096, "max_window_layers": 28}
_GEMMA = _COMMON | {
    "tie_word_embeddings": True,
    "attention_bias": False,
    "sliding_window": 4096,
    "query_pre_attn_scalar": 256,
}
_GEMMA_ONLY: dict[str, list[Any]] = {
    "hidden_activation": ["gelu_pytorch_tanh"],
    "use_bidirectional_attention": [None, False],
}
_GEMMA_NAMES = Names(
    after_attention="post_attention_layernorm",
    before_mlp="pre_feedforward_layernorm",
    after_mlp="post_feedforward_layernorm",
)
_HEAD_SIZES = ("num_key_value_heads", "head_dim")

TRAITS = {
    "llama": Traits(_COMMON | _BIASES, _LLAMA_ONLY),
    "mistral": Traits(
        _COMMON | {"sliding_window": 4096}, _LLAMA_ONLY, slides=_always_slides, must_state=("num_key_value_heads",)
    ),
    "qwen2": Traits(_QWEN, _LLAMA_ONLY, slides=_qwen_slides, must_state=("num_key_value_heads",), qkv_bias=True),
    "qwen3": Traits(
        _QWEN | {"attention_bias": False}, _LLAMA_ONLY, slides=_qwen_slides, must_state=_HEAD_SIZES, qk_norm="each head"
    ),
    "smollm3": Traits(
        _COMMON
        | _BIASES
        | {"rope_theta": 2e6, "tie_word_embeddings": True, "no_rope_layers": None, "no_rope_layer_interval": 4}
        | {"use_sliding_window": False, "sliding_window": None, "pretraining_tp": None},
        _SILU,
        slides=_typed(lambda config, layer: config["use_sliding_window"] and not is_rotated(config, layer)),
        must_state=("num_key_value_heads",),
    ),
    "granite": Traits(
        _COMMON
        | _BIASES
        | dict.fromkeys(("embedding_multiplier", "attention_multiplier", "residual_multiplier", "logits_scaling"), 1),
        _SILU,
    ),
    "olmo2": Traits(
        _COMMON | {"rms_norm_eps": 1e-5, "attention_bias": False},
        _SILU,
        _GEMMA_NAMES._replace(before_attention=None, before_mlp=None),
        qk_norm="all heads",
    ),
    "phi3": Traits(
        _COMMON
        | {"rms_norm_eps": 1e-5, "sliding_window": None, "partial_rotary_factor": 1}
        | {"original_max_position_embeddings": None, "auto_map": None},
        _SILU,
        Names(qkv=("self_attn.qkv_proj",), mlp_in=("mlp.gate_up_proj",)),
        slides=_always_slides,
    ),
    "gemma2": Traits(
        _GEMMA | {"final_logit_softcapping": 30.0, "attn_logit_softcapping": 50.0, "sliding_window_size": None},
        _GEMMA_ONLY | {"hidden_act": ["gelu_pytorch_tanh"]},
        _GEMMA_NAMES,
        "geglu",
        _typed(lambda config, layer: layer % 2 == 0),
        _HEAD_SIZES,
        norm_offset=1,
        scales_embeddings=True,
    ),
    "gemma3_text": Traits(
        _GEMMA
        | {"rope_theta": 1e6, "rope_local_base_freq": 10_000.0, "sliding_window_pattern": 6}
        | {"final_logit_softcapping": None},
        _GEMMA_ONLY,
        _GEMMA_NAMES,
        "geglu",
        _typed(lambda config, layer: (layer + 1) % config["sliding_window_pattern"]),
        _HEAD_SIZES,
        qk_norm="each head",
        norm_offset=1,
        scales_embeddings=True,
    ),
    "gpt_neox": Traits(
        {"layer_norm_eps": 1e-5, "tie_word_embeddings": False, "use_parallel_residual": True, "attention_bias": True}
        | {"rotary_emb_base": 10_000.0, "rotary_pct": 0.25, "rope_theta": None, "partial_rotary_factor": None},
        {"hidden_act": ["gelu"], "is_decoder": [False, True], "num_key_value_heads": [None], "head_dim": [None]},
        Names(
            embedding="embed_in",
            final_norm="final_layer_norm",
            qkv=("attention.query_key_value",),
            attention_out="attention.dense",
            mlp_in=("mlp.dense_h_to_4h",),
            mlp_out="mlp.dense_4h_to_h",
        ),
        "exact_gelu",
        mlp_bias=True,
        qkv_by_head=True,
    ),
}


def rope_parameters(config: Config, *, slides: bool) -> dict[str, Any]:
    """For one layer. Configs from before transformers 5 have these in keys of their own."""
    given = dict(config.get("rope_scaling") or config.get("rope_parameters") or {})
    older = {"rope_theta": config["rope_theta"], "partial_rotary_factor": config.get("partial_rotary_factor", 1)}
    if "rotary_pct" in config:
        own = {"rope_theta": config["rotary_emb_base"], "partial_rotary_factor": config["rotary_pct"]}
        if any(older[key] not in (None, (own | given)[key]) for key in own):
            raise Unsupported("its config gives two values for a rotary setting")
        older = own
    if "rope_local_base_freq" in config:
        is_by_type = "full_attention" in given
        if slides:
            return {"rope_theta": config["rope_local_base_freq"]} | (given["sliding_attention"] if is_by_type else {})
        given = given["full_attention"] if is_by_type else given
    if given.get("partial_rotary_factor", 1) != 1 and "partial_rotary_factor" not in config:
        raise Unsupported("its config turns only part of each head")
    return older | given
