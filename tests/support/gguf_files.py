"""Tiny GGUF files with random weights, in llama.cpp's own layout."""

import atexit
import shutil
import tempfile
from functools import cache
from pathlib import Path

import gguf
import numpy as np
from tokenizers.pre_tokenizers import ByteLevel

from decodecli import Workbench
from decodecli.models.loading import LoadOptions, load_model

WIDTH, INNER, HEADS, HEAD_WIDTH, WINDOW = 64, 96, 4, 16, 128
BOS, EOS, TURN = 0, 1, 2
MERGES = ["t h", "th e", "Ġ the", "i n", "Ġ a", "e r"]
BYTE_LEVEL = ["<s>", "</s>", "<turn>", *sorted(ByteLevel.alphabet()), *(one.replace(" ", "") for one in MERGES)]
PIECES = ["▁t", "he", "▁the", "in", "▁a", "▁", *"theinabcd.é"]
SENTENCEPIECE = ["<s>", "</s>", "<turn>", "<unk>", *(f"<0x{byte:02X}>" for byte in range(256)), *PIECES, "  "]
TEMPLATE = (
    "{% for m in messages %}<turn>{{ m.role }}: {{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant:{% endif %}"
)
KINDS = {"dense": "llama", "sliding": "gemma3", "hybrid": "lfm2", "recurrent": "mamba"}

_ROOT = Path(tempfile.mkdtemp(prefix="tiny-gguf-"))
atexit.register(shutil.rmtree, _ROOT)

_MORE_KEYS = {
    "gemma2": {"attention.sliding_window": 4, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 9.0},
    "gemma3": {"attention.sliding_window": 4, "rope.scaling.type": "linear", "rope.scaling.factor": 8.0},
    "granite": {"embedding_scale": 3.0, "attention.scale": 0.2, "residual_scale": 0.6, "logit_scale": 2.0},
    "gptneox": {"use_parallel_residual": True, "rope.dimension_count": 8},
    "lfm2": {"shortconv.l_cache": 3, "attention.head_count_kv": [0, 2]},
    "mamba": {"ssm.conv_kernel": 4, "ssm.inner_size": 2 * WIDTH, "ssm.state_size": 16, "ssm.time_step_rank": 8},
    "phi3": {"rope.dimension_count": 8},
}
_LAYERS = {"gemma3": 6, "smollm3": 4}  # Only the last of these layers differs from the others.


def _layer_shapes(architecture, layer):
    if architecture in ("gpt2", "gptneox"):
        matrices = {"attn_qkv": (3 * WIDTH, WIDTH), "attn_output": (WIDTH, WIDTH)}
        matrices |= {"ffn_up": (INNER, WIDTH), "ffn_down": (WIDTH, INNER), "attn_norm": (WIDTH,), "ffn_norm": (WIDTH,)}
        return matrices, list(matrices)
    if architecture == "mamba":
        inner = 2 * WIDTH
        shapes = {"attn_norm": (WIDTH,), "ssm_in": (2 * inner, WIDTH), "ssm_conv1d": (inner, 4), "ssm_x": (40, inner)}
        return shapes | {"ssm_dt": (inner, 8), "ssm_out": (WIDTH, inner)}, ["ssm_conv1d", "ssm_dt"]
    kv = 2 * HEAD_WIDTH
    attention = {"attn_q": (WIDTH, WIDTH), "attn_k": (kv, WIDTH), "attn_v": (kv, WIDTH)}
    mlp = {"ffn_gate": (INNER, WIDTH), "ffn_up": (INNER, WIDTH)}
    norms = ["attn_norm", "ffn_norm"]
    if architecture == "phi3":
        attention, mlp = {"attn_qkv": (WIDTH + 2 * kv, WIDTH)}, {"ffn_up": (2 * INNER, WIDTH)}
    attention["attn_output"] = (WIDTH, WIDTH)
    if architecture in ("qwen3", "gemma3", "lfm2"):
        attention |= {"attn_q_norm": (HEAD_WIDTH,), "attn_k_norm": (HEAD_WIDTH,)}
    if architecture == "olmo2":
        attention |= {"attn_q_norm": (WIDTH,), "attn_k_norm": (kv,)}
        norms = []
    if architecture in ("gemma2", "gemma3", "olmo2"):
        norms += ["post_attention_norm", "post_ffw_norm"]
    if (architecture, layer) == ("lfm2", 0):
        attention = {"shortconv.conv": (WIDTH, 3), "shortconv.in_proj": (3 * WIDTH, WIDTH)}
        attention["shortconv.out_proj"] = (WIDTH, WIDTH)
    biased = {"qwen2": ["attn_q", "attn_k", "attn_v"], "granite": list(attention)}.get(architecture, [])
    return attention | mlp | {"ffn_down": (WIDTH, INNER)} | dict.fromkeys(norms, (WIDTH,)), biased


def _weights(architecture, layers, vocabulary, seed):
    shapes = {"token_embd.weight": (vocabulary, WIDTH)}
    shapes["token_embd_norm.weight" if architecture == "lfm2" else "output_norm.weight"] = (WIDTH,)
    if architecture in ("llama", "olmo2", "gptneox"):
        shapes["output.weight"] = (vocabulary, WIDTH)
    if architecture in ("gpt2", "gptneox"):
        shapes["output_norm.bias"] = (WIDTH,)
    if architecture == "gpt2":
        shapes["position_embd.weight"] = (WINDOW, WIDTH)
    for layer in range(layers):
        weights, biased = _layer_shapes(architecture, layer)
        shapes |= {f"blk.{layer}.{name}.weight": shape for name, shape in weights.items()}
        shapes |= {f"blk.{layer}.{name}.bias": weights[name][:1] for name in biased}
    chance = np.random.default_rng(seed)
    fixed = {"ssm_a": np.full((2 * WIDTH, 16), -0.3, np.float32), "ssm_d": np.ones(2 * WIDTH, np.float32)}
    states = {f"blk.{layer}.{name}": one for layer in range(layers) for name, one in fixed.items()}
    return (states if architecture == "mamba" else {}) | {
        name: (name.endswith("norm.weight") + chance.normal(0, shape[-1] ** -0.5, shape)).astype(np.float32)
        for name, shape in shapes.items()
    }


def _tokenizer_keys(tokens):
    keys = {"tokens": tokens, "bos_token_id": BOS, "eos_token_id": EOS}
    if "<unk>" not in tokens:
        types = [3] * 3 + [5 if token.startswith("[PAD") else 1 for token in tokens[3:]]
        return keys | {"model": "gpt2", "pre": "gpt-2", "merges": MERGES, "token_type": types}
    types = [3, 3, 3, 2] + [6 if token.startswith("<0x") else 4 if " " in token else 1 for token in tokens[4:]]
    scores = [-float(token) for token in range(len(tokens))]
    return keys | {"model": "llama", "unknown_token_id": 3, "token_type": types, "scores": scores}


def write(path, architecture="llama", *, keys=(), tensors=(), tokens=BYTE_LEVEL, kind="F32", seed=0, split=0):
    """`keys` and `tensors` add to the usual ones, and None removes one. `split` is the most tensors in a part."""
    layers = _LAYERS.get(architecture, 2)
    sizes = {"context_length": WINDOW, "embedding_length": WIDTH, "feed_forward_length": INNER, "block_count": layers}
    sizes["attention.head_count"] = HEADS
    if architecture in ("gpt2", "gptneox"):
        sizes["attention.layer_norm_epsilon"] = 1e-5
    else:
        sizes |= {"attention.head_count_kv": 2, "attention.layer_norm_rms_epsilon": 1e-5, "rope.freq_base": 500.0}
    metadata = {f"{architecture}.{key}": value for key, value in (sizes | _MORE_KEYS.get(architecture, {})).items()}
    metadata |= {f"tokenizer.ggml.{key}": value for key, value in _tokenizer_keys(tokens).items()}
    metadata["general.file_type"] = 0 if kind == "F32" else gguf.LlamaFileType[f"MOSTLY_{kind}"].value

    writer = gguf.GGUFWriter(path, architecture, split_max_tensors=split)
    adders = {bool: writer.add_bool, int: writer.add_uint32, float: writer.add_float32, str: writer.add_string}
    for key, value in (metadata | dict(keys)).items():
        if value is not None:
            adders.get(type(value), writer.add_array)(key, value)
    for name, values in (_weights(architecture, layers, len(tokens), seed) | dict(tensors)).items():
        if values is not None:
            stored = gguf.GGMLQuantizationType[kind if values.ndim == 2 and not values.shape[1] % 32 else "F32"]
            writer.add_tensor(name, gguf.quantize(values, stored), raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@cache
def tiny_file(architecture="llama", kind="F32"):
    return write(_ROOT / f"{architecture}-{kind}.gguf", architecture, kind=kind)


def load(path, runner="auto", **options):
    return load_model(path, LoadOptions(runner=runner, **options))


def bench(path, runner="auto", **options):
    return Workbench(path, runner=runner, **options)
