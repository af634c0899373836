"""A pass's rows as padded batches for attention, in each of which a row sees its own path and nothing else."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from decodecli.models.arrays import Ints
from decodecli.models.runners.fast.ops import Rows

_MOST_SLOTS = 1 << 16  # Gathered at once. It bounds the memory of attention.


class Bundle(NamedTuple):
    """Feeds of about the same size. A feed is padded with copies of its last row and its last slot."""

    rows: Ints  # [feeds, most rows]
    slots: Ints  # [feeds, longest path]


def bundles(rows: Rows) -> tuple[list[Bundle], Ints]:
    """And for each row, its place among the bundles' padded rows, laid end to end."""
    firsts = np.flatnonzero(np.diff(rows.spans[:, 0], prepend=-1))  # A feed's rows share the start of their span.
    counts = np.diff(firsts, append=len(rows.spans))
    starts = rows.spans[firsts, 0]
    lengths = rows.spans[firsts + counts - 1, 1] - starts

    found = []
    places = np.empty(len(rows.spans), np.int64)
    taken = 0
    for feeds in _alike(counts, lengths):
        own_rows = _padded(firsts[feeds], counts[feeds])
        found.append(Bundle(own_rows, rows.paths[_padded(starts[feeds], lengths[feeds])]))
        is_real = np.arange(own_rows.shape[1]) < counts[feeds, None]
        places[own_rows[is_real]] = taken + np.flatnonzero(is_real)
        taken += own_rows.size
    return found, places


def _alike(counts: Ints, lengths: Ints) -> Iterator[Ints]:
    """Groups of feeds within which padding at most doubles the rows, and quadruples a long path."""
    kinds = np.ceil(np.log2(counts)) * 64 + np.ceil(np.log2(np.maximum(lengths, 256)) / 2)
    for kind in np.unique(kinds):
        feeds = np.flatnonzero(kinds == kind)
        at_once = max(_MOST_SLOTS // int(lengths[feeds].max()), 1)
        yield from (feeds[start : start + at_once] for start in range(0, len(feeds), at_once))


def _padded(starts: Ints, sizes: Ints) -> Ints:
    indices: Ints = starts[:, None] + np.minimum(np.arange(sizes.max()), sizes[:, None] - 1)
    return indices
