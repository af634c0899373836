import numpy as np
from pydantic import Field

from decodecli.plugin import Branch, Options, Stage


class Smoothing(Stage):
    """Quadratic sampling evens out the best few tokens, and pushes the rest further down."""

    key = "smoothing_factor"
    alias = "smoothing"
    order = 107
    sampling = True
    replaceable = True

    smoothing_factor: float = Field(
        0.0, ge=0, le=1e6, description="Lowers each logit by this times its squared distance from the top; 0 is off."
    )
    smoothing_curve: float = Field(
        1.0, ge=1, le=1e3, description="Above 1, adds a cubic term. Above 3, it can reorder tokens."
    )

    def apply(self, options: Options, branch: Branch) -> Options:
        present = options.present()
        peak = present.moments.peak
        below = present.values.astype(np.float64) - peak
        square = self.smoothing_factor * (3 - self.smoothing_curve) / 2
        cube = self.smoothing_factor * (self.smoothing_curve - 1) / 2
        return present.with_values(peak + below**2 * (cube * below - square))
