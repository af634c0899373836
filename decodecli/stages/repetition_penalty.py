import numpy as np
from pydantic import Field

from decodecli.decoding.history import seen
from decodecli.plugin import Branch, Options, Stage


class RepetitionPenalty(Stage):
    """Keskar et al. (2019), with the sign rule of transformers."""

    key = "repetition_penalty"
    order = 10

    repetition_penalty: float = Field(
        1.0, ge=1e-6, le=1e6, description="Divides a repeated token's logit if it is positive, and else multiplies it."
    )

    repetition_window: int = Field(
        0, ge=0, description="The repetition penalty looks at only this many of the latest tokens; 0 looks at all."
    )

    def apply(self, options: Options, branch: Branch) -> Options:
        tokens, _ = seen(branch, self.repetition_window, with_prompt=True)
        positions = options.positions(tokens)
        before = options.values[positions]
        values = options.values.copy()
        values[positions] = np.where(before > 0, before / self.repetition_penalty, before * self.repetition_penalty)
        return options.with_values(values)
