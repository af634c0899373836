import numpy as np
from pydantic import Field

from decodecli.decoding.options import ROUNDING
from decodecli.plugin import Branch, Options, Stage


class PLess(Stage):
    """The threshold is the probability that two independent samples are the same token."""

    key = "p_less"
    order = 142
    sampling = True
    replaceable = True

    p_less: bool = Field(
        False, description="Keeps tokens whose probability is at least the sum of squared probabilities."
    )

    def apply(self, options: Options, branch: Branch) -> Options:
        weights = np.exp(options.values.astype(np.float64) - options.moments.peak)
        floor = np.square(weights).sum() / weights.sum()
        return options.keep(weights >= floor * (1 - ROUNDING))
