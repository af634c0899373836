import numpy as np
from pydantic import Field

from decodecli.decoding.options import ROUNDING
from decodecli.models.arrays import largest, moments
from decodecli.plugin import Branch, Options, Stage

_HEAD = 100


class TopH(Stage):
    """Baghaei Potraghloo et al. (2025), as transformers has it: among the 100 likeliest tokens only."""

    key = "top_h"
    order = 110
    sampling = True

    top_h: float | None = Field(
        None,
        gt=0,
        le=1,
        description="Keeps the likeliest tokens while their terms add up to this share of the entropy.",
    )

    def apply(self, options: Options, branch: Branch) -> Options:
        head = largest(options.values, _HEAD)
        values = options.values[head].astype(np.float64)
        peak, log_sum, _ = moments(values)
        logprobs = values - peak - log_sum
        entropy = np.cumsum(-np.exp(logprobs) * logprobs)
        allowed = (self.top_h or 1) * entropy[-1] * (1 + ROUNDING)
        return options.keep(head[: max(1, np.count_nonzero(entropy <= allowed))])
