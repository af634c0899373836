"""T5 and its version 1.1, on which Flan-T5 is built.

A source's token takes a slot like any other, and each layer's cache holds its cross-attention keys and values there.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from decodecli.models.arrays import Ints
from decodecli.models.runners.contract import ModelShape
from decodecli.models.runners.fast.family import Family, check_config, sizes
from decodecli.models.runners.fast.ops import Sent, Tensor, widen
from decodecli.models.runners.fast.weights import Linear, Norm, Unsupported, Weights

_BUCKETS = 32
_REACH = 128  # All greater distances share a bucket.

_SIZES = ("vocab_size", "d_model", "d_kv", "d_ff", "num_heads", "num_layers")
_READ = (*_SIZES, "num_decoder_layers", "layer_norm_epsilon", "tie_word_embeddings", "scale_decoder_outputs")
_IDLE = ("n_positions", "dropout_rate", "initializer_factor")
_ONLY: dict[str, list[Any]] = {
    "feed_forward_proj": ["relu", "gated-gelu"],
    "relative_attention_num_buckets": [_BUCKETS],
    "relative_attention_max_distance": [_REACH],
    "is_encoder_decoder": [True],
    "is_decoder": [False],
    "tokenizer_class": [None, "T5Tokenizer", "ByT5Tokenizer"],
}


class _Attention(NamedTuple):
    norm: Norm
    product: Linear  # Queries, keys and values; for cross-attention, queries alone.
    out: Linear


class _Block(NamedTuple):
    attention: _Attention
    cross: _Attention | None
    mlp_norm: Norm
    mlp_in: Linear
    mlp_out: Linear


class _Stack(NamedTuple):
    blocks: list[_Block]
    relative: Tensor  # [heads, 2 reach + 1]: the bias by distance, which all its layers share.
    final_norm: Norm


class T5(Family):
    def __init__(self, config: Mapping[str, Any], weights: Weights) -> None:
        self._is_gated = config.get("feed_forward_proj") == "gated-gelu"
        activation = "gelu_new" if self._is_gated else "relu"
        implied: dict[str, list[Any]] = {"is_gated_act": [self._is_gated], "dense_act_fn": [activation]}
        check_config(config, (*_READ, *_IDLE), _ONLY | implied)
        vocabulary, self._width, self.head_width, self._inner, self.kv_heads, encoder_layers = sizes(config, *_SIZES)
        layers = encoder_layers if config.get("num_decoder_layers") is None else sizes(config, "num_decoder_layers")[0]
        self._epsilon = config.get("layer_norm_epsilon", 1e-6)
        tied = config.get("tie_word_embeddings") is not False
        self._scales_output = config.get("scale_decoder_outputs", tied)

        self.ops = weights.ops
        self.shape = ModelShape(
            vocabulary, layers, None, encoder_decoder=True, pair_bytes=12 * self.kv_heads, tied=tied
        )
        copies = ("encoder.embed_tokens.weight", "decoder.embed_tokens.weight")
        if not weights.are_copies("shared.weight", copies, vocabulary, self._width):
            raise Unsupported("its encoder and decoder do not share one table of embeddings")
        # Whatever the config says, transformers ties a T5's head unless the checkpoint has one of its own.
        self.tokens, self.head = weights.embedding_and_head("shared.weight", vocabulary, self._width, tied=True)
        self._encoder = self._stack(weights, "encoder", encoder_layers)
        self._decoder = self._stack(weights, "decoder", layers)
        self._cross_kv = [
            self._projection(weights, f"decoder.block.{layer}.layer.1.EncDecAttention", "kv") for layer in range(layers)
        ]

    def encode(self, rows: Sent, caches: Sequence[Tensor]) -> None:
        visibility = self.ops.visibility(rows, relative=self._encoder.relative)
        x = self.ops.embed(self.tokens, rows.tokens)
        for block in self._encoder.blocks:
            # No layer's keys outlive it, so each borrows the sources' slots in the first cache.
            x = self._attended(x, block.attention, caches[0], visibility)
            x = self._through_mlp(x, block)
        x = self._encoder.final_norm(x)
        for product, cache in zip(self._cross_kv, caches, strict=True):
            self.ops.keep(product(x).reshape(len(x), -1, self.head_width), cache, rows.own)

    def hidden_states(self, rows: Sent, caches: Sequence[Tensor]) -> Iterator[Tensor]:
        visibility = self.ops.visibility(rows, relative=self._decoder.relative)
        across = self.ops.cross_visibility(rows)
        x = self.ops.embed(self.tokens, rows.tokens)
        for block, cache in zip(self._decoder.blocks, caches, strict=True):
            yield x
            assert block.cross
            x = self._attended(x, block.attention, cache, visibility)
            x = self._attended(x, block.cross, cache, across)
            x = self._through_mlp(x, block)
        yield self._decoder.final_norm(x)

    def logits(self, x: Tensor) -> Tensor:
        return self.head(x * self._width**-0.5 if self._scales_output else x)

    def _attended(self, x: Tensor, attention: _Attention, cache: Tensor, visibility: Any) -> Tensor:
        heads = attention.product(attention.norm(x)).reshape(len(x), -1, self.head_width)
        return attention.out(self.ops.attend(heads, cache, visibility, scale=1), residual=x)

    def _through_mlp(self, x: Tensor, block: _Block) -> Tensor:
        activation = self.ops.geglu if self._is_gated else self.ops.relu
        return block.mlp_out(activation(block.mlp_in(block.mlp_norm(x))), residual=x)

    def _stack(self, weights: Weights, side: str, layers: int) -> _Stack:
        is_decoder = side == "decoder"
        blocks = [self._block(weights, f"{side}.block.{layer}.layer", crosses=is_decoder) for layer in range(layers)]
        name = f"{side}.block.0.layer.0.SelfAttention.relative_attention_bias.weight"
        by_bucket = widen(weights.read(name, _BUCKETS, self.kv_heads))
        relative = self.ops.tensor(by_bucket[buckets(looks_ahead=not is_decoder)].T)
        return _Stack(blocks, relative, self._norm(weights, f"{side}.final_layer_norm"))

    def _block(self, weights: Weights, start: str, *, crosses: bool) -> _Block:
        mlp = f"{start}.{2 if crosses else 1}"
        inward = ("wi_0", "wi_1") if self._is_gated else ("wi",)
        return _Block(
            self._attention(weights, f"{start}.0", "SelfAttention", "qkv"),
            self._attention(weights, f"{start}.1", "EncDecAttention", "q") if crosses else None,
            self._norm(weights, f"{mlp}.layer_norm"),
            weights.linear({f"{mlp}.DenseReluDense.{name}": self._inner for name in inward}, self._width, bias=False),
            weights.linear({f"{mlp}.DenseReluDense.wo": self._width}, self._inner, bias=False),
        )

    def _attention(self, weights: Weights, start: str, name: str, parts: str) -> _Attention:
        return _Attention(
            self._norm(weights, f"{start}.layer_norm"),
            self._projection(weights, f"{start}.{name}", parts),
            weights.linear({f"{start}.{name}.o": self._width}, self.kv_heads * self.head_width, bias=False),
        )

    def _projection(self, weights: Weights, start: str, parts: str) -> Linear:
        outputs = {f"{start}.{part}": self.kv_heads * self.head_width for part in parts}
        return weights.linear(outputs, self._width, bias=False)

    def _norm(self, weights: Weights, name: str) -> Norm:
        return weights.norm(name, self._width, self._epsilon, bias=False)


def buckets(*, looks_ahead: bool) -> Ints:
    """The bucket of each position from `_REACH` behind a query to as far ahead. An encoder gives each side half."""
    count = _BUCKETS // 2 if looks_ahead else _BUCKETS
    behind = [_bucket(distance, count) for distance in range(_REACH, -1, -1)]
    ahead = [count + _bucket(distance, count) if looks_ahead else 0 for distance in range(1, _REACH + 1)]
    return np.array(behind + ahead)


def _bucket(distance: int, count: int) -> int:
    """Near distances have one each, and the rest are spaced evenly in their logarithm."""
    near = count // 2
    if distance < near:
        return distance
    share = math.log2(distance / near) / math.log2(_REACH / near)
    return min(near + int(share * (count - near)), count - 1)
