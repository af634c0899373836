"""Kool, van Hoof and Welling (2019), "Stochastic Beams and Where to Find Them"."""

import heapq
from collections.abc import Iterator, Sequence
from typing import ClassVar, NamedTuple

import numpy as np

from decodecli.decoding.strategy import MAX_BEAMS
from decodecli.errors import DecodeError
from decodecli.models.arrays import Floats, largest
from decodecli.plugin import Branch, Column, Job, Search, Stage, Strategy


class Hypothesis(NamedTuple):
    gumbel: float  # The largest perturbed log-probability of any sequence that starts this way.
    logprob: float
    branch: Branch


class StochasticBeam(Strategy):
    """Sample whole sequences without replacement. The beam is as wide as `num_return_sequences`."""

    key = "stochastic_beam"
    ranks_outputs = True
    record_columns: ClassVar = {
        "gumbel": Column("gumbel", "the sequence's logprob plus Gumbel noise"),
    }

    @property
    def samples(self) -> bool:
        return True

    def rows(self, outputs: int) -> int:
        return outputs

    def check(self, outputs: int, stages: Sequence[Stage]) -> None:
        if outputs > MAX_BEAMS:
            raise DecodeError(
                f"num_return_sequences is above the limit of {MAX_BEAMS:,} beams", key="num_return_sequences"
            )

    def search(self, job: Job, root: Branch) -> Search:
        beam = [Hypothesis(0.0, 0.0, root)]
        while live := [one for one in beam if not one.branch.finish_reason]:
            yield [one.branch for one in live]
            children = [child for parent in live for child in self._children(job, parent)]
            finished = [one for one in beam if one.branch.finish_reason]
            beam = heapq.nlargest(job.rules.outputs, finished + children, key=lambda one: one.gumbel)
            if not beam:
                job.options(live[0].branch)  # This raises, and names the stage that removed every token.
            for gumbel, _, branch in beam:
                branch.score = gumbel if branch.finish_reason else None
            if job.trace:
                _judge(job, children, beam)
        return [one.branch for one in beam]

    def _children(self, job: Job, parent: Hypothesis) -> Iterator[Hypothesis]:
        branch = parent.branch
        options = job.options(branch, may_be_empty=True)
        if not options.kept:
            return
        perturbed = job.draws.perturb(options.normalised(), branch.length, branch.stream())
        best = largest(perturbed.values, job.rules.outputs)
        gumbels = parent.logprob + perturbed.values[best]
        if branch.parent:
            gumbels = _with_maximum(gumbels, parent.gumbel)
        for token, gumbel in zip(perturbed.ids[best].tolist(), gumbels.tolist(), strict=True):
            child = job.extend(branch, token, options, gumbel=gumbel)
            yield Hypothesis(gumbel, parent.logprob + options.logprob(token), child)


def _judge(job: Job, children: Sequence[Hypothesis], beam: Sequence[Hypothesis]) -> None:
    kept = {one.branch for one in beam}
    for _, _, branch in heapq.nlargest(2 * job.rules.outputs, children, key=lambda one: one.gumbel):
        if branch not in kept:
            job.judge(branch, "pruned")
        elif branch.finish_reason:
            job.judge(branch, "finished")
        else:
            job.judge(branch, "kept")


def _with_maximum(gumbels: Floats, maximum: float) -> Floats:
    """Shift descending Gumbel values so that the largest equals `maximum`.

    Each becomes -log(exp(-maximum) - exp(-largest) + exp(-gumbel)), computed in the paper's numerically stable form.
    """
    with np.errstate(divide="ignore"):
        gap = maximum - gumbels + np.log(-np.expm1(gumbels - gumbels[0]))
    conditioned: Floats = maximum - np.logaddexp(0, gap)
    return conditioned
