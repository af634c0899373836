"""The runner on libllama. Its results are llama.cpp's own, whose rounding depends on the batch."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from decodecli.errors import PoolFull
from decodecli.models.arrays import Floats
from decodecli.models.devices import available_on_host
from decodecli.models.logits import Logits
from decodecli.models.runners.contract import Capabilities, ForwardInput, ForwardOutput, ModelShape
from decodecli.models.runners.libllama.context import MAX_SEQUENCES, Context
from decodecli.models.runners.libllama.library import LlamaModel
from decodecli.models.runners.libllama.sequences import Position, SequencePool, State
from decodecli.models.runners.libllama.trial import Findings
from decodecli.models.runners.slots import capacity_for

FIRST_CELLS = 2048
# Each pass takes libllama a time that grows with the square of its number of sequences, used or not.
FIRST_SEQUENCES = 64
_MAX_CELLS = 1 << 30  # libllama counts cells in 32 bits.
_BATCH_SIZE = 64
_MIN_SEQUENCES = 4
_RECURRENT_BYTES = 1 << 30  # libllama allocates a recurrent state for every sequence, whether or not it is used.
_HIDDEN_TOKENS = 128  # A pass that returns hidden states computes a row of logits for each token, so it is kept short.


class LlamaRunner:
    name = "llama.cpp"
    backend = "libllama"

    def __init__(self, model: LlamaModel, findings: Findings, quantization: str, min_cells: int = 0) -> None:
        self.device = model.device
        self.dtype = quantization  # The file's type decides the arithmetic.
        sizes = model.vocabulary_size, model.layers, model.window
        self.shape = ModelShape(*sizes, token_bytes=findings.token_bytes, state_bytes=findings.state_bytes)
        self.pass_count = 0
        self._model = model
        self._findings = findings
        self._min_cells = min_cells
        self._is_consistent = True  # Whether the last call of `forward` ran to its end.
        self._open(FIRST_CELLS, self._sequences_within(min(_RECURRENT_BYTES, int(available_on_host() / 4))))

    def forward(self, inputs: Sequence[ForwardInput]) -> list[ForwardOutput]:
        for seq in inputs:
            self._check(seq)
        if not self._is_consistent:
            # A failed or interrupted pass may have left part of its batch in the cache. States are computed again.
            self.context.clear()
            self.pool = SequencePool(self.context)
        self._is_consistent = False
        self.pool.release_dropped()
        self.pool.touch(seq.state.position for seq in inputs if seq.state)
        self._add_sequences_for(len(inputs))
        outputs = []
        at_once = self.context.sequences // 2  # The other half is for the sequences that the inputs fork from.
        for start in range(0, len(inputs), at_once):
            outputs += self._forward(inputs[start : start + at_once])
        self._is_consistent = True
        return outputs

    def track_tokens(self, tokens: Sequence[int]) -> None:
        """libllama copies all logits to the host, so there is nothing to track."""

    def set_pool_size(self, size: int) -> None:
        token_bytes, state_bytes, _ = self._findings
        sequences = self._sequences_within(size // 2 if token_bytes else size)
        cells = max(size - sequences * state_bytes, 0) // token_bytes if token_bytes else FIRST_CELLS
        # libllama writes to the whole cache at once, so the system would kill the process rather than refuse.
        if cells > _MAX_CELLS or not self._has_memory_for(size):
            raise MemoryError("that is more than is free")
        del self.pool, self.context
        self._open(cells, sequences)
        self.shape = replace(self.shape, pool_bytes=size)

    def _open(self, cells: int, max_sequences: int) -> None:
        self._max_sequences = max_sequences
        self.context = Context(self._model, max(cells, self._min_cells), min(FIRST_SEQUENCES, max_sequences))
        self.pool = SequencePool(self.context)
        self.capabilities = Capabilities(
            "at_ends" if self._model.is_recurrent else "anywhere",
            hidden_states="last",
            lm_head=False,
            batch_size=min(_BATCH_SIZE, max_sequences // 2),
        )

    def _sequences_within(self, size: int) -> int:
        return min(max(size // max(self._findings.state_bytes, 1), _MIN_SEQUENCES), MAX_SEQUENCES)

    def _check(self, seq: ForwardInput) -> None:
        """Refuse what would fail one of libllama's assertions."""
        shape = self.shape
        if not seq.tokens or min(seq.tokens) < 0 or max(seq.tokens) >= shape.vocabulary:
            raise IndexError(f"a sequence needs token ids from 0 to {shape.vocabulary - 1}")
        if (seq.state.position.length if seq.state else 0) + len(seq.tokens) > self._model.window:
            raise IndexError(f"a sequence is longer than this model's window of {shape.window} tokens")
        if seq.layers and not seq.layers <= {-1, shape.layers}:
            raise IndexError("llama.cpp gives the hidden states of the last layer only")

    def _forward(self, inputs: Sequence[ForwardInput]) -> list[ForwardOutput]:
        if not self._findings.hidden_excludes_logits or not any(seq.layers for seq in inputs):
            return self._extend(inputs)
        hidden = [output.hidden for output in self._extend([replace(seq, logits_at=()) for seq in inputs])]
        self.pool.release_dropped()
        outputs = self._extend([replace(seq, layers=frozenset()) for seq in inputs])
        return [replace(output, hidden=states) for output, states in zip(outputs, hidden, strict=True)]

    def _extend(self, inputs: Sequence[ForwardInput]) -> list[ForwardOutput]:
        # Every fork is made before the pass, while each sequence still ends where its state does.
        sequences = [self.pool.lease(seq.state and seq.state.position, self._recompute) for seq in inputs]
        paths = [_new_positions(seq) for seq in inputs]
        logits, hidden = self._run(
            [position for path in paths for position in path],
            [sequence for sequence, path in zip(sequences, paths, strict=True) for _ in path],
            with_logits={path[at] for seq, path in zip(inputs, paths, strict=True) for at in seq.logits_at},
            with_hidden=any(seq.layers for seq in inputs),
        )
        outputs = []
        start = 0
        for seq, sequence, path in zip(inputs, sequences, paths, strict=True):
            self.pool.extend(sequence, path)
            states = {layer: hidden[start : start + len(path)] for layer in seq.layers if hidden is not None}
            outputs.append(ForwardOutput(self._states(path), [logits[path[at]] for at in seq.logits_at], states))
            start += len(path)
        self.pool.end_leases()
        return outputs

    def _states(self, path: list[Position]) -> list[State | None]:
        token_bytes, state_bytes, _ = self._findings
        if self._model.is_recurrent:
            # The earlier states of a sequence may be dropped, so each state accounts for the whole KV cache.
            return [*[None] * (len(path) - 1), State(path[-1], state_bytes + token_bytes * path[-1].length)]
        return [State(position, token_bytes) for position in path]

    def _recompute(self, sequence: int, positions: list[Position]) -> None:
        self._run(positions, [sequence] * len(positions), with_logits=set(), with_hidden=False)

    def _run(
        self, positions: list[Position], sequences: list[int], *, with_logits: set[Position], with_hidden: bool
    ) -> tuple[dict[Position, Logits], Floats | None]:
        """Run a flat batch in as many passes as it needs. The hidden states are those of all positions."""
        context = self.context
        logits: dict[Position, Logits] = {}
        hidden = []
        size = _HIDDEN_TOKENS if with_hidden else context.batch_tokens
        for start in range(0, len(positions), size):
            chunk = positions[start : start + size]
            tokens = [position.token for position in chunk]
            places = [position.length - 1 for position in chunk]
            outputs = [at for at, position in enumerate(chunk) if with_hidden or position in with_logits]
            while not context.decode(tokens, places, sequences[start : start + size], outputs, hidden=with_hidden):
                self._make_room(len(positions) - start)
            self.pass_count += 1
            if outputs and with_logits:
                rows = zip(outputs, context.logits(len(outputs)), strict=True)
                logits |= {chunk[at]: Logits(row.copy()) for at, row in rows if chunk[at] in with_logits}
            if with_hidden:
                hidden.append(context.hidden_states(len(chunk)).copy())
        return logits, np.concatenate(hidden) if hidden else None

    def _add_sequences_for(self, inputs: int) -> None:
        context = self.context
        if context.sequences < self._max_sequences and (self.pool.has_run_short or 2 * inputs > context.sequences):
            context.grow(context.cells, self._max_sequences)

    def _make_room(self, tokens: int) -> None:
        """Grow the KV cache if its size is not fixed and there is memory. Otherwise evict."""
        is_fixed = self.shape.pool_bytes is not None
        cells = capacity_for(self.context.cells + tokens)
        if not is_fixed and self._findings.token_bytes and self._has_memory_for(cells * self._findings.token_bytes):
            self.context.grow(cells, self.context.sequences)
        elif not self.pool.evict():
            raise PoolFull if is_fixed else MemoryError

    def _has_memory_for(self, size: int) -> bool:
        """A GPU refuses an allocation that does not fit, so only the host's memory has to be checked first."""
        return self.device != "cpu" or size <= available_on_host()


def _new_positions(seq: ForwardInput) -> list[Position]:
    last: Position | None = seq.state and seq.state.position
    positions = []
    for length, token in enumerate(seq.tokens, last.length + 1 if last else 1):
        last = Position(token, length, last)
        positions.append(last)
    return positions
