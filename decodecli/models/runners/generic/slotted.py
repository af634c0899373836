"""The generic runner for attention models, whose sequences share the KV cache slots of their common prefixes."""

import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from transformers import DynamicCache, EncoderDecoderCache

from decodecli.errors import PoolFull
from decodecli.models.runners.contract import ForwardInput, ForwardOutput, Resumes
from decodecli.models.runners.generic import kv_cache
from decodecli.models.runners.generic.kernel_attention import SlotView
from decodecli.models.runners.generic.kv_cache import PAD_READ_SLOT, PAD_WRITE_SLOT
from decodecli.models.runners.generic.runner import GenericRunner, new_tokens
from decodecli.models.runners.generic.wrapper import ModelWrapper, pad_rows
from decodecli.models.runners.slots import EncoderState, KVSlotPool, Slot
from decodecli.models.runners.transfer import upload

_MAX_TOKENS = 2048  # This limit on one call, padding included, bounds the memory of activations.
_MAX_PADDING = 128


class PaddedBatch(NamedTuple):
    ids: torch.Tensor  # [rows, new]
    mask: torch.Tensor | None  # [rows, past + new], or None if no row is padded, which allows faster attention kernels.
    positions: torch.Tensor  # [rows, new]
    access: kv_cache.SlotAccess
    slots: Sequence[list[Slot]]  # Each row's slots for its new tokens.
    encoders: Sequence[EncoderState | None]


class SlotCacheRunner(GenericRunner):
    caching = "shared cache"
    resumes: ClassVar[Resumes] = "anywhere"

    def __init__(self, model: ModelWrapper, *, pads: bool) -> None:
        super().__init__(model)
        self.pads = pads  # Whether sequences of different lengths may share a call.
        self.drawback = None if pads else "only sequences of equal length can share a forward pass"
        self.pool = KVSlotPool(self.shape.token_bytes, kv_cache.RESERVED_SLOTS)
        # An encoder-decoder's config may give the encoder's number of layers as the model's.
        config = model.module.config
        self._layers = self.shape.layers if model.encoder_decoder else len(DynamicCache(config=config).layers)
        self._store = kv_cache.SlotStore()
        self._cross = kv_cache.CrossAttentionCache(model)

    def batch_key(self, seq: ForwardInput) -> Hashable:
        if self.pads:
            return seq.state is None
        return seq.state is None, _past_length(seq), len(seq.tokens)

    def batches(self, inputs: Sequence[ForwardInput]) -> Iterator[list[ForwardInput]]:
        for batch in super().batches(inputs):
            yield from _split_by_length(batch)

    def pad_batch(self, batch: Sequence[ForwardInput]) -> PaddedBatch:
        """Allocate slots for the new tokens, and upload all that the model needs."""
        encoders = [self._cross.pool.encoder_state(seq) for seq in batch]
        slots, paths = zip(*map(self.pool.extend, batch, encoders), strict=True)
        if self.pool.bytes_in_use + self._cross.pool.bytes_in_use > (self.shape.pool_bytes or math.inf):
            raise PoolFull

        # Paths are padded on the left, with no gap inside them, so that relative positions are preserved.
        read = pad_rows(paths, PAD_READ_SLOT, "left")  # [rows, past + new]
        # A row with fewer new tokens has padding in columns that belong to its prefix, and must not overwrite them.
        write = pad_rows([[slot.index for slot in states] for states in slots], PAD_WRITE_SLOT, "left")  # [rows, new]
        real = (read != PAD_READ_SLOT).astype(np.int64)
        offsets = np.maximum(real.cumsum(axis=1) - 1, 0)[:, -write.shape[1] :]
        tokens = pad_rows([seq.tokens for seq in batch], 0, "left")
        ids, reads, writes, mask, positions = upload([tokens, read, write, real, offsets], self.model.module.device)
        access = kv_cache.SlotAccess(SlotView(reads), writes, int(read.max()) + 1)
        return PaddedBatch(ids, None if real.all() else mask, positions, access, slots, encoders)

    def run_batch(self, batch: Sequence[ForwardInput]) -> list[ForwardOutput]:
        ids, mask, positions, access, slots, encoders = self.pad_batch(batch)
        cache = self._store.as_cache(self._layers, access)
        encoded = source_mask = None
        if self.model.encoder_decoder:
            prepare = self._cross.encode if batch[0].source else self._cross.lookup
            encoded, source_mask, cross_cache = prepare([encoder for encoder in encoders if encoder])
            cache = EncoderDecoderCache(cache, cross_cache)
        result = self.model.call(ids, batch, encoded, source_mask, cache=cache, mask=mask, positions=positions)
        outputs = self.model.split_result(result, batch, slots)
        if not batch[0].source:
            return outputs
        return [replace(output, encoded=encoder) for output, encoder in zip(outputs, encoders, strict=True)]


def longrope_threshold(config: Any) -> int | None:
    """The length beyond which LongRoPE, as in Phi-3, changes the frequencies of every position in the batch."""
    rope = getattr(config, "rope_parameters", None) or {}
    return rope.get("original_max_position_embeddings") if rope.get("rope_type") == "longrope" else None


class LongRopeRunner(SlotCacheRunner):
    """Cached keys become stale at the LongRoPE threshold, so a sequence that crosses it is prefilled again."""

    def __init__(self, model: ModelWrapper, threshold: int) -> None:
        super().__init__(model, pads=False)
        self._threshold = threshold

    def forward(self, inputs: Sequence[ForwardInput]) -> list[ForwardOutput]:
        not_crossing = [seq for seq in inputs if not 0 <= self._threshold - _past_length(seq) < len(seq.tokens)]
        outputs = dict(zip(not_crossing, super().forward(not_crossing), strict=True)) if not_crossing else {}
        return [outputs.get(seq) or self._cross_threshold(seq) for seq in inputs]

    def _cross_threshold(self, seq: ForwardInput) -> ForwardOutput:
        """Give each position the values that it would have had if the tokens had been decoded one at a time."""
        late = _past_length(seq) + len(seq.tokens) - self._threshold
        early = self._run_early_tokens(seq, late)

        prefix = [slot.token for slot in seq.state.lineage()] if seq.state else []
        logits_at = tuple(offset for offset in seq.logits_at if offset >= -late)
        [whole] = super().forward([replace(seq, tokens=(*prefix, *seq.tokens), state=None, logits_at=logits_at)])
        first: Any = whole.states[-late]
        first.size *= first.length  # This state alone keeps the second copy of the prefix alive.

        hidden = {
            layer: np.concatenate([early.hidden.get(layer, states[:0]), states[-late:]])
            for layer, states in whole.hidden.items()
        }
        return ForwardOutput([*early.states, *whole.states[-late:]], [*early.logits, *whole.logits], hidden)

    def _run_early_tokens(self, seq: ForwardInput, late: int) -> ForwardOutput:
        """Run all but the last `late` tokens, unless neither their logits nor their hidden states are wanted."""
        tokens = seq.tokens[:-late]
        logits_at = tuple(offset + late for offset in seq.logits_at if offset < -late)
        if not tokens or not (logits_at or seq.layers):
            return ForwardOutput([None] * len(tokens), [], {})
        return super().forward([replace(seq, tokens=tokens, logits_at=logits_at)])[0]


def _past_length(seq: ForwardInput) -> int:
    return seq.state.length if isinstance(seq.state, Slot) else 0


def _split_by_length(inputs: list[ForwardInput]) -> Iterator[list[ForwardInput]]:
    """Padding costs as much as real tokens, so a short input does not share a call with a much longer one."""
    batch: list[ForwardInput] = []
    real = 0
    for seq in sorted(inputs, key=new_tokens):
        length = new_tokens(seq)
        padded = length * (len(batch) + 1)
        if batch and (padded > _MAX_TOKENS or padded - real - length > _MAX_PADDING):
            yield batch
            batch = []
            real = 0
        batch.append(seq)
        real += length
    yield batch
