"""Padding a batch to a few fixed shapes, so that a device can capture a step as a graph and replay it.

For attention, the sequences are grouped into buckets of similar size, and each bucket is one padded call.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from decodecli.models.arrays import Ints
from decodecli.models.runners.fast.batch import SlotTable

_MAX_BUCKET_SLOTS = 1 << 16  # This bounds the keys and values that attention gathers at once.
_MIN_PATH_LENGTH = 64


class Bucket(NamedTuple):
    """Sequences of similar size. Padding repeats the last sequence, and each sequence's last row and last slot."""

    rows: Ints  # [sequences, most new tokens]
    slots: Ints  # [sequences, longest path]


def padded_size(size: int) -> int:
    """Round up to one of the sizes 1 to 8, 10, 12, 14, 16, 20, 24 and so on, which adds less than a quarter."""
    step = 1 << max((size - 1).bit_length() - 3, 0)
    return -(-size // step) * step


def pad(values: Ints) -> Ints:
    """Repeat the last value up to `padded_size`. The result is never empty, since mps refuses some empty tensors."""
    if not len(values):
        return np.zeros(1, np.int64)
    return values[np.minimum(np.arange(padded_size(len(values))), len(values) - 1)]


def make_buckets(table: SlotTable) -> tuple[list[Bucket], Ints]:
    """Return the buckets, and the index of each row in the concatenation of the buckets' padded rows."""
    firsts = np.flatnonzero(np.diff(table.spans[:, 0], prepend=-1))  # The spans of a sequence's rows share a start.
    counts = np.diff(firsts, append=len(table.spans))
    starts = table.spans[firsts, 0]
    lengths = table.spans[firsts + counts - 1, 1] - starts

    buckets = []
    row_indices = np.empty(len(table.spans), np.int64)
    offset = 0
    for group in _group_by_size(counts, lengths):
        seqs = pad(group)
        rows = _padded_ranges(firsts[seqs], counts[seqs])
        buckets.append(Bucket(rows, table.paths[_padded_ranges(starts[seqs], lengths[seqs], _MIN_PATH_LENGTH)]))
        is_real = np.arange(rows.shape[1]) < counts[seqs, None]
        is_real[len(group) :] = False
        row_indices[rows[is_real]] = offset + np.flatnonzero(is_real)
        offset += rows.size
    return buckets, row_indices


def _group_by_size(counts: Ints, lengths: Ints) -> Iterator[Ints]:
    """Group sequences so that padding at most doubles the number of rows, and at most quadruples a long path."""
    row_classes = np.ceil(np.log2(counts))
    length_classes = np.ceil(np.log2(np.maximum(lengths, 256)) / 2)
    for rows, length in sorted(set(zip(row_classes.tolist(), length_classes.tolist(), strict=True))):
        seqs = np.flatnonzero((row_classes == rows) & (length_classes == length))
        at_once = max(_MAX_BUCKET_SLOTS // int(lengths[seqs].max()), 1)
        yield from (seqs[start : start + at_once] for start in range(0, len(seqs), at_once))


def _padded_ranges(starts: Ints, sizes: Ints, min_width: int = 1) -> Ints:
    width = padded_size(max(int(sizes.max()), min_width))
    indices: Ints = starts[:, None] + np.minimum(np.arange(width), sizes[:, None] - 1)
    return indices
