"""A hypothesis: an output so far, as a path from the prompt."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, NoReturn, Protocol, TypeVar

import numpy as np

from decodecli.decoding.draws import Draws, spell_further
from decodecli.decoding.rules import Rules
from decodecli.decoding.stops import StopScan
from decodecli.decoding.text import Cursor
from decodecli.engine.edges import Prediction
from decodecli.engine.node import Node
from decodecli.models.arrays import Ints
from decodecli.records.output import FinishReason

T = TypeVar("T")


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


class SeenByStages(Protocol):
    """The part of a job that a stage may use."""

    rules: Rules
    draws: Draws
    memo: dict[Hashable, Any]
    follows_one_path: bool
    reach: int

    def fail(self, branch: "Branch", cause: str) -> NoReturn: ...


@dataclass(slots=True, eq=False)
class Branch:
    job: SeenByStages = field(repr=False)
    parent: "Branch | None" = field(default=None, repr=False)
    length: int = 0  # New tokens so far.
    last: Choice | None = None
    finish_reason: FinishReason | None = None
    score: float | None = None  # Set by strategies that rank their outputs.
    scan: StopScan | None = None
    spelled: tuple[str, Cursor] | None = None  # Its token's text and the cursor after that, once someone has asked.
    nodes: tuple[Node, ...] = ()  # Its place in the tree under each context, once it has been yielded.
    predictions: tuple[Prediction, ...] = ()  # For each context. They are large, so they go at the next `yield`.

    @property
    def prediction(self) -> Prediction:
        """Under the first context."""
        if not self.predictions:
            raise RuntimeError("a branch has logits only from the `yield` that names it until the next one")
        return self.predictions[0]

    @property
    def choice(self) -> Choice:
        if self.last is None:
            raise RuntimeError("the root branch has no token")
        return self.last

    def lineage(self, most: float = float("inf")) -> "list[Branch]":
        """The branch that ends with each of its new tokens, or with the latest `most` of them, in order."""
        found: list[Branch] = []
        branch = self
        while branch.parent is not None and len(found) < most:
            found.append(branch)
            branch = branch.parent
        return found[::-1]

    def ancestor(self, length: int) -> "Branch":
        branch = self
        while branch.parent is not None and branch.length > length:
            branch = branch.parent
        return branch

    def choices(self) -> list[Choice]:
        return [branch.choice for branch in self.lineage()]

    def tokens(self, most: float = float("inf")) -> list[int]:
        """All of them takes time in proportion, so a stage should ask for a few, or use `history` or `fold`."""
        return [branch.choice.token for branch in self.lineage(most)]

    def history(self) -> Ints:
        """What penalties look at: every token that the decoder has read. The array is read-only."""
        tape = self.fold("history", lambda: _Tape(self.job.rules.start), _Tape.after)
        view = tape.tokens[: len(self.job.rules.start) + self.length]
        view.flags.writeable = False
        return view

    def stream(self) -> bytes:
        """For draws that must differ between the hypotheses of one step."""
        return self.fold("stream", bytes, lambda spelled, branch: spell_further(spelled, branch.choice.token))

    def fold(self, key: Hashable, first: Callable[[], T], after: "Callable[[T, Branch], T]") -> T:
        """A value that follows from the parent's: `first()` at the root, and then `after(value, branch)`.

        Values are kept only as far back as the job's `reach`, which is enough to make each step's cost constant.
        Siblings start from the same value, so `after` must leave it usable.
        """
        by_length: dict[int, dict[Branch, T]] = self.job.memo.setdefault(key, {})
        unfolded = []
        branch = self
        while branch.parent is not None and branch not in by_length.get(branch.length, ()):
            unfolded.append(branch)
            branch = branch.parent
        known = by_length.setdefault(branch.length, {})
        if branch not in known:
            known[branch] = first()
        value = known[branch]
        for branch in reversed(unfolded):
            value = after(value, branch)
        by_length.setdefault(self.length, {})[self] = value
        for length in [length for length in by_length if length < self.length - self.job.reach]:
            del by_length[length]
        return value


class _Tape:
    """Tokens with room to append. A line of branches shares one tape, each seeing its own length of it."""

    def __init__(self, tokens: tuple[int, ...] | Ints) -> None:
        self.used = len(tokens)
        self.tokens = np.empty(2 * self.used + 64, np.int64)
        self.tokens[: self.used] = tokens

    def after(self, branch: Branch) -> "_Tape":
        position = len(branch.job.rules.start) + branch.length - 1
        is_free = self.used == position < len(self.tokens)
        tape = self if is_free else _Tape(self.tokens[:position])
        tape.tokens[position] = branch.choice.token
        tape.used += 1
        return tape
