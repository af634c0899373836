"""Flattening a forward pass's inputs into batches with one row for each token, and no padding."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from decodecli.models.arrays import Ints
from decodecli.models.runners.contract import ForwardInput
from decodecli.models.runners.slots import EncoderState, SlotPath

# A long prefill runs in chunks of this size, which bounds the memory of activations and lets Ctrl-C through.
_MAX_TOKENS = 384
_NO_ROWS = np.zeros(0, np.int64)


class SlotTable(NamedTuple):
    """The KV cache slots that each row attends to."""

    paths: SlotPath  # The paths of all sequences, concatenated.
    spans: NDArray[np.int32]  # [rows, 2]: the start and end of each row's part of `paths`.

    @property
    def lengths(self) -> Ints:
        return self.spans[:, 1] - self.spans[:, 0]

    def select(self, rows: slice) -> "SlotTable":
        spans = self.spans[rows]
        return SlotTable(self.paths[spans[0, 0] : spans[-1, 1]], spans - spans[0, 0])


class TokenBatch(NamedTuple):
    tokens: Ints  # [rows]
    positions: Ints  # [rows]
    table: SlotTable
    logits_rows: Ints = _NO_ROWS  # The rows whose logits are wanted.
    hidden_rows: Ints = _NO_ROWS  # The rows whose hidden states are wanted.
    cross_table: SlotTable | None = None  # The slots for cross-attention.

    @property
    def slot_mapping(self) -> SlotPath:
        """The slot to which each row writes its key and value."""
        return self.table.paths.take(self.table.spans[:, 0] + self.positions)


def decoder_batches(
    inputs: Sequence[ForwardInput], paths: Sequence[SlotPath], encoders: Sequence[EncoderState | None]
) -> Iterator[TokenBatch]:
    spans: list[tuple[int, int]] = []
    logits_rows: list[int] = []
    hidden_rows: list[int] = []
    start = 0
    for seq, path in zip(inputs, paths, strict=True):
        end = start + len(path)
        spans += [(start, last + 1) for last in range(end - len(seq.tokens), end)]
        logits_rows += [len(spans) + offset for offset in seq.logits_at]
        if seq.layers:
            hidden_rows += range(len(spans) - len(seq.tokens), len(spans))
        start = end
    tokens = np.array([token for seq in inputs for token in seq.tokens])
    whole = SlotTable(np.concatenate(paths), np.array(spans, np.int32))
    row_encoders = [encoder for seq, encoder in zip(inputs, encoders, strict=True) if encoder for _ in seq.tokens]

    for first in range(0, len(tokens), _MAX_TOKENS):
        rows = slice(first, first + _MAX_TOKENS)
        table = whole.select(rows)
        wanted = _within(logits_rows, rows), _within(hidden_rows, rows)
        cross_table = _encoder_table(row_encoders[rows]) if row_encoders else None
        yield TokenBatch(tokens[rows], table.lengths - 1, table, *wanted, cross_table)


def encoder_batches(encoders: Sequence[EncoderState]) -> Iterator[TokenBatch]:
    """An encoder's attention is bidirectional, so one input is never split between batches."""
    group: list[EncoderState] = []
    for encoder in encoders:
        if group and sum(len(one.tokens) for one in (*group, encoder)) > _MAX_TOKENS:
            yield _encoder_batch(group)
            group = []
        group.append(encoder)
    if group:
        yield _encoder_batch(group)


def _encoder_batch(encoders: Sequence[EncoderState]) -> TokenBatch:
    tokens = np.concatenate([encoder.tokens for encoder in encoders])
    positions = np.concatenate([np.arange(len(encoder.tokens)) for encoder in encoders])
    return TokenBatch(tokens, positions, _encoder_table([encoder for encoder in encoders for _ in encoder.tokens]))


def _encoder_table(row_encoders: Sequence[EncoderState]) -> SlotTable:
    """Each row attends to its whole encoder input. Adjacent rows with the same input share one span."""
    paths: list[SlotPath] = []
    spans = []
    end = 0
    for encoder in row_encoders:
        if not paths or paths[-1] is not encoder.path:
            paths.append(encoder.path)
            end += len(encoder.path)
        spans.append((end - len(encoder.path), end))
    return SlotTable(np.concatenate(paths), np.array(spans, np.int32))


def _within(rows: Sequence[int], chunk: slice) -> Ints:
    """The ascending `rows` that lie in `chunk`, counted from the chunk's start."""
    inside = rows[bisect_left(rows, chunk.start) : bisect_left(rows, chunk.stop)]
    return np.array([row - chunk.start for row in inside], np.int64)
