import heapq
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from typing import Literal, NamedTuple

from pydantic import Field

from decodecli.core.algorithm import Search, Stage, Strategy
from decodecli.core.branch import Branch
from decodecli.core.job import Job
from decodecli.core.options import Options


class Hypothesis(NamedTuple):
    total: float  # the sum of its tokens' values
    branch: Branch


class Candidate(NamedTuple):
    total: float
    token: int
    parent: Branch
    options: Options
    priority: float  # `total`, plus Gumbel noise when sampling


class Beam(Strategy):
    """Keep the B best partial outputs at every step."""

    key = "beam"
    ranks_outputs = True
    on_logprobs = True

    num_beams: int = Field(4, ge=1, le=4096, description="Hypotheses kept at each step.")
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

    @property
    def samples(self) -> bool:
        return self.do_sample

    @property
    def rows(self) -> int:
        return self.num_beams

    def check(self, outputs: int, stages: Sequence[Stage]) -> None:
        if outputs > self.num_beams:
            raise ValueError(f"num_return_sequences is {outputs}, above num_beams, {self.num_beams}; raise num_beams")

    def search(self, job: Job, root: Branch) -> Search:
        live, finished = [Hypothesis(0.0, root)], list[Hypothesis]()
        while live and not self._can_stop(job, live[0], finished):
            yield [branch for _, branch in live]
            last_step = live[0].branch.length + 1 == job.task.limit
            candidates, live = self._candidates(job, live, required=not finished), []
            for place, (total, token, parent, options, _) in enumerate(candidates):
                branch = job.extend(parent, token, options, beam_sum=total)
                if not branch.finish_reason:
                    live.append(Hypothesis(total, branch))
                elif place < self.num_beams:
                    branch.score = self._normalise(total, branch.length)
                    finished.append(Hypothesis(total, branch))
                job.judge(
                    branch, "kept" if not branch.finish_reason else "finished" if place < self.num_beams else "pruned"
                )
                if len(live) == self.num_beams or (last_step and place + 1 == self.num_beams):
                    break
            for total, token, parent, options, _ in islice(candidates, self.num_beams if job.trace else 0):
                job.judge(job.extend(parent, token, options, beam_sum=total), "pruned")
            live.sort(key=lambda hypothesis: -hypothesis.total)
            finished = heapq.nlargest(self.num_beams, finished, key=self._score)
        return [branch for _, branch in finished[: job.task.outputs]]

    def _candidates(self, job: Job, live: list[Hypothesis], *, required: bool) -> Iterator[Candidate]:
        """Continuations of all live hypotheses, best first, for as far down as the caller reads."""
        width = max(2, 1 + len(job.task.vocabulary.eos_ids)) * self.num_beams
        each = [self._continuations(job, hypothesis, width) for hypothesis in live]
        drawn = heapq.merge(*each, key=lambda candidate: (-candidate.priority, candidate.token))
        first = sorted(islice(drawn, width), key=lambda candidate: (-candidate.total, candidate.token))
        if required and not first:
            job.options(live[0].branch)  # raises, naming the stage that left nothing
        return chain(first, drawn)

    def _continuations(self, job: Job, hypothesis: Hypothesis, expected: int) -> Iterator[Candidate]:
        total, branch = hypothesis
        options = job.options(branch, may_be_empty=True)
        order = job.draws.perturb(options, branch.length, branch.tokens()) if self.do_sample else options
        for token, priority in order.ranked(expected):
            value = options.value(token) if self.do_sample else priority
            yield Candidate(total + value, token, branch, options, total + priority)

    def _can_stop(self, job: Job, best_live: Hypothesis, finished: list[Hypothesis]) -> bool:
        if len(finished) < self.num_beams:
            return False
        if self.early_stopping is True:
            return True
        hopeful = self.early_stopping == "never" and self.length_penalty > 0
        length = job.task.max_new_tokens if hopeful else best_live.branch.length
        return self._normalise(best_live.total, length) <= self._score(finished[-1])

    def _score(self, hypothesis: Hypothesis) -> float:
        return self._normalise(hypothesis.total, hypothesis.branch.length)

    def _normalise(self, total: float, length: int) -> float:
        return float(total / ((5 + length) / 6 if self.length_norm == "gnmt" else length) ** self.length_penalty)
