import math
from typing import Self

from pydantic import Field, model_validator

from decodecli.errors import DecodeError
from decodecli.plugin import Branch, Options, Stage
from decodecli.stages.temperature import Temperature


class DynamicTemperature(Stage):
    """A temperature that is low where the model is confident, and high where it is not."""

    key = "dynatemp_high"
    alias = "dynatemp"
    order = 105
    sampling = True

    dynatemp_high: float | None = Field(
        None, ge=0, le=1e6, description="Turns on a temperature that rises with the entropy, up to this value."
    )
    dynatemp_low: float = Field(0.0, ge=0, le=1e6, description="The dynamic temperature at zero entropy.")
    dynatemp_exponent: float = Field(
        1.0, ge=0, description="The exponent of the normalised entropy in dynamic temperature."
    )

    @model_validator(mode="after")
    def _low_is_below_high(self) -> Self:
        if self.dynatemp_high is not None and self.dynatemp_low > self.dynatemp_high:
            raise DecodeError("dynatemp_high is below dynatemp_low", "swap them", key="dynatemp_high")
        return self

    def apply(self, options: Options, branch: Branch) -> Options:
        if options.kept < 2 or self.dynatemp_high is None:
            return options
        share = min(max(options.moments.entropy / math.log(options.kept), 0.0), 1.0)
        temperature = self.dynatemp_low + (self.dynatemp_high - self.dynatemp_low) * share**self.dynatemp_exponent
        tempered = Temperature(temperature=temperature).apply(options, branch)
        return tempered.with_values(tempered.values, temperature=temperature)
