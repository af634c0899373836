"""The fast runner, which holds the KV cache and runs one of our own forward passes on flat batches of tokens."""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from decodecli.errors import PoolFull
from decodecli.models.devices import release_unused
from decodecli.models.runners.contract import Capabilities, ForwardInput, ForwardOutput
from decodecli.models.runners.cudnn import without_cudnn_attention
from decodecli.models.runners.fast.batch import TokenBatch, decoder_batches, encoder_batches
from decodecli.models.runners.fast.model import FastModel
from decodecli.models.runners.fast.ops import PAD_SLOT, DeviceBatch, Ops, Tensor
from decodecli.models.runners.outputs import logits_by_input, wanted_exits, whole_rows
from decodecli.models.runners.slots import KVSlotPool, capacity_for


class StepOutput(NamedTuple):
    logits: Tensor  # [logits rows, vocabulary]
    summaries: Tensor  # [logits rows, summary width]
    hidden: list[Tensor]  # For each wanted layer: [hidden rows, width].
    exit_states: list[Tensor]  # For each layer with an early exit: [logits rows, width].


class FastRunner:
    name = "fast"

    def __init__(self, model: FastModel, ops: Ops, device: str, dtype: str) -> None:
        self.model = model
        self.ops = ops
        self.backend = ops.name
        self.device = device
        self.dtype = dtype
        self.pass_count = 0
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
        exits = [(row, layer % depth) for row, layer in wanted_exits(inputs)]
        exit_layers = sorted({layer for _, layer in exits})

        with without_cudnn_attention(self.device):
            for batch in encoder_batches(new_encoders):
                self.model.encode(self.ops.to_device(batch), self._caches)
            result = self._run_batches(decoder_batches(inputs, paths, encoders), layers, exit_layers)
        others = [*result.hidden]
        if exits:
            exit_states = [result.exit_states[exit_layers.index(layer)][row : row + 1] for row, layer in exits]
            others.append(self.model.head(self.ops.concat(exit_states)))
        logits, hidden = self.ops.to_host(result.logits, result.summaries, whole_rows(inputs), others)
        by_input = logits_by_input(inputs, logits, hidden.pop() if exits else None)

        self.pass_count += 1
        outputs = []
        hidden_start = 0
        for seq, states, seq_logits, encoder in zip(inputs, slots, by_input, encoders, strict=True):
            rows = slice(hidden_start, hidden_start + len(seq.tokens))
            seq_hidden = {layer: hidden[layers.index(layer % depth)][rows] for layer in seq.layers}
            outputs.append(ForwardOutput(states, seq_logits, seq_hidden, encoder if seq.source else None))
            if seq.layers:
                hidden_start = rows.stop
        return outputs

    def step(self, batch: DeviceBatch, layers: Sequence[int], exit_layers: Sequence[int]) -> StepOutput:
        """Do all of the device's work for a batch. Only tensors are used, so a step can be captured as one graph."""
        hidden = []
        exit_states = []
        for layer, states in enumerate(self.model.hidden_states(batch, self._caches)):
            if layer in layers:
                hidden.append(states[batch.hidden_rows])
            if layer in exit_layers:
                exit_states.append(states[batch.logits_rows])
        logits = self.model.logits(states[batch.logits_rows])
        return StepOutput(logits, self.ops.summarise(logits), hidden, exit_states)

    def track_tokens(self, tokens: Sequence[int]) -> None:
        self.ops.track_tokens(tokens)

    def set_pool_size(self, size: int) -> None:
        self.shape = replace(self.shape, pool_bytes=size)

    def allocate_pool(self) -> None:
        """Allocate the whole KV cache now, so that its address never changes. Otherwise it grows on demand."""
        self._caches = [self._new_cache(self._most_slots) for _ in self._caches]

    @property
    def _most_slots(self) -> int:
        size = self.shape.pool_bytes
        return sys.maxsize if size is None else PAD_SLOT + 1 + size // self.shape.token_bytes

    def _run_batches(
        self, batches: Iterator[TokenBatch], layers: Sequence[int], exit_layers: Sequence[int]
    ) -> StepOutput:
        parts = []
        for batch in batches:
            logits, summaries, hidden, exit_states = self.step(self.ops.to_device(batch), layers, exit_layers)
            # Any further rows are padding.
            part = [tensor[: len(batch.logits_rows)] for tensor in (logits, summaries, *exit_states)]
            parts.append(part + [states[: len(batch.hidden_rows)] for states in hidden])
        logits, summaries, *rest = parts[0] if len(parts) == 1 else map(self.ops.concat, zip(*parts, strict=True))
        return StepOutput(logits, summaries, rest[len(exit_layers) :], rest[: len(exit_layers)])

    def _grow_caches(self, slots: int) -> None:
        """Layers grow one at a time, so that only one layer's cache is ever held twice."""
        if slots > self._most_slots:
            raise PoolFull
        small = [layer for layer, cache in enumerate(self._caches) if cache is None or cache.shape[2] < slots]
        for layer in small:
            self._caches[layer] = self._grown(self._caches[layer], min(capacity_for(slots), self._most_slots))
        if small:
            release_unused(self.device)

    def _grown(self, cache: Tensor | None, slots: int) -> Tensor:
        grown = self._new_cache(slots)
        if cache is not None:
            grown[:, :, : cache.shape[2]] = cache
        return grown

    def _new_cache(self, slots: int) -> Tensor:
        return self.ops.new_cache(self.model.kv_heads, slots, self.model.head_width)
