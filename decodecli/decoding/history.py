"""Repetition in a sequence of tokens: counts, repeated n-grams and loops. Several stages share these."""

from collections.abc import Iterator, Sequence

import numpy as np

from decodecli.decoding.branch import Branch
from decodecli.models.arrays import Ints

_SHORTEST_LOOP = 16  # In tokens, over all its copies. A line of dashes or a row of zeros is usually shorter.


def seen(branch: Branch, window: int, *, with_prompt: bool) -> tuple[Ints, Ints]:
    """The distinct ids among the last `window` tokens, in ascending order, and their counts. A window of 0 is all."""
    rules = branch.job.rules
    skipped = 0 if with_prompt else len(rules.start)

    def first() -> Ints:
        tokens = np.array(rules.start[skipped:][-window:], np.int64)
        return np.bincount(tokens, minlength=rules.vocabulary.size).astype(np.int32)

    def after(counts: Ints, child: Branch) -> Ints:
        counts = counts.copy()
        counts[child.choice.token] += 1
        leaving = len(rules.start) + child.length - 1 - window  # The position that has just left the window.
        if window and leaving >= skipped:
            counts[branch.history()[leaving]] -= 1  # `child` is `branch` or its ancestor, so they agree there.
        return counts

    counts = branch.fold(("seen", window, with_prompt), first, after)  # [vocabulary]
    tokens = np.flatnonzero(counts > 0)
    return tokens, counts[tokens]


def followers(history: Ints) -> Iterator[Ints]:
    """For n = 1, 2, ...: the positions just after each earlier occurrence of the last n tokens, until there are none.

    One vectorised comparison finds the positions for n = 1, and each larger n only filters them.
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


def ends_in_a_loop(tokens: Sequence[int] | Ints, copies: int) -> bool:
    """Whether the tokens end in this many consecutive copies of one sequence."""
    backwards = np.asarray(tokens)[::-1]
    periods = np.arange(-(-_SHORTEST_LOOP // copies), len(backwards) // copies + 1)
    # Checking the last few tokens rules out most periods, so that few have to be compared in full.
    for offset in range(min(_SHORTEST_LOOP // 2, len(backwards))):
        periods = periods[backwards[periods + offset] == backwards[offset]]
    return any(np.array_equal(backwards[: (copies - 1) * one], backwards[one : copies * one]) for one in periods)
