"""A hypothesis: a path from the prompt through the token tree."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from decodecli.models.arrays import Ints
from decodecli.models.runners.contract import Node
from decodecli.records.output import FinishReason

if TYPE_CHECKING:
    from decodecli.decoding.job import Job
    from decodecli.decoding.stops import StopScan


@dataclass(slots=True)
class Choice:
    """One token, with the few numbers that outlive its step."""

    token: int
    logprob: float
    final_logprob: float
    rank: int
    entropy: float
    kept: int
    forced: bool
    alternatives: list[tuple[int, float]]
    terms: dict[str, Any]


@dataclass(slots=True, eq=False)
class Branch:
    job: Job = field(repr=False)
    parent: Branch | None = field(default=None, repr=False)
    length: int = 0  # new tokens so far
    last: Choice | None = None
    finish_reason: FinishReason | None = None
    score: float | None = None  # set by strategies that rank their outputs
    scan: StopScan | None = None
    prediction: Node | None = None  # lent by the engine, from one `yield` to the next

    @property
    def node(self) -> Node:
        if self.prediction is None:
            raise RuntimeError("a branch has logits only from the `yield` that names it until the next one")
        return self.prediction

    @property
    def choice(self) -> Choice:
        if self.last is None:
            raise RuntimeError("the root branch has no token")
        return self.last

    def choices(self) -> list[Choice]:
        found, branch = [], self
        while branch.parent is not None:
            found.append(branch.choice)
            branch = branch.parent
        return found[::-1]

    def tokens(self) -> list[int]:
        return [choice.token for choice in self.choices()]

    def history(self) -> Ints:
        """What penalties look at: every token that the decoder has read."""
        return np.array([*self.job.task.start, *self.tokens()], dtype=np.int64)
