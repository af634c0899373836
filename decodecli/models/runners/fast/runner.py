"""Our own forward pass as a runner: it holds the cache, and takes feeds through the model in steps."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

from decodecli.errors import PoolFull
from decodecli.models.arrays import Floats
from decodecli.models.runners.contract import Capabilities, ForwardInput, ForwardOutput
from decodecli.models.runners.fast.family import Family
from decodecli.models.runners.fast.ops import SCRATCH, Ops, Sent, Tensor
from decodecli.models.runners.fast.rows import Rows, decoder_steps, encoder_steps
from decodecli.models.runners.slots import KVSlotPool, capacity_for


class Results(NamedTuple):
    logits: Tensor  # [scored rows, vocabulary]
    summaries: Tensor  # [scored rows, a few]
    hidden: list[Tensor]  # For each wanted layer: [inspected rows, width]


class FastRunner:
    name = "fast"

    def __init__(self, model: Family, ops: Ops, device: str, dtype: str) -> None:
        self.model = model
        self.ops = ops
        self.backend = ops.name
        self.device = device
        self.dtype = dtype
        numbers = 2 * model.shape.layers * model.kv_heads * model.head_width
        self.shape = replace(model.shape, token_bytes=numbers * (4 if dtype == "float32" else 2))
        # On the kernel, a causal model reaches full speed by 32 rows. T5 and torch keep gaining beyond that.
        is_small = ops.name.startswith("kernel") and not self.shape.encoder_decoder
        self.capabilities = Capabilities(batch_size=32 if is_small else 128)
        self.pool = KVSlotPool(self.shape.token_bytes, reserved=SCRATCH + 1)
        self._caches: list[Tensor] = [None] * self.shape.layers

    def forward(self, feeds: Sequence[ForwardInput]) -> list[ForwardOutput]:
        sources = [self.pool.source_of(feed) for feed in feeds]
        unread = [source for feed, source in zip(feeds, sources, strict=True) if source and feed.source]
        slots, paths = zip(*map(self.pool.extend, feeds, sources), strict=True)
        taken = [slot.index for own in slots for slot in own] + [int(source.path.max()) for source in unread]
        self._make_room(1 + max(taken))
        depth = self.shape.layers + 1
        layers = sorted({layer % depth for feed in feeds for layer in feed.layers})

        for rows in encoder_steps(unread):
            self.model.encode(self.ops.send(rows), self._caches)
        results = self._in_steps(decoder_steps(feeds, paths, sources), layers)
        summaries, *hidden = self.ops.to_host([results.summaries, *results.hidden])
        logits = iter(self.ops.rows_of(results.logits, summaries))

        readings = []
        inspected = 0
        for feed, own, source in zip(feeds, slots, sources, strict=True):
            own_rows = slice(inspected, inspected + len(feed.tokens))
            own_hidden = {layer: hidden[layers.index(layer % depth)][own_rows] for layer in feed.layers}
            own_logits = list(islice(logits, len(feed.logits_at)))
            readings.append(ForwardOutput(own, own_logits, own_hidden, source if feed.source else None))
            if feed.layers:
                inspected = own_rows.stop
        return readings

    def step(self, sent: Sent, layers: Sequence[int]) -> Results:
        """All the work of the device. It is a function of tensors alone, so it can be captured as one graph."""
        hidden = []
        for layer, states in enumerate(self.model.hidden_states(sent, self._caches)):
            if layer in layers:
                hidden.append(states[sent.inspected])
        logits = self.model.logits(states[sent.scored])
        return Results(logits, self.ops.summarise(logits), hidden)

    def head(self, states: Floats) -> Floats:
        return self.ops.to_host([self.model.head(self.ops.tensor(states))])[0]

    def watch(self, tokens: Sequence[int]) -> None:
        self.ops.watch(tokens)

    def fix_pool(self, size: int) -> None:
        """All of it is taken now, so that the cache never moves."""
        slots = SCRATCH + 1 + size // self.shape.token_bytes
        self._caches = [self._new_cache(slots, None) for _ in self._caches]
        self.shape = replace(self.shape, pool_bytes=size)

    def _in_steps(self, steps: Iterator[Rows], layers: Sequence[int]) -> Results:
        parts = []
        for part in steps:
            logits, summaries, hidden = self.step(self.ops.send(part), layers)
            scored = slice(len(part.scored))  # What follows is padding.
            parts.append([logits[scored], summaries[scored], *(states[: len(part.inspected)] for states in hidden)])
        logits, summaries, *hidden = map(self.ops.stack, zip(*parts, strict=True))
        return Results(logits, summaries, hidden)

    def _make_room(self, slots: int) -> None:
        for layer, cache in enumerate(self._caches):
            if cache is None or cache.shape[2] < slots:
                if self.shape.pool_bytes is not None:
                    raise PoolFull
                self._caches[layer] = self._new_cache(capacity_for(slots), cache)

    def _new_cache(self, slots: int, old: Tensor | None) -> Tensor:
        return self.ops.new_cache(self.model.kv_heads, slots, self.model.head_width, old)
