import math

from pydantic import Field

from decodecli.plugin import Branch, Options, Stage


class MinP(Stage):
    """Nguyen et al. (2024)."""

    key = "min_p"
    order = 140
    sampling = True

    min_p: float = Field(
        0.0, ge=0, le=1, description="Removes tokens less likely than this times the top token; 0 is off."
    )

    def apply(self, options: Options, branch: Branch) -> Options:
        return options.at_least(options.moments.peak + math.log(self.min_p))
