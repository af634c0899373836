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
        0.0,
        ge=0,
        le=1,
        description="XTC (exclude top choices): the chance at each step of removing every token at or above "
        "`xtc_threshold`, except the least likely of them.",
    )
    xtc_threshold: float = Field(
        0.1, gt=0, le=1, description="XTC counts a token of at least this probability as a top choice."
    )

    @property
    def by_chance(self) -> bool:
        return self.xtc_probability < 1

    def apply(self, options: Options, branch: Branch) -> Options:
        if self.random_numbers(branch)[0] >= self.xtc_probability:
            return options
        top = options.keep(options.logprobs() >= math.log(self.xtc_threshold) - ROUNDING)
        return options.remove(top.head(len(top.ids))[:-1])
