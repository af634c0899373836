"""Earlier places where the history ran as it does at its end."""

from collections.abc import Iterator

import numpy as np

from decodecli.models.arrays import Ints


def followers(history: Ints) -> Iterator[Ints]:
    """For n = 1, 2, ...: the positions that come just after an earlier copy of the last n tokens, while there are any.

    One vectorised comparison finds those for n = 1, and each later n only narrows them.
    """
    positions = np.flatnonzero(history[:-1] == history[-1]) + 1
    length = 1
    while len(positions):
        yield positions
        length += 1
        if positions[0] < length:
            positions = positions[1:]
        if len(positions):
            positions = positions[history[positions - length] == history[-length]]
