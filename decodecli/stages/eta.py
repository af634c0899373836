import math

from pydantic import Field

from decodecli.plugin import Branch, Options, Stage


class Eta(Stage):
    """Hewitt et al. (2022)."""

    key = "eta_cutoff"
    order = 170
    sampling = True

    eta_cutoff: float = Field(0.0, ge=0, lt=1, description="Removes tokens below min(η, √η · exp(-entropy)).")

    def apply(self, options: Options, branch: Branch) -> Options:
        log_eta = math.log(self.eta_cutoff)
        return options.at_least(options.log_total + min(log_eta, log_eta / 2 - options.moments.entropy))
