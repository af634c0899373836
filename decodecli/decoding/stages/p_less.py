import numpy as np
from pydantic import Field

from decodecli.decoding.branch import Branch
from decodecli.decoding.options import ROUNDING, Options
from decodecli.decoding.stage import Stage


class PLess(Stage):
    """A token stays if it is at least as likely as two draws are to agree."""

    key = "p_less"
    order = 142
    sampling = True

    p_less: bool = Field(False, description="Keeps tokens whose probability is at least the sum of all squared ones.")

    def apply(self, options: Options, branch: Branch) -> Options:
        weights = np.exp(options.values.astype(np.float64) - options.moments.peak)
        floor = np.square(weights).sum() / weights.sum()
        return options.keep(weights >= floor * (1 - ROUNDING))
