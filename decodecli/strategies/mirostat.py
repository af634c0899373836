"""Mirostat 2: Basu et al. (2021), "Mirostat: A Neural Text Decoding Algorithm that Directly Controls Perplexity"."""

import math
from collections.abc import Sequence
from typing import ClassVar

from pydantic import Field

from decodecli.decoding.branch import Choice
from decodecli.models.runners.contract import ModelShape
from decodecli.models.vocabulary import Vocabulary
from decodecli.plugin import Branch, Column, Options, Stage
from decodecli.strategies.sample import Sample

_BIT = math.log(2)  # One bit, in nats.


class Mirostat(Sample):
    """Remove tokens more surprising than a bound, and steer the bound to keep the mean surprise on target."""

    key = "mirostat"
    record_columns: ClassVar = {
        "mu": Column("mu", "the most surprise allowed, in bits"),
    }

    mirostat_tau: float = Field(5.0, ge=0, le=1000, description="Mirostat's target surprisal, in bits.")
    mirostat_eta: float = Field(0.1, ge=0, le=1000, description="Mirostat's learning rate.")

    def pipeline(self, stages: Sequence[Stage], vocabulary: Vocabulary, shape: ModelShape) -> list[Stage]:
        return [*stages, _Bound(target=self.mirostat_tau, rate=self.mirostat_eta)]


class _Bound(Stage):
    """Each token records the bound `mu` that it was sampled under, so the next bound needs no other state."""

    key = "mirostat_tau"

    target: float
    rate: float

    def apply(self, options: Options, branch: Branch) -> Options:
        while branch.parent and not _was_drawn(branch.choice):
            branch = branch.parent
        mu = 2 * self.target
        if branch.last:
            surprise = -branch.last.final_logprob / _BIT
            mu = branch.last.terms["mu"] - self.rate * (surprise - self.target)
        kept = options.at_least(options.log_total - mu * _BIT)
        return kept.with_values(kept.values, mu=mu)


def _was_drawn(choice: Choice) -> bool:
    """A forced token, or a scored token that the stages had removed, was not sampled and does not move the bound."""
    return not choice.forced and choice.final_logprob > -math.inf
