"""Teacher forcing: searches that take the given tokens instead of choosing, for `score` and for replays."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from decodecli.decoding.branch import Branch
from decodecli.decoding.job import Job, Search
from decodecli.decoding.options import Options
from decodecli.decoding.strategy import Strategy
from decodecli.decoding.trace import Staged, removed_by
from decodecli.models.arrays import Floats


class TeacherForcing(Strategy):
    """Runs the stages at each given token, and records what they would have done with it."""

    judged_by: Strategy | None = None  # If set, each token also records whether this strategy could have chosen it.

    @property
    def follows_one_path(self) -> bool:
        return False  # Methods must not backtrack or draft here, since every token is given.

    def search(self, job: Job, root: Branch) -> Search:
        branch = root
        for token in job.rules.given:
            yield [branch]
            trail = job.trail(branch)
            branch = job.extend(branch, token, trail[-1].options)
            branch.choice.final_entropy = None  # Nothing was drawn.
            branch.choice.terms["mass_before"] = _mass_before(trail[0].options, token)
            if self.judged_by is not None:
                branch.choice.terms.update(_verdict(job, self.judged_by, trail, token))
        branch.finish_reason = "eos" if branch.choice.token in job.rules.vocabulary.eos_ids else "length"
        return [branch]


class Distributions(TeacherForcing):
    """Runs no stages, and passes the model's log-probabilities [vocabulary] at each given token to `receive`."""

    receive: Callable[[Floats], None]
    skip: int = 0  # This many tokens at the start are left out.
    logits: bool = False  # If true, the rows are not normalised.

    def search(self, job: Job, root: Branch) -> Search:
        branch = root
        for token in job.rules.given:
            yield [branch]
            raw = Options.of(branch.prediction.logits)
            if branch.length >= self.skip:
                self.receive(raw.values.copy() if self.logits else raw.logprobs())
            branch = job.extend(branch, token, raw)
        return [branch]


def _mass_before(raw: Options, token: int) -> float:
    """The total probability of the tokens that rank above `token`. Top-p keeps the token if p is larger than this."""
    value = raw.value(token)
    ranks_above = (raw.values > value) | ((raw.values == value) & (raw.ids < token))
    logprobs = raw.values[ranks_above].astype(np.float64) - raw.log_total
    return min(float(np.exp(logprobs).sum()), 1.0)


def _verdict(job: Job, strategy: Strategy, trail: Sequence[Staged], token: int) -> dict[str, Any]:
    remover = removed_by(trail, token)
    by_chance = any(stage.by_chance and stage.name == remover for stage in job.stages)
    return {"removed_by": remover, "possible": by_chance or strategy.can_choose(trail[-1].options, token)}
