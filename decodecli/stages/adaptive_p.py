"""Adaptive-p favours tokens whose probability is near a target, and adapts so that the chosen tokens average it."""

import math
from typing import ClassVar

import numpy as np
from pydantic import Field

from decodecli.plugin import Branch, Column, Method, Options

# The shape of the curve that turns a token's distance from the target into its new logit, as in llama.cpp.
_WIDTH = 0.3
_PEAK = 5
_SHARPNESS = 10


class AdaptiveP(Method):
    key = "adaptive_target"
    order = 300
    sampling = True
    replaceable = True
    only_for = ("sample", "top_k", "top_p")
    record_columns: ClassVar = {
        "adaptive_aim": Column("aim", "the probability that adaptive-p favoured"),
        "adaptive_p": Column("p before", "probability before adaptive-p"),
    }

    adaptive_target: float | None = Field(
        None,
        ge=0,
        le=1,
        description="Adaptive-p: favours tokens of about this probability. It runs last, and only under the "
        "strategies sample, top_k and top_p.",
    )
    adaptive_decay: float = Field(0.9, ge=0, le=0.99, description="The decay of adaptive-p's moving average.")

    def apply(self, options: Options, branch: Branch) -> Options:
        target = self.adaptive_target or 0.0
        first = target / (1 - self.adaptive_decay), 1 / (1 - self.adaptive_decay)
        total, weight = branch.fold(self.key, lambda: first, self._after_draw)
        aim = min(max(2 * target - total / weight, 0.0), 1.0)
        present = options.present()
        distance = np.abs(np.exp(present.logprobs().astype(np.float64)) - aim) / _WIDTH
        values = _PEAK - _SHARPNESS * distance**2 / (1 + distance)
        return present.with_values(values, adaptive_aim=aim, adaptive_p=lambda token: math.exp(present.logprob(token)))

    def _after_draw(self, sums: tuple[float, float], child: Branch) -> tuple[float, float]:
        """Update the moving average. Tokens that were not sampled, such as forced ones, are left out of it."""
        choice = child.choice
        if choice.forced or choice.final_logprob == -math.inf:
            return sums
        total, weight = sums
        return choice.terms["adaptive_p"] + self.adaptive_decay * total, 1 + self.adaptive_decay * weight
