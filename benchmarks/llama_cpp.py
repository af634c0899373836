"""llama.cpp as an engine under test, and the GGUF files for it."""

import ctypes
import json
import os
from itertools import islice
from pathlib import Path

import numpy as np

from benchmarks.engines import Measures
from benchmarks.workload import LONG_PROMPT_TOKENS, NEW_TOKENS
from decodecli.models.arrays import Floats
from decodecli.models.checkpoint import Checkpoint
from decodecli.models.fingerprint import read_header
from decodecli.models.runners.fast.ops import widen
from decodecli.models.runners.fast.weights import FileTensors


class LlamaCpp:
    def __init__(self, path: str) -> None:
        from llama_cpp import Llama

        threads = int(os.environ["OMP_NUM_THREADS"])
        context = LONG_PROMPT_TOKENS + NEW_TOKENS
        self.llama = Llama(
            path, n_ctx=context, n_threads=threads, n_threads_batch=threads, flash_attn=True, verbose=False
        )

    def run(self, case: str, ids: list[int]) -> Measures:
        """Decode greedily, without stopping at EOS. llama.cpp computes no per-token scores here."""
        assert case == "greedy"
        self.llama.reset()
        return {"tokens": [list(islice(self.llama.generate(ids, temp=0), NEW_TOKENS))]}

    def prefill(self, ids: list[int]) -> Measures:
        self.llama.reset()
        return {"tokens": [[next(self.llama.generate(ids, temp=0))]]}


def convert(checkpoint: Checkpoint, path: Path) -> None:
    """Write a Llama checkpoint with SmolLM's kind of tokenizer as a GGUF file in float16."""
    import gguf

    config = checkpoint.config
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])

    tokenizer = json.loads((checkpoint.folder / "tokenizer.json").read_text())
    tokens = sorted(tokenizer["model"]["vocab"], key=tokenizer["model"]["vocab"].get)
    special = {token["content"] for token in tokenizer["added_tokens"] if token["special"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.CONTROL if token in special else gguf.TokenType.NORMAL for token in tokens])
    gguf.SpecialVocab(checkpoint.folder, load_merges=True).add_to_gguf(writer, quiet=True)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    tensors = FileTensors(checkpoint)
    head_width = config["hidden_size"] // config["num_attention_heads"]
    for name, entry in read_header(checkpoint.folder / "model.safetensors")[1].items():
        values = widen(tensors.read(name.removeprefix("model."), *entry["shape"]))
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            values = _interleave_for_rope(values, head_width)
        gguf_name = str(names.get_name(name, try_suffixes=[".weight"]))
        writer.add_tensor(gguf_name, values.astype(np.float16) if values.ndim == 2 else values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def quantized(original: Path, kind: str) -> Path:
    from decodecli.models.runners.libllama.library import llama, logged_error

    path = original.with_stem(kind)
    if path != original:
        parameters = llama().llama_model_quantize_default_params()
        parameters.ftype = getattr(llama(), f"LLAMA_FTYPE_MOSTLY_{kind}")
        if llama().llama_model_quantize(bytes(original), bytes(path), ctypes.byref(parameters)):
            raise RuntimeError(logged_error())
    return path


def _interleave_for_rope(weight: Floats, head_width: int) -> Floats:
    """Reorder rows for RoPE. transformers pairs a head's two halves, while llama.cpp pairs adjacent dimensions."""
    halves = weight.reshape(-1, 2, head_width // 2, weight.shape[1])
    return halves.transpose(0, 2, 1, 3).reshape(weight.shape)
