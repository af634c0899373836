"""A tiny random model of any family that transformers knows, made by shrinking the family's default config.

A head keeps its width, since rotary sections and many other settings must add up to it. A model gets two heads, a few
layers that include one of each kind, and a few experts.
"""

import copy
import json
import re

import torch
import transformers
from transformers.models.auto import modeling_auto as auto

from decodecli.models.multimodal import skip_timm_towers
from tests.support import tiny

# A wrapper comes before the causal class of the same type, since the wrapper is what gets published.
_CLASSES = {
    **auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    **auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    **auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES,
}
FAMILIES = sorted(_CLASSES)
# This is longer than the sequences of the runner's own trial at load, as a published window is.
WINDOW = 12
_MAX_PARAMETERS = 60_000_000

_LAYERS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "decoder_layers", "depth", "layers")
_HEADS = ("num_attention_heads", "n_head", "n_heads", "num_heads", "decoder_attention_heads", "attention_heads")
_WIDTHS = ("hidden_size", "d_model", "n_embd", "emb_dim", "embed_dim")
# The first pattern that matches a whole key gives its value, unless the default is smaller already.
_LIMITS = {
    r"(src_|tgt_|decoder_|unpadded_)?vocab_size(_per_layer_input)?": len(tiny.WORDS),
    r"(\w+_)?(sliding_window|window_size|attention_chunk_size)(_size)?|local_attention": WINDOW,
    r"(mamba_)?chunk_size|d_kv": 8,
    r"\w*(experts_per_tok(en)?|top_k_experts|moe_topk|moe_k)": 2,
    r"n_groups?|topk_group|num_expert_group|o_groups|mamba_n_groups|first_k_dense_replace|num_dense_layers": 1,
    r"\w*experts|zero_expert_num": 4,
    r"\w*heads|n_head|num_query_groups|num_kv_shared_layers": 2,
    r"\w*(encoder|decoder|input|output|recurrent)_layers|num_layers_per_stack|num_blocks|\w*depth": 2,
    r"\w*(intermediate_size|ffn_dim|ffn_hidden_size|_rank)(_mlp)?|d_ff|dff|dim_ff|d_inner|\w*state(_size)?": 32,
    r"\w*(vocab|codebook)\w*|num_embeddings|hidden_size_per_layer_input": 64,
    r"max_\w*position\w*|n_positions": 4096,
}
# A tower is never run, so it only has to be small.
_TOWER = r"vision|audio|vq_|qformer|perceiver|projector|protein|codec|tokenizer|talker|2wav|timestamp"
_TOWER_LIMITS = {r"\w*(size|dim)": 256, r"\w*channels": 32, "num_filters": 4, "depths|num_res_blocks": 1}
_TOKEN_IDS = {"pad_token_id": 0, "bos_token_id": tiny.BOS, "eos_token_id": tiny.EOS, "decoder_start_token_id": tiny.BOS}

_ROPE = {"rope_type": "default", "rope_theta": 10_000.0}
_INDEXER = {
    "indexer_n_heads": 2,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 256,
    "indexer_budget": 64,
    "indexer_compress_ratio": 4,
}
_TEXT_WIDTH = object()
# These settings replace the result of the general rule, mostly where a default config is incomplete, or where a check
# ties two sizes together. A dot reaches into a nested config.
_EXCEPTIONS = {
    **{family: {"head_dim": 16} for family in ("hunyuan_v1_dense", "hunyuan_v1_moe", "ministral")},
    **{family: {"text_config.rope_parameters.partial_rotary_factor": 0.5} for family in ("glm46v", "glm4v", "glmga")},
    **{family: {"adapter_config.vision_feature_layer": [1, 0]} for family in ("molmo2", "molmo3")},
    **{family: {"vocabulary_map": {"<image>": 66, "<|extra_200|>": 65}} for family in ("chameleon", "emu3")},
    **{family: {"encoder_config.hidden_dim": 64} for family in ("granite_speech", "granite_speech_plus")},
    "apertus1p5": {
        "audio_config.codebook_dim": 128,
        "image_token_offset": 67,
        "audio_token_offset": 131,
        "text_config.vocab_size": 195,
        "text_config.output_vocab_size": 67,
    },
    "bamba": {"mamba_d_head": "auto", "attn_layer_indices": [1]},
    "blt": {"encoder_config.hidden_size_global": 256, "decoder_config.hidden_size_global": 256},
    "cohere_compass": {"text_config.rope_parameters": {"full_attention": _ROPE}},
    "cohere_compass_text": {"rope_parameters": {"full_attention": _ROPE}},
    "dbrx": {"attn_config.rope_theta": 10_000.0, "attn_config.clip_qkv": 8.0},
    "deepseek_ocr2": {
        "text_config.mlp_layer_types": ["dense", "sparse", "sparse"],
        "text_config.num_experts_per_tok": 2,
    },
    "deepseek_v2": {"num_experts_per_tok": 2},
    "dory": {"initializer_range": 0.5, "n_input_layers": 1, "n_recurrent_layers": 2},
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "dots3_note": {"vision_config.adapter_out_dim": _TEXT_WIDTH, "audio_config.adapter_out_dim": _TEXT_WIDTH},
    "falcon_h1": {"mamba_d_head": "auto", "mamba_d_ssm": 64},
    "fun_asr_nano": {"adaptor_config.hidden_size": _TEXT_WIDTH},
    "gemma3n": {"text_config.num_kv_shared_layers": 1},
    "gemma3n_text": {"num_kv_shared_layers": 1},
    "glm4v_moe": {"text_config.head_dim": 128},
    "granite4_vision": {"deepstack_layer_map": [[-1, 0]], "downsample_rate": "1/2"},
    "granitemoehybrid": {
        "mamba_d_head": "auto",
        "layer_types": ["linear_attention", "full_attention"] * 2,
        "num_hidden_layers": 4,
    },
    "hunyuan_vl": {"text_config.head_dim": 16, "text_config.rope_parameters.mrope_section": [2, 2, 2, 2]},
    "kolibri1_1": {"kv_source_layers": None},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    **{family: {"layer_types": ["conv", "full_attention", "conv"]} for family in ("lfm2", "lfm2_moe")},
    "muse_spark": {"out_hidden_size": 128, "projector_hidden_size": 128},
    "nemo_speechlm": {
        "audio_config.diarization_config.head_config.audio_hidden_size": 128,
        "word_timestamp_config.blank_token_id": 66,
        "audio_config.asr_config.blank_token_id": 66,
    },
    "nemotron": {"num_key_value_heads": 1},
    "perception_lm": {"vision_config.model_args": {"embed_dim": 32}},
    "qwen3_omni_moe": {"enable_audio_output": False},
    "qwen2_5_omni": {"enable_audio_output": False},
    "qwen4_exp": {f"text_config.{key}": value for key, value in _INDEXER.items()},
    "qwen4_exp_text": _INDEXER,
    "reformer": {"axial_pos_embds_dim": [64, 64], "attn_layers": ["local", "local"]},
    "step3p7": {"text_config.sliding_window": WINDOW},
    "xlm": {"causal": True},
    "xmod": {"default_language": "en_XX"},
    "youtu": {"pad_token_id": None},  # Loading would set this token's embedding to zero.
    "zamba": {
        "layers_block_type": ["hybrid", "linear_attention", "hybrid", "linear_attention"],
        "attention_head_dim": 464,
    },
}


def shrink(config, limits=_LIMITS):
    """Shrink a config, as a dict, and the configs that are nested in it."""
    small = {key: _shrink_value(key, value, limits) for key, value in config.items()}
    return small | _narrow(config) | _fewer_layers(small)


def _shrink_value(key, value, limits=_LIMITS):
    if isinstance(value, dict) and key != "per_layer_config" and all(isinstance(name, str) for name in value):
        return shrink(value, limits | _TOWER_LIMITS if re.search(_TOWER, key) else limits)
    if key in _TOKEN_IDS:
        return _TOKEN_IDS[key]
    if isinstance(value, list):
        return [_shrink_value(key.removesuffix("_per_layer"), one, limits) for one in value]
    limit = next((limit for pattern, limit in limits.items() if re.fullmatch(pattern, key)), None)
    return min(value, limit) if limit and type(value) is int else value


def _first(config, keys):
    return next((config[key] for key in keys if type(config.get(key)) is int), None)


def _narrow(config):
    """Give the model the width of two heads, and do the same to each size that was a multiple of its width."""
    width, heads = _first(config, _WIDTHS), _first(config, _HEADS)
    if not width:
        return {}
    narrow = 2 * (width // heads) if heads and width % (4 * heads) == 0 else 128
    sizes = [key for key in config if re.search(r"(size|dim|width|embd|model)$", key) and type(config[key]) is int]
    unlimited = [key for key in sizes if not any(re.fullmatch(pattern, key) for pattern in _LIMITS)]
    changes = {key: config[key] // width * narrow for key in unlimited if config[key] % width == 0 and width > narrow}
    if "mamba_headdim" in config:
        changes["mamba_headdim"] = narrow
    if heads and (_first(config, ["num_key_value_heads"]) or heads) < heads:
        changes["num_key_value_heads"] = 1
    return changes


def _fewer_layers(config):
    """Keep the first two layers, the last, and the first of each kind. Lists with an entry for each layer follow."""
    count = _first(config, _LAYERS) or len(config.get("layers_block_type") or ())
    if count <= 3:
        return {}
    lists = {key: value for key, value in config.items() if isinstance(value, list)}
    by_layer = {key: value for key, value in lists.items() if len(value) == count}
    kinds = [value for key, value in by_layer.items() if "type" in key or "rope" in key]
    kept = sorted({0, 1, count - 1, *(value.index(kind) for value in kinds for kind in value)})
    changes = {key: len(kept) for key in _LAYERS if config.get(key) == count}
    changes |= {key: [value[layer] for layer in kept] for key, value in by_layer.items()}
    for key, value in lists.items():
        is_numbers = re.search(r"layers$|_ids$|_idxs$", key) and all(type(one) is int for one in value)
        if is_numbers and (key not in by_layer or max(value) > 1) and "token" not in key:
            changes[key] = [kept.index(layer) for layer in value if layer in kept]
    if by_number := config.get("per_layer_config"):
        changes["per_layer_config"] = {
            kept.index(int(layer)): {key: _shrink_value(key, value) for key, value in settings.items()}
            for layer, settings in by_number.items()
            if int(layer) in kept
        }
    return changes


def tiny_config(family):
    default = transformers.AutoConfig.for_model(family)
    settings = shrink(default.to_dict())
    changes = {
        f"{name}.{key}": _TEXT_WIDTH
        for name, nested in settings.items()
        for key in ("out_hidden_size", "text_hidden_size")
        if isinstance(nested, dict) and key in nested and "text_config" in settings
    }
    if "attention_multiplier" in settings:  # Granite's default of 1 makes attention so sharp that rounding shows.
        changes["attention_multiplier"] = 0.1
    if "is_decoder" in settings and not default.is_encoder_decoder:  # BERT and its kin can be trained as decoders.
        changes["is_decoder"] = True
    for path, value in (changes | _EXCEPTIONS.get(family, {})).items():
        *parents, key = path.split(".")
        nested = settings
        for parent in parents:
            nested = nested[parent]
        nested[key] = settings["text_config"]["hidden_size"] if value is _TEXT_WIDTH else value
    return type(default).from_dict(settings)


def build(config):
    """A model of the class that is published for the config's type, with random weights."""
    classes = auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES if config.is_encoder_decoder else {}
    model_class = getattr(transformers, classes.get(config.model_type) or _CLASSES[config.model_type])
    skip_timm_towers(config := copy.deepcopy(config))
    with torch.device("meta"):
        size = sum(map(torch.numel, model_class._from_config(config, attn_implementation="eager").parameters()))
    assert size <= _MAX_PARAMETERS, f"the shrunk {config.model_type} still has {size:,} parameters"
    torch.manual_seed(0)
    model = model_class._from_config(config, attn_implementation="eager", dtype=torch.float32)
    # Fresh weights are so small, and biases and norms so uniform, that a wrong mask or position would go unnoticed.
    for parameter in model.parameters():
        if parameter.requires_grad:  # A frozen table of positions is computed, not saved.
            scale = max(parameter.shape[-1], 32) ** -0.5 if parameter.ndim > 1 else 0.15
            parameter.data += torch.randn_like(parameter) * scale
    return model.eval().requires_grad_(False)


def save(model, config, folder):
    """Save a checkpoint whose EOS is outside the vocabulary, so that every output has its full length."""
    model.save_pretrained(folder)
    config.save_pretrained(folder)
    tiny.save_tokenizer(folder)
    ids = {"eos_token_id": 10**6, "decoder_start_token_id": tiny.BOS}
    (folder / "generation_config.json").write_text(json.dumps(ids))
    return folder
