"""Finding the best of many cells without running them all on every prompt (Maron and Moore, 1993).

Nothing here decodes or grades, so a table of known scores can stand in for a model.
"""

import math
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from decodecli.errors import DecodeError
from decodecli.study.intervals import LEVEL, Difference

HOLDOUT = 0.3
FEWEST_PROMPTS = 5  # in the race, and set aside

_FIRST_ROUND = 12
_GROWTH = 1.5
# A cell dropped by bad luck costs some of the gain and makes no false claim, so this is looser than the final check.
_BEATEN_AT = 0.9


class Scores(Protocol):
    """Some cells on some prompts, signed so that more is better."""

    def value(self, cell: str) -> float:
        """Minus infinity if it has none."""

    def lead(self, cell: str, other: str, level: float) -> Difference | None: ...


class Split(NamedTuple):
    racing: list[str]  # in the order in which the rounds take them
    set_aside: list[str]


class Heat(NamedTuple):
    """Each of these cells is to run on each of these prompts."""

    cells: list[str]
    prompts: list[str]


@dataclass(frozen=True)
class Round:
    prompts: int  # of this round and those before it
    values: dict[str, float]  # by cell, best first
    dropped: list[str]


def split(prompts: Sequence[str], seed: int, holdout: float = HOLDOUT) -> Split:
    shuffled = list(prompts)
    random.Random(seed).shuffle(shuffled)
    aside = max(round(holdout * len(shuffled)), FEWEST_PROMPTS)
    if len(shuffled) - aside < FEWEST_PROMPTS:
        needs = f"tune needs {FEWEST_PROMPTS} prompts to race on, besides the {aside} that it sets aside"
        cure = "lower --holdout" if aside > FEWEST_PROMPTS else "give it more, or use sweep"
        raise DecodeError(f"{needs}, and has {len(shuffled)} in all", cure)
    return Split(shuffled[aside:], shuffled[:aside])


class Race:
    def __init__(
        self, cells: Sequence[str], baseline: str, prompts: Split, score: Callable[[list[str], list[str]], Scores]
    ) -> None:
        """`score` takes cells and prompts, and is asked only about those that a heat has run."""
        self.baseline = baseline
        self.prompts = prompts
        self.rounds: list[Round] = []
        self.winner: str | None = None  # It stays None if all cells tie.
        self.gain: Difference | None = None  # of the winner over the baseline, on the prompts set aside
        # Sorting keeps the order of equals, so a cell must do better than the baseline to stand before it.
        self._cells = sorted(cells, key=lambda cell: cell != baseline)
        self._score = score

    def heats(self) -> Iterator[Heat]:
        """The caller runs each before it asks for the next. No cell meets a prompt twice."""
        running = self._cells
        done = 0
        for size in _sizes(len(self.prompts.racing)):
            yield Heat(running, self.prompts.racing[done:size])
            done = size
            self.rounds.append(self._round(running, self.prompts.racing[:size]))
            running = [cell for cell in running if cell not in self.rounds[-1].dropped]
            if len(running) == 1:
                break

        values = self.rounds[-1].values
        if len(values) == len(self._cells) and len(set(values.values())) == 1:
            return
        self.winner = next(iter(values))

        # The winner owes part of its lead to luck on the prompts that chose it, so only fresh ones can confirm it.
        finalists = list(dict.fromkeys([self.baseline, self.winner]))
        yield Heat(finalists, self.prompts.set_aside)
        if self.winner != self.baseline:
            self.gain = self._score(finalists, self.prompts.set_aside).lead(self.winner, self.baseline, LEVEL)

    def _round(self, cells: list[str], prompts: list[str]) -> Round:
        scores = self._score(cells, prompts)
        values = {cell: round(scores.value(cell), 9) for cell in cells}  # Those that differ only by rounding are equal.
        leader, *others = sorted(cells, key=values.__getitem__, reverse=True)
        dropped = [cell for cell in others if _is_beaten(scores, cell, leader)]
        return Round(len(prompts), {cell: values[cell] for cell in (leader, *others)}, dropped)


def _sizes(prompts: int) -> Iterator[int]:
    size = _FIRST_ROUND
    while size < prompts:
        yield size
        size = round(size * _GROWTH)
    yield prompts


def _is_beaten(scores: Scores, cell: str, leader: str) -> bool:
    if scores.value(cell) == -math.inf:
        return scores.value(leader) > -math.inf
    lead = scores.lead(leader, cell, _BEATEN_AT)
    return lead is not None and lead.low > 0
