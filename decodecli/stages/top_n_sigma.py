import numpy as np
from pydantic import Field

from decodecli.plugin import Branch, Options, Stage


class TopNSigma(Stage):
    """Tang et al. (2024)."""

    key = "top_n_sigma"
    order = 90
    sampling = True

    top_n_sigma: float = Field(
        0.0, ge=0, description="Keeps logits within this many standard deviations of the largest; 0 is off."
    )

    def apply(self, options: Options, branch: Branch) -> Options:
        deviation = float(options.present().values.std(dtype=np.float64))
        return options.at_least(options.moments.peak - self.top_n_sigma * deviation)
