import math

from pydantic import Field

from decodecli.plugin import Branch, Options, Stage


class Epsilon(Stage):
    """Hewitt et al. (2022)."""

    key = "epsilon_cutoff"
    order = 160
    sampling = True

    epsilon_cutoff: float = Field(0.0, ge=0, lt=1, description="Removes tokens whose probability is below this.")

    def apply(self, options: Options, branch: Branch) -> Options:
        return options.at_least(options.log_total + math.log(self.epsilon_cutoff))
