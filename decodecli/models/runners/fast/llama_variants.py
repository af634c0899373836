"""How each Llama-like family differs from Llama, with transformers' defaults. llama.py has the forward pass."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from decodecli.models.runners.fast.model import Allowed, Config
from decodecli.models.runners.fast.ops import Activation
from decodecli.models.runners.fast.weights import Unsupported


class Names(NamedTuple):
    """The names of a family's modules. All but the first two are within a layer. A norm that is absent is None."""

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


def _by_layer_type(otherwise: Callable[[Config, int], object]) -> Callable[[Config, int], bool]:
    """Decide by the config's `layer_types` whether a layer has a sliding window, and use `otherwise` without them."""

    def is_sliding(config: Config, layer: int) -> bool:
        types = config.get("layer_types")
        if set(types or ()) - {"full_attention", "sliding_attention"}:
            raise Unsupported("its config has unrecognised layer_types")
        return bool(types[layer] == "sliding_attention" if types else otherwise(config, layer))

    return is_sliding


def _qwen_slides(config: Config, layer: int) -> bool:
    is_late = _by_layer_type(lambda config, layer: layer >= config["max_window_layers"])
    return is_late(config, layer) and bool(config["use_sliding_window"])


def uses_rope(config: Config, layer: int) -> bool:
    if listed := config.get("no_rope_layers"):
        return bool(listed[layer])  # Despite the key's name, 1 means that the layer uses RoPE.
    return "no_rope_layer_interval" not in config or bool((layer + 1) % config["no_rope_layer_interval"])


@dataclass(frozen=True)
class Variant:
    defaults: Config  # The config keys that the family uses besides the sizes. A key means the same in every family.
    allowed: Allowed = field(default_factory=dict)
    names: Names = Names()  # noqa: RUF009 - A named tuple is immutable.
    activation: Activation = "swiglu"
    is_sliding: Callable[[Config, int], bool] = _never_slides  # Whether a given layer has a sliding window.
    required: tuple[str, ...] = ()  # Sizes that the config must state, as they do not follow from the other sizes.
    qk_norm: Literal["each head", "all heads"] | None = None
    qkv_bias: bool = False  # True adds biases, whatever the config's `attention_bias` says.
    mlp_bias: bool = False  # True adds biases, whatever the config's `mlp_bias` says.
    interleaved_qkv: bool = False
    norm_offset: float = 0  # This is added to the weights of each norm.
    scales_embeddings: bool = False


_SILU: Allowed = {"hidden_act": ["silu"]}
_LLAMA_ALLOWED: Allowed = {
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
_GEMMA_ALLOWED: Allowed = {"hidden_activation": ["gelu_pytorch_tanh"], "use_bidirectional_attention": [None, False]}
_GEMMA_NAMES = Names(
    after_attention="post_attention_layernorm",
    before_mlp="pre_feedforward_layernorm",
    after_mlp="post_feedforward_layernorm",
)
_HEAD_SIZES = ("num_key_value_heads", "head_dim")

VARIANTS = {
    "llama": Variant(_COMMON | _BIASES, _LLAMA_ALLOWED),
    "mistral": Variant(
        _COMMON | {"sliding_window": 4096}, _LLAMA_ALLOWED, is_sliding=_always_slides, required=("num_key_value_heads",)
    ),
    "qwen2": Variant(_QWEN, _LLAMA_ALLOWED, is_sliding=_qwen_slides, required=("num_key_value_heads",), qkv_bias=True),
    "qwen3": Variant(
        _QWEN | {"attention_bias": False},
        _LLAMA_ALLOWED,
        is_sliding=_qwen_slides,
        required=_HEAD_SIZES,
        qk_norm="each head",
    ),
    "smollm3": Variant(
        _COMMON
        | _BIASES
        | {"rope_theta": 2e6, "tie_word_embeddings": True, "no_rope_layers": None, "no_rope_layer_interval": 4}
        | {"use_sliding_window": False, "sliding_window": None, "pretraining_tp": None},
        _SILU,
        is_sliding=_by_layer_type(lambda config, layer: config["use_sliding_window"] and not uses_rope(config, layer)),
        required=("num_key_value_heads",),
    ),
    "granite": Variant(
        _COMMON
        | _BIASES
        | dict.fromkeys(("embedding_multiplier", "attention_multiplier", "residual_multiplier", "logits_scaling"), 1),
        _SILU,
    ),
    "olmo2": Variant(
        _COMMON | {"rms_norm_eps": 1e-5, "attention_bias": False},
        _SILU,
        _GEMMA_NAMES._replace(before_attention=None, before_mlp=None),
        qk_norm="all heads",
    ),
    "phi3": Variant(
        _COMMON
        | {"rms_norm_eps": 1e-5, "sliding_window": None, "partial_rotary_factor": 1}
        | {"original_max_position_embeddings": None, "auto_map": None},
        _SILU,
        Names(qkv=("self_attn.qkv_proj",), mlp_in=("mlp.gate_up_proj",)),
        is_sliding=_always_slides,
    ),
    "gemma2": Variant(
        _GEMMA | {"final_logit_softcapping": 30.0, "attn_logit_softcapping": 50.0, "sliding_window_size": None},
        _GEMMA_ALLOWED | {"hidden_act": ["gelu_pytorch_tanh"]},
        _GEMMA_NAMES,
        "geglu",
        _by_layer_type(lambda config, layer: layer % 2 == 0),
        _HEAD_SIZES,
        norm_offset=1,
        scales_embeddings=True,
    ),
    "gemma3_text": Variant(
        _GEMMA
        | {"rope_theta": 1e6, "rope_local_base_freq": 10_000.0, "sliding_window_pattern": 6}
        | {"final_logit_softcapping": None},
        _GEMMA_ALLOWED,
        _GEMMA_NAMES,
        "geglu",
        _by_layer_type(lambda config, layer: (layer + 1) % config["sliding_window_pattern"]),
        _HEAD_SIZES,
        qk_norm="each head",
        norm_offset=1,
        scales_embeddings=True,
    ),
    "gpt_neox": Variant(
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
        interleaved_qkv=True,
    ),
}
