"""The forward pass of T5, including version 1.1, on which Flan-T5 is built.

Each token of the encoder's input takes a slot in the KV cache, which holds its cross-attention keys and values.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from decodecli.models.arrays import Ints
from decodecli.models.runners.contract import ModelShape
from decodecli.models.runners.fast.model import Allowed, Config, FastModel, check_config, required_sizes
from decodecli.models.runners.fast.ops import DeviceBatch, Tensor, widen
from decodecli.models.runners.fast.weights import Linear, Norm, Unsupported, Weights

_BUCKETS = 32
_REACH = 128  # All greater distances share one bucket of the relative position bias.

_SIZES = ("vocab_size", "d_model", "d_kv", "d_ff", "num_heads", "num_layers")
_KNOWN = (*_SIZES, "num_decoder_layers", "layer_norm_epsilon", "tie_word_embeddings", "scale_decoder_outputs")
_UNUSED = ("n_positions", "dropout_rate", "initializer_factor")
_ALLOWED: Allowed = {
    "feed_forward_proj": ["relu", "gated-gelu"],
    "relative_attention_num_buckets": [_BUCKETS],
    "relative_attention_max_distance": [_REACH],
    "is_encoder_decoder": [True],
    "is_decoder": [False],
    "tokenizer_class": [None, "T5Tokenizer", "ByT5Tokenizer"],
}


class _Attention(NamedTuple):
    norm: Norm
    projection: Linear  # Gives queries, keys and values, or only queries for cross-attention.
    out: Linear


class _Block(NamedTuple):
    attention: _Attention
    cross: _Attention | None
    mlp_norm: Norm
    mlp_in: Linear
    mlp_out: Linear


class _Stack(NamedTuple):
    blocks: list[_Block]
    relative: Tensor  # [heads, 2 * reach + 1]: the relative position bias, which all layers share.
    final_norm: Norm


class T5(FastModel):
    def __init__(self, config: Config, weights: Weights) -> None:
        self._is_gated = config.get("feed_forward_proj") == "gated-gelu"
        activation = "gelu_new" if self._is_gated else "relu"
        implied: Allowed = {"is_gated_act": [self._is_gated], "dense_act_fn": [activation]}
        check_config(config, (*_KNOWN, *_UNUSED), _ALLOWED | implied)
        vocabulary, self._width, self.head_width, self._inner, heads, encoder_layers = required_sizes(config, *_SIZES)
        self.kv_heads = heads
        layers = encoder_layers
        if config.get("num_decoder_layers") is not None:
            [layers] = required_sizes(config, "num_decoder_layers")
        self._epsilon = config.get("layer_norm_epsilon", 1e-6)
        tied = config.get("tie_word_embeddings") is not False
        self._scales_output = config.get("scale_decoder_outputs", tied)

        self.ops = weights.ops
        self.shape = ModelShape(vocabulary, layers, None, encoder_decoder=True, pair_bytes=12 * heads, tied=tied)
        copies = ("encoder.embed_tokens.weight", "decoder.embed_tokens.weight")
        if not weights.are_copies("shared.weight", copies, vocabulary, self._width):
            raise Unsupported("its encoder and decoder do not share one table of embeddings")
        # Whatever the config says, transformers ties T5's LM head unless the checkpoint has separate weights for it.
        self.embedding, self.head = weights.embedding_and_head("shared.weight", vocabulary, self._width, tied=True)
        self._encoder = self._stack(weights, "encoder", encoder_layers)
        self._decoder = self._stack(weights, "decoder", layers)
        self._cross_kv = [
            self._projection(weights, f"decoder.block.{layer}.layer.1.EncDecAttention", "kv") for layer in range(layers)
        ]

    def encode(self, batch: DeviceBatch, caches: Sequence[Tensor]) -> None:
        metadata = self.ops.attention_metadata(batch, relative=self._encoder.relative)
        x = self.ops.embed(self.embedding, batch.tokens)
        for block in self._encoder.blocks:
            # An encoder layer's keys are not needed afterwards, so every layer uses the first cache as scratch space.
            x = self._attend(x, block.attention, caches[0], metadata)
            x = self._mlp(x, block)
        x = self._encoder.final_norm(x)
        for projection, cache in zip(self._cross_kv, caches, strict=True):
            self.ops.write_kv(projection(x).reshape(len(x), -1, self.head_width), cache, batch.slot_mapping)

    def hidden_states(self, batch: DeviceBatch, caches: Sequence[Tensor]) -> Iterator[Tensor]:
        metadata = self.ops.attention_metadata(batch, relative=self._decoder.relative)
        cross_metadata = self.ops.cross_attention_metadata(batch)
        x = self.ops.embed(self.embedding, batch.tokens)
        for block, cache in zip(self._decoder.blocks, caches, strict=True):
            yield x
            assert block.cross
            x = self._attend(x, block.attention, cache, metadata)
            x = self._attend(x, block.cross, cache, cross_metadata)
            x = self._mlp(x, block)
        yield self._decoder.final_norm(x)

    def logits(self, x: Tensor) -> Tensor:
        return self.head(x * self._width**-0.5 if self._scales_output else x)

    def _attend(self, x: Tensor, attention: _Attention, cache: Tensor, metadata: Any) -> Tensor:
        heads = attention.projection(attention.norm(x)).reshape(len(x), -1, self.head_width)
        return attention.out(self.ops.attend(heads, cache, metadata, scale=1), residual=x)

    def _mlp(self, x: Tensor, block: _Block) -> Tensor:
        inner = self.ops.activate("geglu" if self._is_gated else "relu", block.mlp_in(block.mlp_norm(x)))
        return block.mlp_out(inner, residual=x)

    def _stack(self, weights: Weights, side: str, layers: int) -> _Stack:
        is_decoder = side == "decoder"
        blocks = [self._block(weights, f"{side}.block.{layer}.layer", is_decoder=is_decoder) for layer in range(layers)]
        name = f"{side}.block.0.layer.0.SelfAttention.relative_attention_bias.weight"
        by_bucket = widen(weights.read(name, _BUCKETS, self.kv_heads))
        relative = self.ops.tensor(by_bucket[relative_buckets(bidirectional=not is_decoder)].T)
        return _Stack(blocks, relative, self._norm(weights, f"{side}.final_layer_norm"))

    def _block(self, weights: Weights, prefix: str, *, is_decoder: bool) -> _Block:
        mlp = f"{prefix}.{2 if is_decoder else 1}"
        names_in = ("wi_0", "wi_1") if self._is_gated else ("wi",)
        return _Block(
            self._attention(weights, f"{prefix}.0", "SelfAttention", "qkv"),
            self._attention(weights, f"{prefix}.1", "EncDecAttention", "q") if is_decoder else None,
            self._norm(weights, f"{mlp}.layer_norm"),
            weights.linear({f"{mlp}.DenseReluDense.{name}": self._inner for name in names_in}, self._width, bias=False),
            weights.linear({f"{mlp}.DenseReluDense.wo": self._width}, self._inner, bias=False),
        )

    def _attention(self, weights: Weights, prefix: str, name: str, parts: str) -> _Attention:
        return _Attention(
            self._norm(weights, f"{prefix}.layer_norm"),
            self._projection(weights, f"{prefix}.{name}", parts),
            weights.linear({f"{prefix}.{name}.o": self._width}, self.kv_heads * self.head_width, bias=False),
        )

    def _projection(self, weights: Weights, prefix: str, parts: str) -> Linear:
        outputs = {f"{prefix}.{part}": self.kv_heads * self.head_width for part in parts}
        return weights.linear(outputs, self._width, bias=False)

    def _norm(self, weights: Weights, name: str) -> Norm:
        return weights.norm(name, self._width, self._epsilon, bias=False)


def relative_buckets(*, bidirectional: bool) -> Ints:
    """The bucket of each key position from -_REACH to _REACH around a query. An encoder has half for each side."""
    count = _BUCKETS // 2 if bidirectional else _BUCKETS
    behind = [_bucket(distance, count) for distance in range(_REACH, -1, -1)]
    ahead = [count + _bucket(distance, count) if bidirectional else 0 for distance in range(1, _REACH + 1)]
    return np.array(behind + ahead)


def _bucket(distance: int, count: int) -> int:
    """Each short distance has its own bucket, and longer distances share logarithmically spaced buckets."""
    near = count // 2
    if distance < near:
        return distance
    share = math.log2(distance / near) / math.log2(_REACH / near)
    return min(near + int(share * (count - near)), count - 1)
