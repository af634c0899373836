"""The fast runner, which holds the KV cache and runs one of our own forward passes on flat batches of tokens."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

from decodecli.errors import PoolFull
from decodecli.models.arrays import Floats
from decodecli.models.runners.contract import Capabilities, ForwardInput, ForwardOutput
from decodecli.models.runners.fast.batch import TokenBatch, decoder_batches, encoder_batches
from decodecli.models.runners.fast.model import FastModel
from decodecli.models.runners.fast.ops import PAD_SLOT, DeviceBatch, Ops, Tensor
from decodecli.models.runners.slots import KVSlotPool, capacity_for


class StepOutput(NamedTuple):
    logits: Tensor  # [logits rows, vocabulary]
    summaries: Tensor  # [logits rows, summary width]
    hidden: list[Tensor]  # For each wanted layer: [hidden rows, width].


class FastRunner:
    name = "fast"

    def __init__(self, model: FastModel, ops: Ops, device: str, dtype: str) -> None:
        self.model = model
        self.ops = ops
        self.backend = ops.name
        self.device = device
        self.dtype = dtype
        token_values = 2 * model.shape.layers * model.kv_heads * model.head_width
        self.shape = replace(model.shape, token_bytes=token_values * (4 if dtype == "float32" else 2))
        batch_size = ops.encoder_decoder_batch_size if self.shape.encoder_decoder else ops.causal_batch_size
        self.capabilities = Capabilities("anywhere", hidden_states="all", lm_head=True, batch_size=batch_size)
        self.pool = KVSlotPool(self.shape.token_bytes, reserved=PAD_SLOT + 1)
        self._caches: list[Tensor] = [None] * self.shape.layers

    def forward(self, inputs: Sequence[ForwardInput]) -> list[ForwardOutput]:
        encoders = [self.pool.encoder_state(seq) for seq in inputs]
        new_encoders = [encoder for seq, encoder in zip(inputs, encoders, strict=True) if encoder and seq.source]
        slots, paths = zip(*map(self.pool.extend, inputs, encoders), strict=True)
        taken = [slot.index for states in slots for slot in states] + [int(one.path.max()) for one in new_encoders]
        self._grow_caches(1 + max(taken))
        depth = self.shape.layers + 1
        layers = sorted({layer % depth for seq in inputs for layer in seq.layers})

        for batch in encoder_batches(new_encoders):
            self.model.encode(self.ops.to_device(batch), self._caches)
        result = self._run_batches(decoder_batches(inputs, paths, encoders), layers)
        summaries, *hidden = self.ops.to_host([result.summaries, *result.hidden])
        logits = iter(self.ops.split_logits(result.logits, summaries))

        outputs = []
        hidden_start = 0
        for seq, states, encoder in zip(inputs, slots, encoders, strict=True):
            rows = slice(hidden_start, hidden_start + len(seq.tokens))
            seq_hidden = {layer: hidden[layers.index(layer % depth)][rows] for layer in seq.layers}
            seq_logits = list(islice(logits, len(seq.logits_at)))
            outputs.append(ForwardOutput(states, seq_logits, seq_hidden, encoder if seq.source else None))
            if seq.layers:
                hidden_start = rows.stop
        return outputs

    def step(self, batch: DeviceBatch, layers: Sequence[int]) -> StepOutput:
        """Do all of the device's work for a batch. Only tensors are used, so a step can be captured as one graph."""
        hidden = []
        for layer, states in enumerate(self.model.hidden_states(batch, self._caches)):
            if layer in layers:
                hidden.append(states[batch.hidden_rows])
        logits = self.model.logits(states[batch.logits_rows])
        return StepOutput(logits, self.ops.summarise(logits), hidden)

    def head(self, states: Floats) -> Floats:
        return self.ops.to_host([self.model.head(self.ops.tensor(states))])[0]

    def track_tokens(self, tokens: Sequence[int]) -> None:
        self.ops.track_tokens(tokens)

    def set_pool_size(self, size: int) -> None:
        """Allocate the whole KV cache now, so that its address never changes."""
        slots = PAD_SLOT + 1 + size // self.shape.token_bytes
        self._caches = [self._new_cache(slots) for _ in self._caches]
        self.shape = replace(self.shape, pool_bytes=size)

    def _run_batches(self, batches: Iterator[TokenBatch], layers: Sequence[int]) -> StepOutput:
        parts = []
        for batch in batches:
            logits, summaries, hidden = self.step(self.ops.to_device(batch), layers)
            real = slice(len(batch.logits_rows))  # Any further rows are padding.
            parts.append([logits[real], summaries[real], *(states[: len(batch.hidden_rows)] for states in hidden)])
        logits, summaries, *hidden = parts[0] if len(parts) == 1 else map(self.ops.concat, zip(*parts, strict=True))
        return StepOutput(logits, summaries, hidden)

    def _grow_caches(self, slots: int) -> None:
        for layer, cache in enumerate(self._caches):
            if cache is None or cache.shape[2] < slots:
                if self.shape.pool_bytes is not None:
                    raise PoolFull
                grown = self._new_cache(capacity_for(slots))
                if cache is not None:
                    grown[:, :, : cache.shape[2]] = cache
                self._caches[layer] = grown

    def _new_cache(self, slots: int) -> Tensor:
        return self.ops.new_cache(self.model.kv_heads, slots, self.model.head_width)
