"""Samples the prefixes that a search left, within a budget of tokens and without bias.

A budget cuts off long samples more often than short ones. But take the samples in the order in which they were drawn,
and keep those before the first that does not fit. They are exchangeable, so their mean is unbiased whenever the first
sample is sure to fit: Glynn and Heidelberger (1990), "Bias Properties of Budget Constrained Simulations".
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import takewhile

import numpy as np

from decodecli.decoding.branch import Branch
from decodecli.decoding.outcome_tree import WIDTH, OutcomeTree, Prefix, Steps
from decodecli.models.arrays import Floats
from decodecli.records.outcomes import Chance, Judge, Verdict


@dataclass(eq=False)
class Samples:
    """Independent outputs, each of which continues a prefix that was drawn in proportion to its weight."""

    prefixes: Sequence[Prefix]
    weights: Floats  # [prefixes]
    tokens: int  # How many more tokens the samples may run.
    most: float = math.inf
    drawn: list[Prefix] = field(default_factory=list)  # Each of these is a copy, whose branch grows.
    running: list[Prefix] = field(default_factory=list)
    waiting: Prefix | None = None  # A sample that was drawn, and starts once it is sure to fit or is alone.

    def __post_init__(self) -> None:
        self.edges = np.cumsum(self.weights)

    @property
    def ended(self) -> list[Prefix]:
        return list(takewhile(_has_ended, self.drawn))


def sample(tree: OutcomeTree, groups: Sequence[Samples]) -> Steps:
    """Run the samples of several groups in the same batches, until each has spent its tokens."""
    active = [group for group in groups if len(group.edges) and group.edges[-1] > 0]
    while active:
        batch: list[Prefix] = []
        cost = 0
        for group in active[:WIDTH]:
            _start_more(tree, group, max(WIDTH // len(active), 1))
            own = sum(tree.cost(one.branch) for one in group.running)
            if not group.running or own > group.tokens:
                active.remove(group)
                continue
            group.tokens -= own
            cost += own
            batch += group.running
        if batch:
            yield from tree.run([one.branch for one in batch], cost)
        for one in batch:
            _advance(tree, one)
        for group in active:
            group.running = [one for one in group.running if not _has_ended(one)]


def _start_more(tree: OutcomeTree, group: Samples, rows: int) -> None:
    """Samples run side by side only if all are sure to fit, so the same ones end as if they ran one at a time."""
    free = group.tokens - sum(tree.cost_to_finish(one.branch) for one in group.running)
    while len(group.running) < rows and len(group.drawn) < group.most:
        group.waiting = group.waiting or replace(group.prefixes[_draw(tree, group.edges)])
        free -= tree.cost_to_finish(group.waiting.branch)
        if free < 0 and group.running:
            return
        group.drawn.append(group.waiting)
        group.running.append(group.waiting)
        group.waiting = None


def _advance(tree: OutcomeTree, one: Prefix) -> None:
    options, probabilities = tree.next_tokens(one.branch, one.listed)
    one.listed = None
    if options.is_empty:  # The branch may belong to the frontier too, so a copy is marked.
        one.branch = replace(one.branch, finish_reason="error", predictions=None)
        return
    one.branch = tree.extend(one.branch, int(options.ids[_draw(tree, np.cumsum(probabilities))]), options)
    one.is_right = tree.stays_right(one.branch)


def _draw(tree: OutcomeTree, edges: Floats) -> int:
    """An index drawn in proportion to its weight, given the weights' cumulative sums."""
    return int(edges.searchsorted((1 - tree.random.random()) * edges[-1]))


def _has_ended(one: Prefix) -> bool:
    return one.is_right or one.branch.finish_reason is not None


@dataclass(frozen=True)
class Grading:
    """A rule, applied to the outputs of one prompt."""

    judge: Judge
    grade: Callable[[Sequence[Branch]], list[Verdict]]

    def verdicts(self, prefixes: Sequence[Prefix]) -> list[Verdict]:
        graded = iter(self.grade([prefix.branch for prefix in prefixes if not prefix.is_right]))
        return [Verdict(1.0) if prefix.is_right else next(graded) for prefix in prefixes]

    def scores(self, prefixes: Sequence[Prefix]) -> list[float]:
        return [verdict.score or 0.0 for verdict in self.verdicts(prefixes)]

    def chance(self, found: float, undecided: float, scores: list[float]) -> Chance:
        """The mass that was `found`, plus the share of the `undecided` mass that samples of it suggest.

        Without a sample, the interval is the certain bounds and the estimate is their middle.
        """
        shares = (math.fsum(scores) / len(scores), *self.judge.interval(scores)) if scores else (0.5, 0.0, 1.0)
        probability, low, high, at_least, at_most = (min(found + undecided * one, 1.0) for one in (*shares, 0, 1))
        return Chance(probability, low, high, at_least, at_most, len(scores))
