import math

from pydantic import Field

from decodecli.decoding.options import ROUNDING
from decodecli.plugin import Branch, Options, Stage


class ExcludeTopChoices(Stage):
    key = "xtc_probability"
    alias = "xtc"
    order = 200
    sampling = True

    xtc_probability: float = Field(
        0.0, ge=0, le=1, description="XTC: the chance at each step of removing all top choices but the least likely."
    )
    xtc_threshold: float = Field(
        0.1, gt=0, le=1, description="The probability from which XTC counts a token as a top choice."
    )

    @property
    def by_chance(self) -> bool:
        return self.xtc_probability < 1

    def apply(self, options: Options, branch: Branch) -> Options:
        if self.random_numbers(branch)[0] >= self.xtc_probability:
            return options
        top = options.keep(options.logprobs() >= math.log(self.xtc_threshold) - ROUNDING)
        return options.remove(top.head(len(top.ids))[:-1])
