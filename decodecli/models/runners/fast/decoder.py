"""The forward pass of every rotary family. `families.py` says how they differ."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from decodecli.models.runners.contract import ModelShape
from decodecli.models.runners.fast.families import TRAITS, is_rotated, rope_parameters
from decodecli.models.runners.fast.family import Family, check_config, sizes
from decodecli.models.runners.fast.ops import Sent, Tensor, widen
from decodecli.models.runners.fast.rope import rope_frequencies
from decodecli.models.runners.fast.weights import Linear, Norm, Weights
from decodecli.models.window import stretched_window

_SIZES = ("vocab_size", "max_position_embeddings", "hidden_size", "intermediate_size", "num_hidden_layers")
_SHARED = (*_SIZES, "num_attention_heads", "num_key_value_heads", "head_dim", "rope_scaling", "rope_parameters")
# transformers passes over these in a family that does not list them, and so do we.
_IDLE = ("attention_bias", "mlp_bias", "sliding_window", "use_sliding_window", "max_window_layers", "layer_types")

Layer = Callable[[Tensor], Tensor]


class _Block(NamedTuple):
    before_attention: Layer
    qkv: Layer  # To [rows, heads + 2 kv_heads, head width].
    attention_out: Linear
    after_attention: Layer | None
    before_mlp: Layer
    mlp_in: Linear
    mlp_out: Linear
    after_mlp: Layer | None
    window: int | None
    rope: Layer | None  # From positions to turns.


class Decoder(Family):
    def __init__(self, stated: Mapping[str, Any], weights: Weights) -> None:
        traits = self._traits = TRAITS[stated["model_type"]]
        check_config(stated, (*_SHARED, *_IDLE, *traits.keys), traits.only)
        config = self._config = {**traits.keys, **stated}
        vocabulary, window, self._width, self._inner, layers = sizes(config, *_SIZES)
        [self.heads] = sizes(config, "num_attention_heads")
        sizes(config, *traits.must_state)
        implied = {"num_key_value_heads": self.heads, "head_dim": self._width // self.heads}
        given = {key: value for key, value in config.items() if value is not None}
        self.kv_heads, self.head_width = sizes(implied | given, *implied)

        self.ops = weights.ops
        self._activation: Layer = getattr(self.ops, traits.activation)
        self._embedding_scale = self._width**0.5 if traits.scales_embeddings else self._own("embedding_multiplier")
        self._attention_scale = self._own("attention_multiplier")
        if scalar := self._own("query_pre_attn_scalar"):
            self._attention_scale = scalar**-0.5
        self._attention_cap = self._own("attn_logit_softcapping")
        self._residual_scale = self._own("residual_multiplier")
        self._is_parallel = self._own("use_parallel_residual")

        tied = bool(config["tie_word_embeddings"])
        self.shape = ModelShape(vocabulary, layers, stretched_window(config, window), tied=tied)
        table = f"{traits.names.embedding}.weight"
        self.tokens, self.head = weights.embedding_and_head(table, vocabulary, self._width, tied=tied)
        self._ropes: dict[str, Layer] = {}  # Layers with the same parameters share one.
        self.blocks = [self._block(weights, layer) for layer in range(layers)]
        self.final_norm = self._norm(weights, traits.names.final_norm, self._width)

    def hidden_states(self, rows: Sent, caches: Sequence[Tensor]) -> Iterator[Tensor]:
        ops = self.ops
        turns = {rope: rope(rows.positions) for rope in self._ropes.values()}
        visibility = {window: ops.visibility(rows, window) for window in {block.window for block in self.blocks}}
        x = ops.embed(self.tokens, rows.tokens)
        if self._embedding_scale is not None:
            x = x * self._embedding_scale
        for block, cache in zip(self.blocks, caches, strict=True):
            yield x
            qkv = block.qkv(block.before_attention(x))
            if block.rope:
                ops.rotate(qkv, turns[block.rope], self.heads + self.kv_heads)
            attended = ops.attend(qkv, cache, visibility[block.window], self._attention_scale, self._attention_cap)
            with_attention = self._added(x, attended, block.attention_out, block.after_attention)
            inner = block.mlp_in(block.before_mlp(x if self._is_parallel else with_attention))
            x = self._added(with_attention, self._activation(inner), block.mlp_out, block.after_mlp)
        yield self.final_norm(x)

    def logits(self, x: Tensor) -> Tensor:
        logits = self.head(x)
        if divisor := self._own("logits_scaling"):
            logits = logits / divisor
        if cap := self._own("final_logit_softcapping"):
            logits = self.ops.tanh(logits / cap) * cap
        return logits

    def _added(self, residual: Tensor, x: Tensor, linear: Linear, norm: Layer | None) -> Tensor:
        if norm:
            return residual + norm(linear(x))
        if self._residual_scale is not None:
            return residual + linear(x) * self._residual_scale
        return linear(x, residual=residual)

    def _own(self, key: str) -> Any:
        """None for a key that this family does not read."""
        return self._config[key] if key in self._traits.keys else None

    def _block(self, weights: Weights, layer: int) -> _Block:
        names = self._traits.names
        start = f"layers.{layer}."

        def norm(name: str | None) -> Layer | None:
            return None if name is None else self._norm(weights, start + name, self._width)

        is_gated = self._traits.activation.endswith("glu")
        mlp_bias = bool(self._traits.mlp_bias or self._own("mlp_bias"))
        inner = (2 * self._inner if is_gated else self._inner) // len(names.mlp_in)
        attended = self.heads * self.head_width
        slides = self._traits.slides(self._config, layer)
        return _Block(
            norm(names.before_attention) or _unchanged,
            self._qkv(weights, start),
            weights.linear(
                {start + names.attention_out: self._width}, attended, bias=bool(self._own("attention_bias"))
            ),
            norm(names.after_attention),
            norm(names.before_mlp) or _unchanged,
            weights.linear({start + name: inner for name in names.mlp_in}, self._width, bias=mlp_bias),
            weights.linear({start + names.mlp_out: self._width}, self._inner, bias=mlp_bias),
            norm(names.after_mlp),
            self._config["sliding_window"] if slides else None,
            self._rope(slides) if is_rotated(self._config, layer) else None,
        )

    def _qkv(self, weights: Weights, start: str) -> Layer:
        traits = self._traits
        names = [start + name for name in traits.names.qkv]
        bias = bool(traits.qkv_bias or self._own("attention_bias"))
        widths = [heads * self.head_width for heads in (self.heads, self.kv_heads, self.kv_heads)]
        outputs = dict(zip(names, widths if len(names) > 1 else [sum(widths)], strict=True))
        norm_names = [f"{start}self_attn.{part}_norm" for part in "qk"]
        head_width = self.head_width
        ops = self.ops

        if traits.qk_norm == "all heads":
            query, key, value = (weights.linear({name: size}, self._width, bias=bias) for name, size in outputs.items())
            query_norm, key_norm = (self._norm(weights, *pair) for pair in zip(norm_names, widths, strict=False))
            return lambda x: ops.join([query_norm(query(x)), key_norm(key(x)), value(x)]).reshape(
                len(x), -1, head_width
            )

        if traits.qkv_by_head:
            product = weights.qkv_by_head(names[0], self.heads, self._width, bias=bias)
        else:
            product = weights.linear(outputs, self._width, bias=bias)
        head_norm: Layer = _unchanged
        if traits.qk_norm == "each head":
            for_query, for_key = (widen(weights.read(f"{name}.weight", head_width)) for name in norm_names)
            stacked = np.stack([for_query] * self.heads + [for_key] * self.kv_heads) + traits.norm_offset
            head_norm = Norm(ops, ops.tensor(stacked), None, self._config["rms_norm_eps"])
        return lambda x: head_norm(product(x).reshape(len(x), -1, head_width))

    def _norm(self, weights: Weights, name: str, width: int) -> Norm:
        if epsilon := self._own("layer_norm_eps"):
            return weights.norm(name, width, epsilon, bias=True)
        return weights.norm(name, width, self._config["rms_norm_eps"], bias=False, offset=self._traits.norm_offset)

    def _rope(self, slides: bool) -> Layer:
        parameters = rope_parameters(self._config, slides=slides)
        kind = repr(parameters)
        if kind not in self._ropes:
            self._ropes[kind] = self.ops.rotary(rope_frequencies(parameters, self.head_width))
        return self._ropes[kind]


def _unchanged(x: Tensor) -> Tensor:
    return x
