import math

from pydantic import Field

from decodecli.plugin import Branch, Options, Stage


class TopA(Stage):
    key = "top_a"
    order = 190
    sampling = True

    top_a: float = Field(0.0, ge=0, le=1, description="Removes tokens below this times the top probability squared.")

    def apply(self, options: Options, branch: Branch) -> Options:
        log_top = -options.moments.log_sum
        return options.at_least(options.log_total + math.log(self.top_a) + 2 * log_top)
