"""Teacher forcing: a search that takes the given tokens, and says what the stages made of each."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from decodecli.decoding.branch import Branch
from decodecli.decoding.job import Job
from decodecli.decoding.options import Options
from decodecli.decoding.strategy import Search, Strategy
from decodecli.decoding.trace import Staged, removed_by
from decodecli.models.arrays import Floats


def follow(job: Job, root: Branch, judge: Strategy | None = None) -> Search:
    """With a `judge`, each token also says whether that strategy could have taken it."""
    branch = root
    for token in job.rules.given:
        yield [branch]
        trail = job.trail(branch)
        branch = job.extend(branch, token, trail[-1].options)
        branch.choice.terms["mass_before"] = _mass_before(trail[0].options, token)
        if judge is not None:
            branch.choice.terms.update(_verdict(job, judge, trail, token))
    branch.finish_reason = "eos" if branch.choice.token in job.rules.vocabulary.eos_ids else "length"
    return [branch]


def predict(first: int, take: Callable[[Floats], None], job: Job, root: Branch) -> Search:
    """Hand over the model's whole prediction, as log-probabilities, for each given token from position `first` on."""
    branch = root
    for position, token in enumerate(job.rules.given):
        yield [branch]
        raw = Options.of(branch.prediction.logits)
        if position >= first:
            take(raw.logprobs())
        branch = job.extend(branch, token, raw)
    return [branch]


def _mass_before(raw: Options, token: int) -> float:
    """The probability of the tokens that rank above it. Top-p keeps a token when p is more than this."""
    value = raw.value(token)
    ranks_above = (raw.values > value) | ((raw.values == value) & (raw.ids < token))
    logprobs = raw.values[ranks_above].astype(np.float64) - raw.log_total
    return min(float(np.exp(logprobs).sum()), 1.0)


def _verdict(job: Job, judge: Strategy, trail: Sequence[Staged], token: int) -> dict[str, Any]:
    remover = removed_by(trail, token)
    by_chance = any(stage.by_chance and stage.name == remover for stage in job.stages)
    return {"removed_by": remover, "possible": by_chance or judge.can_choose(trail[-1].options, token)}
