"""Beam search, and its diverse form: Vijayakumar et al. (2018), "Diverse Beam Search"."""

import heapq
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import ClassVar, Literal, NamedTuple

import numpy as np
from pydantic import Field

from decodecli.decoding.branch import Branch
from decodecli.decoding.job import Job
from decodecli.decoding.keys import Column
from decodecli.decoding.options import Options
from decodecli.decoding.stage import Stage
from decodecli.decoding.strategy import MAX_BEAMS, Search, Strategy


class Hypothesis(NamedTuple):
    total: float  # The sum of its tokens' values.
    branch: Branch


class Candidate(NamedTuple):
    total: float
    token: int
    parent: Branch
    options: Options
    priority: float  # The total, plus Gumbel noise when sampling.

    def take(self, job: Job) -> Hypothesis:
        return Hypothesis(self.total, job.extend(self.parent, self.token, self.options, beam_sum=self.total))


@dataclass
class Group:
    """A search of its own. Plain beam search is one group."""

    live: list[Hypothesis]
    finished: list[Hypothesis] = field(default_factory=list)


class Beam(Strategy):
    """Keep the B best partial outputs at every step."""

    key = "beam"
    ranks_outputs = True
    on_logprobs = True
    record_columns: ClassVar = {
        "beam_sum": Column("sum", "the beam's total logprob so far"),
    }

    num_beams: int = Field(4, ge=1, le=MAX_BEAMS, description="Hypotheses kept at each step.")
    length_penalty: float = Field(
        1.0, ge=-20, le=20, description="Power of the length that divides a score: higher favours longer outputs."
    )
    length_norm: Literal["power", "gnmt"] = Field(
        "power", description="The length that is raised to that power: L, or (5 + L) / 6."
    )
    early_stopping: bool | Literal["never"] = Field(
        False, description="With B finished: stop at once (true), when gain is unlikely (false) or impossible (never)."
    )
    do_sample: bool = Field(False, description="Draw the candidates instead of taking the best; allows sampling keys.")
    num_beam_groups: int = Field(1, ge=1, description="Splits the beams into this many searches, run in turn.")
    diversity_penalty: float = Field(
        0.0, ge=0, le=1e6, description="Subtracted from a token for each beam of an earlier group that just took it."
    )

    @property
    def samples(self) -> bool:
        return self.do_sample

    @property
    def width(self) -> int:
        return self.num_beams // self.num_beam_groups

    def rows(self, outputs: int) -> int:
        return self.num_beams

    def check(self, outputs: int, stages: Sequence[Stage]) -> None:
        if outputs > self.num_beams:
            raise ValueError(f"num_return_sequences is {outputs}, above num_beams, {self.num_beams}; raise num_beams")
        if self.num_beams % self.num_beam_groups:
            raise ValueError(f"num_beam_groups must divide num_beams, {self.num_beams}")
        if self.diversity_penalty and self.num_beam_groups == 1:
            raise ValueError("diversity_penalty would be ignored; set num_beam_groups above 1")

    def search(self, job: Job, root: Branch) -> Search:
        groups = [Group([Hypothesis(0.0, root)]) for _ in range(self.num_beam_groups)]
        while running := [group for group in groups if group.live]:
            yield [branch for group in running for _, branch in group.live]
            taken: list[int] = []
            for group in running:
                diversity = [_Diversity(penalty=self.diversity_penalty, taken=[*taken])] if taken else []
                taken += self._advance(job, group, diversity)
        finished = (hypothesis for group in groups for hypothesis in group.finished)
        return [branch for _, branch in heapq.nlargest(job.rules.outputs, finished, key=self._score)]

    def _advance(self, job: Job, group: Group, first: Sequence[Stage]) -> list[int]:
        """One step of one group. Returns the tokens that its beams took."""
        live, ended = self._take(job, group, first)
        live.sort(key=lambda hypothesis: -hypothesis.total)
        group.finished = heapq.nlargest(self.width, group.finished + ended, key=self._score)
        hopes = live
        if self.num_beam_groups > 1:
            # With groups, transformers judges by the step's best candidate, even one that has just ended.
            hopes = live + ended
        group.live = [] if not live or self._can_stop(job, hopes, group.finished) else live
        return [branch.choice.token for _, branch in live + ended if branch.finish_reason not in ("eos", "stop")]

    def _take(self, job: Job, group: Group, first: Sequence[Stage]) -> tuple[list[Hypothesis], list[Hypothesis]]:
        """The best candidates that go on, and those that ended among the best."""
        is_last_step = group.live[0].branch.length + 1 == job.rules.limit
        candidates = self._candidates(job, group, first)
        live: list[Hypothesis] = []
        ended: list[Hypothesis] = []
        for place, candidate in enumerate(candidates, 1):
            hypothesis = candidate.take(job)
            if not hypothesis.branch.finish_reason:
                live.append(hypothesis)
                job.judge(hypothesis.branch, "kept")
            elif place <= self.width:
                ended.append(hypothesis)
                hypothesis.branch.score = self._score(hypothesis)
                job.judge(hypothesis.branch, "finished")
            else:
                job.judge(hypothesis.branch, "pruned")
            if len(live) == self.width or (is_last_step and place == self.width):
                break
        if job.trace and job.trace.weighs(group.live[0].branch.length + 1):
            for candidate in islice(candidates, self.width):
                job.judge(candidate.take(job).branch, "pruned")
        return live, ended

    def _candidates(self, job: Job, group: Group, first: Sequence[Stage]) -> Iterator[Candidate]:
        """Continuations of all live hypotheses, best first, for as far down as the caller reads."""
        count = max(2, 1 + len(job.rules.vocabulary.eos_ids)) * self.width
        each = [self._continuations(job, hypothesis, first, count) for hypothesis in group.live]
        drawn = heapq.merge(*each, key=lambda candidate: (-candidate.priority, candidate.token))
        best = sorted(islice(drawn, count), key=lambda candidate: (-candidate.total, candidate.token))
        if not best and not group.finished:
            job.options(group.live[0].branch)  # raises, naming the stage that left nothing
        return chain(best, drawn)

    def _continuations(self, job: Job, parent: Hypothesis, first: Sequence[Stage], count: int) -> Iterator[Candidate]:
        total, branch = parent
        options = job.options(branch, *first, may_be_empty=True)
        order = job.draws.perturb(options, branch.length, branch.stream()) if self.do_sample else options
        for token, priority in order.ranked(count):
            value = options.value(token) if self.do_sample else priority
            yield Candidate(total + value, token, branch, options, total + priority)

    def _can_stop(self, job: Job, hopes: list[Hypothesis], finished: list[Hypothesis]) -> bool:
        if len(finished) < self.width:
            return False
        if self.early_stopping is True:
            return True
        hopeful = self.early_stopping == "never" and self.length_penalty > 0
        length = job.rules.max_new_tokens if hopeful else hopes[0].branch.length
        return self._normalise(max(total for total, _ in hopes), length) <= self._score(finished[-1])

    def _score(self, hypothesis: Hypothesis) -> float:
        return self._normalise(hypothesis.total, hypothesis.branch.length)

    def _normalise(self, total: float, length: int) -> float:
        size = (5 + length) / 6 if self.length_norm == "gnmt" else length
        return float(total / size**self.length_penalty)


class _Diversity(Stage):
    """The paper's Hamming diversity."""

    key = "diversity_penalty"

    penalty: float
    taken: list[int]

    def apply(self, options: Options, branch: Branch) -> Options:
        return options.shifted(self.taken, np.full(len(self.taken), -self.penalty))
