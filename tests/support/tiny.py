"""Tiny random models of real families, saved as a user's folder would be."""

import atexit
import json
import shutil
import tempfile
from functools import cache
from pathlib import Path

import tokenizers
import torch
import transformers

from decodecli import Workbench
from decodecli.models import kernel
from decodecli.models.loading import LoadOptions, load_model

WORDS = ["<pad>", "<s>", "</s>", "<unk>", *(f"w{number}" for number in range(4, 67))]
BOS, EOS = 1, 2

_IDS = {"vocab_size": len(WORDS), "pad_token_id": 0, "bos_token_id": BOS, "eos_token_id": EOS}
_LLAMA = {
    **{"hidden_size": 48, "intermediate_size": 70, "num_hidden_layers": 2, "max_position_embeddings": 128},
    **{"num_attention_heads": 4, "num_key_value_heads": 2},
}
_NEOX = {**{key: value for key, value in _LLAMA.items() if key != "num_key_value_heads"}, "rotary_pct": 0.5}
_CAPS = {"attn_logit_softcapping": 0.7, "final_logit_softcapping": 2.0, "query_pre_attn_scalar": 5}
_MULTIPLIERS = {
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.4,
    "residual_multiplier": 0.6,
    "logits_scaling": 2.0,
}
_GPT2 = {"n_embd": 36, "n_head": 3, "n_layer": 2, "n_positions": 128}
_OPT = {"hidden_size": 32, "ffn_dim": 40, "num_hidden_layers": 2, "num_attention_heads": 4}
_SLIDING = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
_LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 16}
_LONGROPE = {"short_factor": [1.0] * 6, "long_factor": [4.0] * 6, "original_max_position_embeddings": 12}
_T5 = {"d_model": 32, "d_kv": 8, "d_ff": 40, "num_layers": 2, "num_heads": 4, "decoder_start_token_id": 0}
_GATED = {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}
_BART = {
    f"{side}_{size}": value
    for side in ("encoder", "decoder")
    for size, value in (("layers", 2), ("attention_heads", 2), ("ffn_dim", 40))
}

FAMILIES = {
    "gpt2": ("gpt2", _GPT2),
    "gpt2-16": ("gpt2", {**_GPT2, "n_positions": 16}),
    "llama": ("llama", _LLAMA),
    "llama-tied": ("llama", {**_LLAMA, "tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True}),
    "llama3": ("llama", {**_LLAMA, "rope_parameters": {"rope_type": "llama3", "rope_theta": 500.0, **_LLAMA3}}),
    "mistral": ("mistral", {**_LLAMA, "sliding_window": 4, "head_dim": 10}),
    "qwen2": ("qwen2", {**_LLAMA, "use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1}),
    "qwen3": ("qwen3", {**_LLAMA, "head_dim": 20}),
    "gemma2": ("gemma2", {**_LLAMA, **_SLIDING, "head_dim": 12}),
    "gemma3": ("gemma3_text", {**_LLAMA, **_SLIDING, "head_dim": 12}),
    "gemma2-capped": ("gemma2", {**_LLAMA, "head_dim": 12, "sliding_window": 4, **_CAPS}),
    "smollm3": ("smollm3", {**_LLAMA, "no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 4}),
    "olmo2": ("olmo2", _LLAMA),
    "granite": ("granite", {**_LLAMA, **_MULTIPLIERS}),
    "phi3": ("phi3", {**_LLAMA, "sliding_window": 5, "partial_rotary_factor": 0.5}),
    "gpt_neox-serial": ("gpt_neox", {**_NEOX, "use_parallel_residual": False, "attention_bias": False}),
    "bloom": ("bloom", {"hidden_size": 32, "n_head": 4, "n_layer": 2}),
    "mamba": ("mamba", {"hidden_size": 32, "state_size": 4, "num_hidden_layers": 2}),
    "rwkv": ("rwkv", {"hidden_size": 32, "num_hidden_layers": 2}),
    "opt-projected": ("opt", {**_OPT, "word_embed_proj_dim": 16}),
    "opt": ("opt", _OPT),
    "gpt_neox": ("gpt_neox", _NEOX),
    "phi3-longrope": (
        "phi3",
        {
            **_LLAMA,
            "original_max_position_embeddings": 12,
            "rope_parameters": {"rope_type": "longrope", "rope_theta": 10000.0, **_LONGROPE},
        },
    ),
    "t5": ("t5", _T5),
    "t5-gated": ("t5", {**_T5, **_GATED, "num_layers": 3, "num_decoder_layers": 2}),
    "t5-deep": ("t5", {**_T5, "num_decoder_layers": 3}),
    "bart": ("bart", {"d_model": 32, "max_position_embeddings": 128, **_BART}),
}
FAST = [
    *("gpt2", "llama", "llama-tied", "llama3", "mistral", "qwen2", "qwen3", "smollm3", "olmo2", "granite", "phi3"),
    *("gemma2", "gemma2-capped", "gemma3", "gpt_neox", "gpt_neox-serial", "t5", "t5-gated"),
]

ROOT = Path(tempfile.mkdtemp(prefix="tiny-models-"))
atexit.register(shutil.rmtree, ROOT)
transformers.logging.disable_progress_bar()


@cache
def reference(family):
    kind, sizes = FAMILIES[family]
    config = transformers.AutoConfig.for_model(kind, **_IDS, **sizes)
    auto = transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM
    torch.manual_seed(0)
    model = auto.from_config(config, attn_implementation="eager").eval().requires_grad_(False)
    # Fresh weights are so small, and biases and norms so uniform, that a wrong mask or position would go unnoticed.
    for parameter in model.parameters():
        parameter += torch.randn_like(parameter) * 0.15
    return model


@cache
def folder(family):
    path = ROOT / family
    reference(family).save_pretrained(path)
    save_tokenizer(path)
    return path


def save_tokenizer(path, *, adds_bos=False, **more):
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: at for at, word in enumerate(WORDS)}, "<unk>"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    if adds_bos:
        backend.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", BOS)])
    named = dict(zip(("pad_token", "bos_token", "eos_token", "unk_token"), WORDS, strict=False))
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **named, **more).save_pretrained(path)


def copy_of(family, path):
    return Path(shutil.copytree(folder(family), path / family))


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def load(source, runner="auto", device="cpu", dtype="auto", **more):
    """`source` is a folder, or a model in memory."""
    return load_model(source, LoadOptions(device=device, dtype=dtype, runner=runner, **more))


def tiny_model(family, runner="auto"):
    """Tests that turn the kernel off get a model of their own, since that changes the layout of its KV cache."""
    return _shared_model(family, runner, kernel.native)


@cache
def _shared_model(family, runner, _native):
    return load(folder(family), runner)


def tiny_bench(family, runner="auto", batch_size=None):
    return Workbench(tiny_model(family, runner), batch_size=batch_size)


def plain_forward(model, tokens, source=()):
    """Logits [tokens, vocabulary] and hidden states from one uncached, unpadded forward pass."""
    ids = torch.tensor([tokens])
    inputs = {"input_ids": torch.tensor([source]), "decoder_input_ids": ids} if source else {"input_ids": ids}
    with torch.inference_mode():
        output = model(**inputs, use_cache=False, output_hidden_states=True)
    hidden = output.decoder_hidden_states if source else output.hidden_states
    return output.logits[0], [layer[0] for layer in hidden]


def teacher_forced(model, prompt_ids, token_ids):
    """Each token's log-probability."""
    start, source = prompt_ids, ()
    if model.config.is_encoder_decoder:
        start, source = [model.generation_config.decoder_start_token_id], prompt_ids
    logits, _ = plain_forward(model, [*start, *token_ids[:-1]], source)
    return logits[len(start) - 1 :].log_softmax(-1)[range(len(token_ids)), token_ids].tolist()
