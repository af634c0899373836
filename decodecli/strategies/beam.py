"""Beam search, and its diverse form: Vijayakumar et al. (2018), "Diverse Beam Search"."""

import heapq
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import ClassVar, Literal, NamedTuple

import numpy as np
from pydantic import Field

from decodecli.decoding.rules import Rules
from decodecli.decoding.strategy import MAX_BEAMS
from decodecli.errors import DecodeError
from decodecli.plugin import Branch, Column, Job, Options, Search, Stage, Strategy


class Hypothesis(NamedTuple):
    total: float  # The sum of its tokens' log-probabilities, after the stages.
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
    """One group of diverse beam search. Plain beam search has a single group."""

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

    num_beams: int = Field(4, ge=1, le=MAX_BEAMS, description="The number of hypotheses that beam search keeps.")
    length_penalty: float = Field(
        1.0, ge=-20, le=20, description="Scores are divided by the length to this power. Higher favours longer outputs."
    )
    length_norm: Literal["power", "gnmt"] = Field(
        "power", description="The length that `length_penalty` uses: L for power, or (5 + L) / 6 for gnmt."
    )
    early_stopping: bool | Literal["never"] = Field(
        False,
        description="Once `num_beams` outputs have finished, the search stops at once (true), when a better one is "
        "unlikely (false), or when a better one is impossible (never).",
    )
    do_sample: bool = Field(False, description="Samples the candidates instead of taking the best, and allows filters.")
    num_beam_groups: int = Field(
        1, ge=1, description="Splits the beams into this many groups, for diverse beam search."
    )
    diversity_penalty: float = Field(
        0.0, ge=0, le=1e6, description="Subtracted from a token for each beam of an earlier group that just chose it."
    )

    @property
    def samples(self) -> bool:
        return self.do_sample

    @property
    def width(self) -> int:
        return self.num_beams // self.num_beam_groups

    def rows(self, outputs: int) -> int:
        return self.num_beams

    def top_tokens_needed(self, rules: Rules) -> float:
        # Noise and the diversity penalty may change any token. Merging the beams reads one candidate ahead.
        return math.inf if self.do_sample or self.num_beam_groups > 1 else self._candidate_count(rules) + 1

    def _candidate_count(self, rules: Rules) -> int:
        """Enough candidates to fill the beam, even if every EOS is among the best."""
        return max(2, 1 + len(rules.vocabulary.eos_ids)) * self.width

    def check(self, outputs: int, stages: Sequence[Stage]) -> None:
        if outputs > self.num_beams:
            cause = f"num_return_sequences is {outputs}, above num_beams, {self.num_beams}"
            raise DecodeError(cause, "raise num_beams", key="num_return_sequences")
        if self.num_beams % self.num_beam_groups:
            raise DecodeError(f"num_beam_groups must divide num_beams, {self.num_beams}", key="num_beam_groups")
        if self.diversity_penalty and self.num_beam_groups == 1:
            raise DecodeError(
                "diversity_penalty would be ignored", "set num_beam_groups above 1", key="diversity_penalty"
            )

    def search(self, job: Job, root: Branch) -> Search:
        groups = [Group([Hypothesis(0.0, root)]) for _ in range(self.num_beam_groups)]
        while running := [group for group in groups if group.live]:
            yield [branch for group in running for _, branch in group.live]
            taken: list[int] = []
            first = running[0].live[0].branch
            for group in running:
                diversity = [_Diversity(penalty=self.diversity_penalty, taken=[*taken])] if taken else []
                taken += self._advance(job, group, diversity)
            if not any(group.live or group.finished for group in groups):
                job.options(first)  # This raises, and names the stage that removed every token.
        finished = (hypothesis for group in groups for hypothesis in group.finished)
        return [branch for _, branch in heapq.nlargest(job.rules.outputs, finished, key=self._score)]

    def _advance(self, job: Job, group: Group, extra_stages: Sequence[Stage]) -> list[int]:
        """One step of one group. Returns the tokens that its beams took."""
        live, ended = self._take(job, group, extra_stages)
        live.sort(key=lambda hypothesis: -hypothesis.total)
        group.finished = heapq.nlargest(self.width, group.finished + ended, key=self._score)
        contenders = live
        if self.num_beam_groups > 1:
            # With groups, transformers judges by the step's best candidate, even one that has just ended.
            contenders = live + ended
        group.live = [] if not live or self._can_stop(job, contenders, group.finished) else live
        return [branch.choice.token for _, branch in live + ended if branch.finish_reason not in ("eos", "stop")]

    def _take(self, job: Job, group: Group, extra_stages: Sequence[Stage]) -> tuple[list[Hypothesis], list[Hypothesis]]:
        """Extend the best candidates. Returns those that continue, and those that finished while ranked in the beam."""
        is_last_step = group.live[0].branch.length + 1 == job.rules.limit
        candidates = self._candidates(job, group, extra_stages)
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
        if job.trace and job.trace.explains(group.live[0].branch.length + 1):
            for candidate in islice(candidates, self.width):
                job.judge(candidate.take(job).branch, "pruned")
        return live, ended

    def _candidates(self, job: Job, group: Group, extra_stages: Sequence[Stage]) -> Iterator[Candidate]:
        """Continuations of all live hypotheses, best first. They are generated lazily."""
        count = self._candidate_count(job.rules)
        each = [self._continuations(job, hypothesis, extra_stages, count) for hypothesis in group.live]
        drawn = heapq.merge(*each, key=lambda candidate: (-candidate.priority, candidate.token))
        best = sorted(islice(drawn, count), key=lambda candidate: (-candidate.total, candidate.token))
        return chain(best, drawn)

    def _continuations(
        self, job: Job, parent: Hypothesis, extra_stages: Sequence[Stage], count: int
    ) -> Iterator[Candidate]:
        total, branch = parent
        options = job.options(branch, *extra_stages, may_be_empty=True)
        order = job.draws.perturb(options, branch.length, branch.stream()) if self.do_sample else options
        for token, priority in order.ranked(count):
            value = options.value(token) if self.do_sample else priority
            yield Candidate(total + value, token, branch, options, total + priority)

    def _can_stop(self, job: Job, contenders: list[Hypothesis], finished: list[Hypothesis]) -> bool:
        if len(finished) < self.width:
            return False
        if self.early_stopping is True:
            return True
        assumes_longest = self.early_stopping == "never" and self.length_penalty > 0
        length = job.rules.max_new_tokens if assumes_longest else contenders[0].branch.length
        return self._normalise(max(total for total, _ in contenders), length) <= self._score(finished[-1])

    def _score(self, hypothesis: Hypothesis) -> float:
        return self._normalise(hypothesis.total, hypothesis.branch.length)

    def _normalise(self, total: float, length: int) -> float:
        size = (5 + length) / 6 if self.length_norm == "gnmt" else length
        return float(total / size**self.length_penalty)


class _Diversity(Stage):
    """The paper's Hamming diversity penalty, on tokens that earlier groups chose at this step."""

    key = "diversity_penalty"

    penalty: float
    taken: list[int]

    def apply(self, options: Options, branch: Branch) -> Options:
        return options.shifted(self.taken, np.full(len(self.taken), -self.penalty))
