"""The forward pass of Llama and of the families that resemble it. llama_variants.py lists their differences."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from decodecli.models.runners.contract import ModelShape
from decodecli.models.runners.fast.llama_variants import VARIANTS, uses_rope
from decodecli.models.runners.fast.model import Config, FastModel, check_config, required_sizes
from decodecli.models.runners.fast.ops import DeviceBatch, Tensor, widen
from decodecli.models.runners.fast.rope import rope_frequencies, rope_parameters, scaled_window
from decodecli.models.runners.fast.weights import Linear, Norm, Weights

_SIZES = ("vocab_size", "max_position_embeddings", "hidden_size", "intermediate_size", "num_hidden_layers")
_SHARED = (*_SIZES, "num_attention_heads", "num_key_value_heads", "head_dim", "rope_scaling", "rope_parameters")
# As in transformers, these keys are ignored by a family that does not list them among its defaults.
_OPTIONAL = ("attention_bias", "mlp_bias", "sliding_window", "use_sliding_window", "max_window_layers", "layer_types")

Layer = Callable[[Tensor], Tensor]


class _Block(NamedTuple):
    before_attention: Layer
    qkv: Layer  # Returns [rows, heads + 2 * kv_heads, head width].
    attention_out: Linear
    after_attention: Layer | None
    before_mlp: Layer
    mlp_in: Linear
    mlp_out: Linear
    after_mlp: Layer | None
    window: int | None
    rope: Layer | None  # Maps positions to cosines and sines.


class Llama(FastModel):
    def __init__(self, stated: Config, weights: Weights) -> None:
        variant = self._variant = VARIANTS[stated["model_type"]]
        check_config(stated, (*_SHARED, *_OPTIONAL, *variant.defaults), variant.allowed)
        config = self._config = {**variant.defaults, **stated}
        vocabulary, window, self._width, self._inner, layers = required_sizes(config, *_SIZES)
        self.heads, *_ = required_sizes(config, "num_attention_heads", *variant.required)
        implied = {"num_key_value_heads": self.heads, "head_dim": self._width // self.heads}
        given = {key: value for key, value in config.items() if value is not None}
        self.kv_heads, self.head_width = required_sizes(implied | given, *implied)

        self.ops = weights.ops
        self._embedding_scale = self._width**0.5 if variant.scales_embeddings else self._get("embedding_multiplier")
        self._attention_scale = self._get("attention_multiplier")
        if scalar := self._get("query_pre_attn_scalar"):
            self._attention_scale = scalar**-0.5
        self._attention_cap = self._get("attn_logit_softcapping") or 0
        self._residual_scale = self._get("residual_multiplier")
        self._is_parallel = self._get("use_parallel_residual")

        tied = bool(config["tie_word_embeddings"])
        self.shape = ModelShape(vocabulary, layers, scaled_window(config, window), tied=tied)
        table = f"{variant.names.embedding}.weight"
        self.embedding, self.head = weights.embedding_and_head(table, vocabulary, self._width, tied=tied)
        self._ropes: dict[str, Layer] = {}  # Layers with the same RoPE parameters share one function.
        self.blocks = [self._block(weights, layer) for layer in range(layers)]
        self.final_norm = self._norm(weights, variant.names.final_norm, self._width)

    def hidden_states(self, batch: DeviceBatch, caches: Sequence[Tensor]) -> Iterator[Tensor]:
        ops = self.ops
        cos_sin = {rope: rope(batch.positions) for rope in self._ropes.values()}
        metadata = {window: ops.attention_metadata(batch, window) for window in {block.window for block in self.blocks}}
        x = ops.embed(self.embedding, batch.tokens)
        if self._embedding_scale is not None:
            x = x * self._embedding_scale
        for block, cache in zip(self.blocks, caches, strict=True):
            yield x
            qkv = block.qkv(block.before_attention(x))
            if block.rope:
                ops.rotate(qkv, cos_sin[block.rope], self.heads + self.kv_heads)
            attended = ops.attend(qkv, cache, metadata[block.window], self._attention_scale, self._attention_cap)
            residual = self._add_projection(x, attended, block.attention_out, block.after_attention)
            mlp_input = block.before_mlp(x if self._is_parallel else residual)
            inner = ops.activate(self._variant.activation, block.mlp_in(mlp_input))
            x = self._add_projection(residual, inner, block.mlp_out, block.after_mlp)
        yield self.final_norm(x)

    def logits(self, x: Tensor) -> Tensor:
        logits = self.head(x)
        if divisor := self._get("logits_scaling"):
            logits = logits / divisor
        if cap := self._get("final_logit_softcapping"):
            logits = self.ops.tanh(logits / cap) * cap
        return logits

    def _add_projection(self, residual: Tensor, x: Tensor, linear: Linear, norm: Layer | None) -> Tensor:
        if norm:
            return residual + norm(linear(x))
        if self._residual_scale is not None:
            return residual + linear(x) * self._residual_scale
        return linear(x, residual=residual)

    def _get(self, key: str) -> Any:
        """The config's value, or None if this family does not use the key."""
        return self._config[key] if key in self._variant.defaults else None

    def _block(self, weights: Weights, layer: int) -> _Block:
        variant = self._variant
        names = variant.names
        prefix = f"layers.{layer}."

        def norm(name: str | None) -> Layer | None:
            return None if name is None else self._norm(weights, prefix + name, self._width)

        out_bias = bool(self._get("attention_bias"))
        mlp_bias = bool(variant.mlp_bias or self._get("mlp_bias"))
        inner = (2 * self._inner if variant.activation.endswith("glu") else self._inner) // len(names.mlp_in)
        sliding = variant.is_sliding(self._config, layer)
        return _Block(
            norm(names.before_attention) or _identity,
            self._qkv(weights, prefix),
            weights.linear({prefix + names.attention_out: self._width}, self.heads * self.head_width, bias=out_bias),
            norm(names.after_attention),
            norm(names.before_mlp) or _identity,
            weights.linear({prefix + name: inner for name in names.mlp_in}, self._width, bias=mlp_bias),
            weights.linear({prefix + names.mlp_out: self._width}, self._inner, bias=mlp_bias),
            norm(names.after_mlp),
            self._config["sliding_window"] if sliding else None,
            self._rope(sliding) if uses_rope(self._config, layer) else None,
        )

    def _qkv(self, weights: Weights, prefix: str) -> Layer:
        variant = self._variant
        names = [prefix + name for name in variant.names.qkv]
        bias = bool(variant.qkv_bias or self._get("attention_bias"))
        widths = [heads * self.head_width for heads in (self.heads, self.kv_heads, self.kv_heads)]
        outputs = dict(zip(names, widths if len(names) > 1 else [sum(widths)], strict=True))
        norm_names = [f"{prefix}self_attn.{part}_norm" for part in "qk"]
        head_width = self.head_width
        ops = self.ops

        if variant.qk_norm == "all heads":
            q, k, v = (weights.linear({name: size}, self._width, bias=bias) for name, size in outputs.items())
            q_norm, k_norm = (self._norm(weights, *pair) for pair in zip(norm_names, widths, strict=False))
            return lambda x: ops.concat([q_norm(q(x)), k_norm(k(x)), v(x)], axis=1).reshape(len(x), -1, head_width)

        if variant.interleaved_qkv:
            projection = weights.interleaved_qkv(names[0], self.heads, self._width, bias=bias)
        else:
            projection = weights.linear(outputs, self._width, bias=bias)
        head_norm: Layer = _identity
        if variant.qk_norm == "each head":
            q_weight, k_weight = (widen(weights.read(f"{name}.weight", head_width)) for name in norm_names)
            stacked = np.stack([q_weight] * self.heads + [k_weight] * self.kv_heads) + variant.norm_offset
            head_norm = Norm(ops, ops.tensor(stacked), None, self._config["rms_norm_eps"])
        return lambda x: head_norm(projection(x).reshape(len(x), -1, head_width))

    def _norm(self, weights: Weights, name: str, width: int) -> Norm:
        if epsilon := self._get("layer_norm_eps"):
            return weights.norm(name, width, epsilon, bias=True)
        return weights.norm(name, width, self._config["rms_norm_eps"], bias=False, offset=self._variant.norm_offset)

    def _rope(self, sliding: bool) -> Layer:
        parameters = rope_parameters(self._config, sliding=sliding)
        key = repr(parameters)
        if key not in self._ropes:
            self._ropes[key] = self.ops.rotary(rope_frequencies(parameters, self.head_width))
        return self._ropes[key]


def _identity(x: Tensor) -> Tensor:
    return x
