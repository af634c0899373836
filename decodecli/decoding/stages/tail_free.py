import numpy as np
from pydantic import Field

from decodecli.decoding.branch import Branch
from decodecli.decoding.options import ROUNDING, Options
from decodecli.decoding.stage import Stage
from decodecli.models.arrays import largest


class TailFree(Stage):
    """Bricken (2019): the tail starts where the sorted probabilities stop bending."""

    key = "tfs"
    order = 180
    sampling = True

    tfs: float = Field(
        1.0, ge=0, le=1, description="Keeps tokens until this share of the sorted probabilities' curvature; 1 is off."
    )

    def apply(self, options: Options, branch: Branch) -> Options:
        descending = np.exp(np.sort(options.present().logprobs())[::-1].astype(np.float64))
        curvature = np.cumsum(np.abs(np.diff(descending, 2)))  # The first sum is the second token's.
        if not curvature.any():
            return options
        allowed = self.tfs * curvature[-1]
        # The allowance for rounding is a share of each token's own term, so it vanishes in a long tail.
        within = curvature - ROUNDING * np.diff(curvature, prepend=0) <= allowed
        return options.keep(largest(options.values, 1 + int(np.count_nonzero(within))))
