import numpy as np
from pydantic import Field

from decodecli.decoding.options import ROUNDING
from decodecli.models.arrays import largest
from decodecli.plugin import Branch, Options, Stage


class TailFree(Stage):
    """Bricken (2019): the tail starts where the curve of the sorted probabilities flattens."""

    key = "tfs"
    order = 180
    sampling = True

    tfs: float = Field(
        1.0,
        ge=0,
        le=1,
        description="Tail-free sampling: cuts the tail where the sorted probabilities flatten. Lower cuts more.",
    )

    def apply(self, options: Options, branch: Branch) -> Options:
        descending = np.exp(np.sort(options.present().logprobs())[::-1].astype(np.float64))
        curvature = np.cumsum(np.abs(np.diff(descending, 2)))  # Entry 0 belongs to the second token.
        if not curvature.any():
            return options
        allowed = self.tfs * curvature[-1]
        # The rounding tolerance is relative to each token's own term, so that it cannot admit a long tail.
        within = curvature - ROUNDING * np.diff(curvature, prepend=0) <= allowed
        return options.keep(largest(options.values, 1 + int(np.count_nonzero(within))))
