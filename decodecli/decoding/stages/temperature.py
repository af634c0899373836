import numpy as np
from pydantic import Field

from decodecli.decoding.branch import Branch
from decodecli.decoding.options import Options
from decodecli.decoding.stage import Stage


class Temperature(Stage):
    key = "temperature"
    order = 100
    sampling = True

    temperature: float = Field(
        1.0, ge=0, description="Divides the values: below 1 sharpens, above flattens, 0 is greedy."
    )

    @property
    def leaves_one_token(self) -> bool:
        return self.temperature == 0

    def apply(self, options: Options, branch: Branch) -> Options:
        if self.temperature == 0:
            return options.top(1)
        if 1e-3 <= self.temperature <= 1e3:
            return options.divided_by(self.temperature)
        # float32 would overflow or flush to zero. Past these bounds the distribution no longer changes,
        # and two temperatures in a row still fit in float64.
        return options.with_values(options.values.astype(np.float64) / min(max(self.temperature, 1e-55), 1e55))
