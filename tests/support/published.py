"""Recent models with the config keys and file formats that they are published in, but tiny and random."""

import copy
import json
from functools import cache

import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.support import shrunk, tiny

_SIZES = {
    **{"vocab_size": len(tiny.WORDS), "hidden_size": 64, "intermediate_size": 96, "max_position_embeddings": 256},
    **{"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16, "num_hidden_layers": 4},
}
_TOWER = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
_QWEN_TOWER = {"hidden_size": 32, "intermediate_size": 32, "depth": 1, "num_heads": 2, "out_hidden_size": 64}
_SLIDING, _FULL, _LINEAR = "sliding_attention", "full_attention", "linear_attention"

_GEMMA4_TEXT = _SIZES | {
    "model_type": "gemma4_text",
    "dtype": "bfloat16",
    "num_hidden_layers": 6,
    "layer_types": [_SLIDING, _SLIDING, _FULL] * 2,
    "sliding_window": shrunk.WINDOW,
    "global_head_dim": 32,
    "final_logit_softcapping": 30.0,
    "vocab_size_per_layer_input": len(tiny.WORDS),
    "rope_parameters": {
        _FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
        _SLIDING: {"rope_type": "default", "rope_theta": 1e4},
    },
}
# The small models share keys and values between layers, and have embeddings for each layer.
_GEMMA4_E2B = {"num_kv_shared_layers": 3, "hidden_size_per_layer_input": 8, "use_double_wide_mlp": True}
# The large ones use their keys as values in the global layers, which have fewer heads.
_GEMMA4_26B = {
    **{"hidden_size_per_layer_input": 0, "attention_k_eq_v": True, "num_global_key_value_heads": 1},
    **{"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 16},
    "use_bidirectional_attention": "vision",
}
_GEMMA4 = {
    "model_type": "gemma4",
    "dtype": "bfloat16",
    "vision_config": _TOWER | {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 16},
}
_YARN = {
    "rope_type": "yarn",
    "factor": 16.0,
    "beta_fast": 32.0,
    "beta_slow": 1.0,
    "original_max_position_embeddings": 16,
}
_MROPE = {"rope_type": "default", "mrope_interleaved": True}

CONFIGS = {
    "gemma4-e2b": _GEMMA4 | {"text_config": _GEMMA4_TEXT | _GEMMA4_E2B, "audio_config": _TOWER},
    "gemma4-26b": _GEMMA4 | {"text_config": _GEMMA4_TEXT | _GEMMA4_26B, "audio_config": None},
    "ministral3": {
        "model_type": "mistral3",
        "dtype": "bfloat16",
        "text_config": _SIZES
        | {"model_type": "ministral3", "sliding_window": None, "tie_word_embeddings": True}
        | {
            "rope_parameters": _YARN
            | {"rope_theta": 1e6, "llama_4_scaling_beta": 0.1, "mscale": 1.0, "mscale_all_dim": 1.0}
        },
        "vision_config": _TOWER | {"model_type": "pixtral", "head_dim": 16, "image_size": 28, "patch_size": 14},
        "quantization_config": {
            "quant_method": "fp8",
            "activation_scheme": "static",
            "dequantize": False,
            "weight_block_size": None,
            "modules_to_not_convert": ["model.vision_tower", "model.multi_modal_projector", "lm_head"],
        },
    },
    "qwen3.5": {
        "model_type": "qwen3_5",
        "tie_word_embeddings": True,
        "text_config": _SIZES
        | {"model_type": "qwen3_5_text", "dtype": "bfloat16", "tie_word_embeddings": True}
        | {"layer_types": [_LINEAR] * 3 + [_FULL], "full_attention_interval": 4, "attn_output_gate": True}
        | {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_conv_kernel_dim": 4}
        | {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "mamba_ssm_dtype": "float32"}
        | {"head_dim": 32, "mtp_num_hidden_layers": 1}
        | {"rope_parameters": _MROPE | {"mrope_section": [2, 1, 1], "partial_rotary_factor": 0.25, "rope_theta": 1e7}},
        "vision_config": _QWEN_TOWER,
    },
    "qwen3-vl": {
        "model_type": "qwen3_vl",
        "tie_word_embeddings": True,
        "text_config": _SIZES
        | {"model_type": "qwen3_vl_text", "dtype": "bfloat16", "tie_word_embeddings": True}
        | {"rope_theta": 5e6, "rope_scaling": _MROPE | {"mrope_section": [4, 2, 2]}},
        "vision_config": _QWEN_TOWER | {"deepstack_visual_indexes": [0]},
    },
    "lfm2": {key: value for key, value in _SIZES.items() if key not in ("head_dim", "intermediate_size")}
    | {"model_type": "lfm2", "dtype": "bfloat16", "tie_embedding": True, "rope_theta": 1e6}
    | {"layer_types": ["conv", "conv", _FULL, "conv"], "conv_L_cache": 3, "conv_bias": False}
    | {"block_ff_dim": 96, "block_auto_adjust_ff_dim": True, "block_ffn_dim_multiplier": 1.0, "block_multiple_of": 16},
    "gpt-oss": _SIZES
    | {"model_type": "gpt_oss", "attention_bias": True, "layer_types": [_SLIDING, _FULL] * 2}
    | {"sliding_window": shrunk.WINDOW, "num_local_experts": 4, "num_experts_per_tok": 2, "swiglu_limit": 7.0}
    | {"rope_theta": 150_000, "rope_scaling": _YARN | {"truncate": False}}
    | {
        "quantization_config": {
            "quant_method": "mxfp4",
            "modules_to_not_convert": [
                "model.layers.*.self_attn",
                "model.layers.*.mlp.router",
                "model.embed_tokens",
                "lm_head",
            ],
        }
    },
}
# These checkpoints also hold tensors that transformers never uses.
_UNUSED_TENSORS = {
    "gemma4-e2b": [f"model.language_model.layers.5.self_attn.{part}.weight" for part in ("k_proj", "v_proj", "k_norm")],
    "qwen3.5": ["mtp.fc.weight", "mtp.layers.0.mlp.up_proj.weight"],
}
_FP4_VALUES = torch.tensor([sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)])


def reference(name):
    """The model in float32. It holds the values that its quantised checkpoint stands for."""
    return _publish(name)[0]


def folder(name):
    return _publish(name)[1]


@cache
def _publish(name):
    settings = copy.deepcopy(CONFIGS[name])
    method = settings.pop("quantization_config", {}).get("quant_method")
    config = transformers.AutoConfig.for_model(**settings)
    model = shrunk.build(config)
    for parameter in model.parameters():
        parameter.copy_(parameter.bfloat16())
    quantised = {"fp8": _to_fp8, "mxfp4": _to_mxfp4}[method](model) if method else {}

    path = shrunk.save(model, config, tiny.ROOT / f"published-{name}")
    (path / "config.json").write_text(json.dumps(CONFIGS[name]))
    tensors = {key: torch.ones(4).bfloat16() for key in _UNUSED_TENSORS.get(name, ())}
    for key, tensor in load_file(path / "model.safetensors").items():
        stored = quantised.pop(key[key.find("layers.") :], None) if "vision" not in key else None
        tensors |= {key + suffix: part for suffix, part in (stored or {"": tensor.bfloat16()}).items()}
    assert not quantised
    if method == "fp8":
        scaled = [key.removesuffix("weight_scale_inv") for key in tensors if key.endswith("weight_scale_inv")]
        tensors |= {f"{module}activation_scale": torch.tensor(0.5).bfloat16() for module in scaled}
    save_file(tensors, path / "model.safetensors", {"format": "pt"})
    return model, path


def _to_fp8(model):
    """Round each projection to FP8 with one scale. Return the tensors to store, by their names' suffixes."""
    stored = {}
    for name, weight in model.get_decoder().named_parameters():
        if name.endswith("proj.weight"):
            scale = torch.tensor(3 / 1024)
            rounded = (weight / scale).to(torch.float8_e4m3fn)
            weight.copy_(rounded.float() * scale)
            stored[name] = {"": rounded, "_scale_inv": scale.bfloat16()}
    return stored


def _to_mxfp4(model):
    """Give the experts random MXFP4 weights: blocks of 32 four-bit values, each scaled by a power of two."""
    stored = {}
    for name, weight in model.get_decoder().named_parameters():
        if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            experts, inputs, outputs = weight.shape
            codes = torch.randint(16, (experts, outputs, inputs // 32, 32))
            exponents = torch.randint(-6, -3, codes.shape[:-1])
            weight.copy_((_FP4_VALUES[codes] * 2.0 ** exponents[..., None]).flatten(2).transpose(1, 2))
            blocks = codes[..., ::2] | codes[..., 1::2] << 4
            stored[name] = {"_blocks": blocks.to(torch.uint8), "_scales": (exponents + 127).to(torch.uint8)}
    return stored
