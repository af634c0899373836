"""A step's rows in shapes that seldom change, so that a device can capture the step and run it again.

For attention they are bundled into batches, in each of which a row sees its own path and nothing else.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from decodecli.models.arrays import Ints
from decodecli.models.runners.fast.rows import Sight

_MOST_SLOTS = 1 << 16  # Gathered at once. It bounds the memory of attention.
_SHORTEST_PATH = 64


class Bundle(NamedTuple):
    """Feeds of about the same size. Padding repeats the last feed, and a feed's last row and last slot."""

    rows: Ints  # [feeds, most rows]
    slots: Ints  # [feeds, longest path]


def rung(size: int) -> int:
    """The next size on the ladder 1 to 8, 10, 12, 14, 16, 20, 24 and so on. It adds less than a quarter."""
    step = 1 << max((size - 1).bit_length() - 3, 0)
    return -(-size // step) * step


def padded(values: Ints) -> Ints:
    """With its last value repeated, up to a rung. It is never empty, since mps refuses some empty tensors."""
    if not len(values):
        return np.zeros(1, np.int64)
    return values[np.minimum(np.arange(rung(len(values))), len(values) - 1)]


def bundles(sight: Sight) -> tuple[list[Bundle], Ints]:
    """And for each row, its place among the bundles' padded rows, laid end to end."""
    firsts = np.flatnonzero(np.diff(sight.spans[:, 0], prepend=-1))  # A feed's rows share the start of their span.
    counts = np.diff(firsts, append=len(sight.spans))
    starts = sight.spans[firsts, 0]
    lengths = sight.spans[firsts + counts - 1, 1] - starts

    found = []
    places = np.empty(len(sight.spans), np.int64)
    taken = 0
    for alike in _alike(counts, lengths):
        feeds = padded(alike)
        own_rows = _ranges(firsts[feeds], counts[feeds])
        found.append(Bundle(own_rows, sight.paths[_ranges(starts[feeds], lengths[feeds], _SHORTEST_PATH)]))
        is_real = np.arange(own_rows.shape[1]) < counts[feeds, None]
        is_real[len(alike) :] = False
        places[own_rows[is_real]] = taken + np.flatnonzero(is_real)
        taken += own_rows.size
    return found, places


def _alike(counts: Ints, lengths: Ints) -> Iterator[Ints]:
    """Groups of feeds within which padding at most doubles the rows, and quadruples a long path."""
    row_classes = np.ceil(np.log2(counts))
    length_classes = np.ceil(np.log2(np.maximum(lengths, 256)) / 2)
    for rows, length in sorted(set(zip(row_classes.tolist(), length_classes.tolist(), strict=True))):
        feeds = np.flatnonzero((row_classes == rows) & (length_classes == length))
        at_once = max(_MOST_SLOTS // int(lengths[feeds].max()), 1)
        yield from (feeds[start : start + at_once] for start in range(0, len(feeds), at_once))


def _ranges(starts: Ints, sizes: Ints, least: int = 1) -> Ints:
    width = rung(max(int(sizes.max()), least))
    indices: Ints = starts[:, None] + np.minimum(np.arange(width), sizes[:, None] - 1)
    return indices
