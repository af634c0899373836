"""Llama and the families that differ from it in details: SmolLM, Mistral, Qwen2 and Qwen3."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from decodecli.models.runners.contract import ModelShape
from decodecli.models.runners.fast.family import check_config, sizes
from decodecli.models.runners.fast.ops import Rows, Tensor, widen
from decodecli.models.runners.fast.rope import Rope
from decodecli.models.runners.fast.weights import Linear, Norm, Unsupported, Weights
from decodecli.models.window import stretched_window

_SIZES = ("vocab_size", "max_position_embeddings", "hidden_size", "intermediate_size", "num_hidden_layers")
_READ = (
    *_SIZES,
    *("num_attention_heads", "num_key_value_heads", "head_dim", "rms_norm_eps", "tie_word_embeddings"),
    *("attention_bias", "mlp_bias", "rope_theta", "rope_scaling", "rope_parameters"),
    *("sliding_window", "use_sliding_window", "max_window_layers", "layer_types"),
)
_ONLY: dict[str, list[Any]] = {
    "hidden_act": ["silu"],
    "pretraining_tp": [1],
    "is_llama_config": [True],
    "rope_interleaved": [False],
    "use_mrope": [False],
}


class _Block(NamedTuple):
    attention_norm: Norm
    qkv: Linear
    head_norm: Norm | None
    attention_out: Linear
    mlp_norm: Norm
    gate_and_up: Linear
    down: Linear


class Llama:
    def __init__(self, config: Mapping[str, Any], weights: Weights) -> None:
        check_config(config, _READ, _ONLY)
        kind = config["model_type"]
        vocabulary, window, width, inner, layers = sizes(config, *_SIZES)
        [heads] = sizes(config, "num_attention_heads")
        implied = {"num_key_value_heads": heads} if kind == "llama" else {}
        implied |= {} if kind == "qwen3" else {"head_dim": width // heads}
        stated = {key: value for key, value in config.items() if value is not None}
        self.kv_heads, self.head_width = sizes(implied | stated, "num_key_value_heads", "head_dim")
        self.ops = weights.ops
        self.heads = heads
        self.rope = Rope(config, self.head_width)
        tied = config.get("tie_word_embeddings", False)
        self.shape = ModelShape(vocabulary, layers, stretched_window(config, window), tied=tied)
        self.windows = _windows(config, layers)

        epsilon = config.get("rms_norm_eps", 1e-6)
        attention_bias = kind in ("llama", "qwen3") and config.get("attention_bias", False)
        mlp_bias = kind == "llama" and config.get("mlp_bias", False)
        queries = heads * self.head_width
        keys = self.kv_heads * self.head_width

        def block(name: str) -> _Block:
            attention = f"{name}.self_attn"
            mlp = f"{name}.mlp"
            qkv = {f"{attention}.q_proj": queries, f"{attention}.k_proj": keys, f"{attention}.v_proj": keys}
            return _Block(
                weights.norm(f"{name}.input_layernorm", width, epsilon, bias=False),
                weights.linear(qkv, width, bias=attention_bias or kind == "qwen2"),
                self._head_norm(weights, attention, epsilon) if kind == "qwen3" else None,
                weights.linear({f"{attention}.o_proj": width}, queries, bias=attention_bias),
                weights.norm(f"{name}.post_attention_layernorm", width, epsilon, bias=False),
                weights.linear({f"{mlp}.gate_proj": inner, f"{mlp}.up_proj": inner}, width, bias=mlp_bias),
                weights.linear({f"{mlp}.down_proj": width}, inner, bias=mlp_bias),
            )

        self.tokens, self.head = weights.embedding_and_head("embed_tokens.weight", vocabulary, width, tied=tied)
        self.blocks = [block(f"layers.{layer}") for layer in range(layers)]
        self.final_norm = weights.norm("norm", width, epsilon, bias=False)

    def hidden_states(self, rows: Rows, caches: Sequence[Tensor]) -> Iterator[Tensor]:
        ops = self.ops
        turns = ops.tensor(self.rope.turns(rows.positions))
        visibility = {window: ops.visibility(rows, window) for window in set(self.windows)}
        x = ops.embed(self.tokens, rows.tokens)
        for block, cache, window in zip(self.blocks, caches, self.windows, strict=True):
            yield x
            qkv = block.qkv(block.attention_norm(x)).reshape(len(x), -1, self.head_width)
            if block.head_norm:
                qkv = block.head_norm(qkv)
            ops.rotate(qkv, turns, self.heads + self.kv_heads)
            x = block.attention_out(ops.attend(qkv, cache, visibility[window]), residual=x)
            x = block.down(ops.swiglu(block.gate_and_up(block.mlp_norm(x))), residual=x)
        yield self.final_norm(x)

    def _head_norm(self, weights: Weights, attention: str, epsilon: float) -> Norm:
        query, key = (widen(weights.read(f"{attention}.{part}_norm.weight", self.head_width)) for part in "qk")
        return Norm(self.ops, self.ops.tensor(np.stack([query] * self.heads + [key] * self.kv_heads)), None, epsilon)


def _windows(config: Mapping[str, Any], layers: int) -> list[int | None]:
    """How far back each layer sees. The defaults are transformers'."""
    kind = config["model_type"]
    window = config.get("sliding_window", 4096)
    types = config.get("layer_types")
    if kind == "llama" and (types or config.get("sliding_window")):
        raise Unsupported("its config gives a Llama sliding layers")
    if kind == "mistral" and types:
        raise Unsupported("its config gives a Mistral mixed layers")
    if set(types or ()) - {"full_attention", "sliding_attention"}:
        raise Unsupported("its config has unrecognised layer_types")
    if kind == "mistral":
        return [window] * layers
    if not config.get("use_sliding_window"):
        return [None] * layers
    first = config.get("max_window_layers", 28)
    sliding = [one == "sliding_attention" for one in types] if types else [layer >= first for layer in range(layers)]
    return [window if slides else None for slides in sliding]
