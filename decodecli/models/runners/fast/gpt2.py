"""The forward pass of GPT-2."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from decodecli.models.runners.contract import ModelShape
from decodecli.models.runners.fast.model import Allowed, Config, FastModel, check_config, required_sizes
from decodecli.models.runners.fast.ops import DeviceBatch, Tensor
from decodecli.models.runners.fast.weights import Linear, Norm, Weights

_SIZES = ("vocab_size", "n_positions", "n_embd", "n_head", "n_layer")
_KNOWN = (*_SIZES, "n_inner", "n_ctx", "layer_norm_epsilon", "tie_word_embeddings")
_ALLOWED: Allowed = {
    "activation_function": ["gelu_new", "gelu_pytorch_tanh"],
    "scale_attn_weights": [True],
    "scale_attn_by_inverse_layer_idx": [False],
    "reorder_and_upcast_attn": [False],
    "add_cross_attention": [False],
    "n_special": [0],
    "predict_special_tokens": [True],
}


class _Block(NamedTuple):
    attention_norm: Norm
    qkv: Linear
    attention_out: Linear
    mlp_norm: Norm
    up: Linear
    down: Linear


class Gpt2(FastModel):
    def __init__(self, config: Config, weights: Weights) -> None:
        check_config(config, _KNOWN, _ALLOWED)
        vocabulary, window, width, self.kv_heads, layers = required_sizes(config, *_SIZES)
        inner = config.get("n_inner") or 4 * width

        def norm(name: str) -> Norm:
            return weights.norm(name, width, config.get("layer_norm_epsilon", 1e-5), bias=True)

        def linear(name: str, inputs: int, outputs: int) -> Linear:
            return weights.linear({name: outputs}, inputs, bias=True, transposed=True)

        self.ops = weights.ops
        self.head_width = width // self.kv_heads
        tied = config.get("tie_word_embeddings", True)
        self.shape = ModelShape(vocabulary, layers, window, tied=tied)
        self.embedding, self.head = weights.embedding_and_head("wte.weight", vocabulary, width, tied=tied)
        self.positions = self.ops.matrix(weights.read("wpe.weight", window, width))
        self.blocks = [
            _Block(
                norm(f"h.{layer}.ln_1"),
                linear(f"h.{layer}.attn.c_attn", width, 3 * width),
                linear(f"h.{layer}.attn.c_proj", width, width),
                norm(f"h.{layer}.ln_2"),
                linear(f"h.{layer}.mlp.c_fc", width, inner),
                linear(f"h.{layer}.mlp.c_proj", inner, width),
            )
            for layer in range(layers)
        ]
        self.final_norm = norm("ln_f")

    def hidden_states(self, batch: DeviceBatch, caches: Sequence[Tensor]) -> Iterator[Tensor]:
        ops = self.ops
        metadata = ops.attention_metadata(batch)
        x = ops.embed(self.embedding, batch.tokens) + ops.embed(self.positions, batch.positions)
        for block, cache in zip(self.blocks, caches, strict=True):
            yield x
            qkv = block.qkv(block.attention_norm(x)).reshape(len(x), -1, self.head_width)
            x = block.attention_out(ops.attend(qkv, cache, metadata), residual=x)
            x = block.down(ops.activate("gelu", block.up(block.mlp_norm(x))), residual=x)
        yield self.final_norm(x)
