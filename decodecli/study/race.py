"""Racing: finding the best of many cells without running them all on every prompt (Maron and Moore, 1993).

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
MIN_PROMPTS = 5  # The race and the held-out set each need this many.

_FIRST_ROUND = 12
_GROWTH = 1.5
# Dropping a good cell by chance loses some gain but makes no false claim, so this level is below the final check's.
_DROP_LEVEL = 0.9


class Scores(Protocol):
    """The scores of some cells on some prompts, signed so that higher is better."""

    def value(self, cell: str) -> float:
        """The cell's score, or minus infinity if it has none."""

    def lead(self, cell: str, other: str, level: float) -> Difference | None: ...


class Split(NamedTuple):
    racing: list[str]  # The rounds take these prompts in order.
    held_out: list[str]


class Trial(NamedTuple):
    """A unit of work: run each of these cells on each of these prompts."""

    cells: list[str]
    prompts: list[str]


@dataclass(frozen=True)
class Round:
    prompts: int  # The count includes the prompts of earlier rounds.
    values: dict[str, float]  # Each cell's score, best first.
    dropped: list[str]


def split(prompts: Sequence[str], seed: int, holdout: float = HOLDOUT) -> Split:
    shuffled = list(prompts)
    random.Random(seed).shuffle(shuffled)
    held_out = max(round(holdout * len(shuffled)), MIN_PROMPTS)
    if len(shuffled) - held_out < MIN_PROMPTS:
        needs = f"tune needs {MIN_PROMPTS} prompts to race on, besides the {held_out} that it holds out"
        fixes = ["lower --holdout"] if held_out > MIN_PROMPTS else ["give it more prompts", "use sweep"]
        raise DecodeError(f"{needs}, and has {len(shuffled)} in all", *fixes)
    return Split(shuffled[held_out:], shuffled[:held_out])


class Race:
    def __init__(
        self, cells: Sequence[str], baseline: str, prompts: Split, score: Callable[[list[str], list[str]], Scores]
    ) -> None:
        """`score` takes cells and prompts, and is only called on pairs that a trial has run."""
        self.baseline = baseline
        self.prompts = prompts
        self.rounds: list[Round] = []
        self.winner: str | None = None  # The winner stays None if all cells tie.
        self.gain: Difference | None = None  # The winner's lead over the baseline, on the held-out prompts.
        # Sorting is stable, so putting the baseline first lets it win every tie.
        self._cells = sorted(cells, key=lambda cell: cell != baseline)
        self._score = score

    def trials(self) -> Iterator[Trial]:
        """The caller must run each trial before it asks for the next. No cell is run on a prompt twice."""
        running = self._cells
        done = 0
        for size in _round_sizes(len(self.prompts.racing)):
            yield Trial(running, self.prompts.racing[done:size])
            done = size
            self.rounds.append(self._round(running, self.prompts.racing[:size]))
            running = [cell for cell in running if cell not in self.rounds[-1].dropped]
            if len(running) == 1:
                break

        values = self.rounds[-1].values
        if len(values) == len(self._cells) and len(set(values.values())) == 1:
            return
        self.winner = next(iter(values))

        # The winner's lead on the prompts that chose it is partly luck, so only held-out prompts can confirm it.
        finalists = list(dict.fromkeys([self.baseline, self.winner]))
        yield Trial(finalists, self.prompts.held_out)
        if self.winner != self.baseline:
            self.gain = self._score(finalists, self.prompts.held_out).lead(self.winner, self.baseline, LEVEL)

    def _round(self, cells: list[str], prompts: list[str]) -> Round:
        scores = self._score(cells, prompts)
        values = {cell: round(scores.value(cell), 9) for cell in cells}  # Rounding errors must not break a tie.
        leader, *others = sorted(cells, key=values.__getitem__, reverse=True)
        dropped = [cell for cell in others if _is_beaten(scores, cell, leader)]
        return Round(len(prompts), {cell: values[cell] for cell in (leader, *others)}, dropped)


def _round_sizes(prompts: int) -> Iterator[int]:
    size = _FIRST_ROUND
    while size < prompts:
        yield size
        size = round(size * _GROWTH)
    yield prompts


def _is_beaten(scores: Scores, cell: str, leader: str) -> bool:
    if scores.value(cell) == -math.inf:
        return scores.value(leader) > -math.inf
    lead = scores.lead(leader, cell, _DROP_LEVEL)
    return lead is not None and lead.low > 0
