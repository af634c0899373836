"""A tiny chat model as a checkpoint, and exports of it with planted faults."""

import json
import shutil
from functools import cache

import numpy as np
import tokenizers
from safetensors.numpy import load_file, save_file

from decodecli.models.gguf.file import GgufFile
from decodecli.models.gguf.tensors import GgufTensors
from tests.support import gguf_files
from tests.support.gguf_files import BYTE_LEVEL, EOS, HEAD_WIDTH, INNER, MERGES, TURN, WIDTH

TEMPLATE = (
    "{{ bos_token }}{% if tools %}tools: {{ tools[0].function.name }}\n{% endif %}"
    "{% for m in messages %}{{ m.role }}: {{ m.content }}<turn>{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
_KEYS = {
    "tokenizer.chat_template": TEMPLATE,
    "tokenizer.ggml.add_bos_token": True,
    "tokenizer.ggml.eot_token_id": TURN,
    "llama.context_length": 512,
}
_KV = 2 * HEAD_WIDTH
_LAYER = {
    **{"self_attn.q_proj": (WIDTH, WIDTH), "self_attn.k_proj": (_KV, WIDTH), "self_attn.v_proj": (_KV, WIDTH)},
    **{"self_attn.o_proj": (WIDTH, WIDTH), "mlp.gate_proj": (INNER, WIDTH), "mlp.up_proj": (INNER, WIDTH)},
    **{"mlp.down_proj": (WIDTH, INNER), "input_layernorm": (WIDTH,), "post_attention_layernorm": (WIDTH,)},
}


def export(path, keys=(), **more):
    """The original as a GGUF file."""
    return gguf_files.write(path, keys=_KEYS | dict(keys), **more)


@cache
def original():
    folder = gguf_files._ROOT / "original"
    folder.mkdir()
    tensors = GgufTensors(GgufFile.open(str(export(gguf_files._ROOT / "original.gguf"))))
    shapes = {f"layers.{layer}.{name}": shape for layer in range(2) for name, shape in _LAYER.items()}
    shapes |= {"norm": (WIDTH,), **dict.fromkeys(("embed_tokens", "lm_head"), (len(BYTE_LEVEL), WIDTH))}
    weights = {
        f"{'' if name == 'lm_head' else 'model.'}{name}.weight": np.array(tensors.read(f"{name}.weight", *shape))
        for name, shape in shapes.items()
    }
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    config = tensors.config | {"architectures": ["LlamaForCausalLM"], "bos_token_id": 0, "eos_token_id": [EOS, TURN]}
    (folder / "config.json").write_text(json.dumps(config))
    named = {"bos_token": "<s>", "eos_token": "</s>", "tokenizer_class": "PreTrainedTokenizerFast"}
    (folder / "tokenizer_config.json").write_text(json.dumps(named))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    save_tokenizer(folder)
    return folder


def save_tokenizer(folder, start="<s>"):
    vocabulary = {text: token for token, text in enumerate(BYTE_LEVEL)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [tuple(one.split()) for one in MERGES]))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(BYTE_LEVEL[:3])
    backend.post_processor = tokenizers.processors.TemplateProcessing(f"{start} $A", special_tokens=[("<s>", 0)])
    backend.save(str(folder / "tokenizer.json"))


def copy(path):
    return shutil.copytree(original(), path)


def scale_tensors(folder, part, factor):
    weights = load_file(folder / "model.safetensors")
    scaled = {name: values * np.float32(factor if part in name else 1) for name, values in weights.items()}
    save_file(scaled, folder / "model.safetensors", {"format": "pt"})
    return folder
