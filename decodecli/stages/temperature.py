import math

import numpy as np
from pydantic import Field

from decodecli.plugin import Branch, Options, Stage


class Temperature(Stage):
    key = "temperature"
    order = 100
    sampling = True

    temperature: float = Field(
        1.0, ge=0, description="Divides the logits: below 1 is more focused, above 1 more random, 0 is greedy."
    )

    @property
    def leaves_one_token(self) -> bool:
        return self.temperature == 0

    def top_tokens_needed(self, wanted: float) -> float:
        if self.temperature == 0:
            return 1
        return math.inf if self._is_extreme else wanted

    @property
    def _is_extreme(self) -> bool:
        return not 1e-3 <= self.temperature <= 1e3

    def apply(self, options: Options, branch: Branch) -> Options:
        if self.temperature == 0:
            return options.top(1)
        if not self._is_extreme:
            return options.divided_by(self.temperature)
        # An extreme temperature would overflow or underflow float32. It is clamped where the distribution stops
        # changing, so that applying two temperatures still fits in float64.
        return options.with_values(options.values.astype(np.float64) / min(max(self.temperature, 1e-55), 1e55))
