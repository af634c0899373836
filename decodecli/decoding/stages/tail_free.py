import numpy as np
from pydantic import Field

from decodecli.decoding.algorithm import Stage
from decodecli.decoding.branch import Branch
from decodecli.decoding.options import Options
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
        curvature = np.cumsum(np.abs(np.diff(descending, 2)))  # the first is the second token's
        if not curvature.any():
            return options
        return options.keep(largest(options.values, 1 + int(np.count_nonzero(curvature <= self.tfs * curvature[-1]))))
