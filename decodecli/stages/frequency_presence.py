"""OpenAI's frequency and presence penalties."""

import numpy as np
from pydantic import Field

from decodecli.decoding.history import seen
from decodecli.plugin import Branch, Options, Stage


class _Counting(Stage):
    count_prompt: bool = Field(False, description="Whether the frequency and presence penalties count the prompt too.")
    count_window: int = Field(
        0, ge=0, description="The frequency and presence penalties count only this many tokens back; 0 counts all."
    )


class FrequencyPenalty(_Counting):
    key = "frequency_penalty"
    order = 12

    frequency_penalty: float = Field(
        0.0, ge=-1e6, le=1e6, description="Subtracted from a token's logit for each time that the token has appeared."
    )

    def apply(self, options: Options, branch: Branch) -> Options:
        tokens, counts = seen(branch, self.count_window, with_prompt=self.count_prompt)
        return options.shifted(tokens, -self.frequency_penalty * counts)


class PresencePenalty(_Counting):
    key = "presence_penalty"
    order = 13

    presence_penalty: float = Field(
        0.0, ge=-1e6, le=1e6, description="Subtracted once from the logit of each token that has appeared."
    )

    def apply(self, options: Options, branch: Branch) -> Options:
        tokens, _ = seen(branch, self.count_window, with_prompt=self.count_prompt)
        return options.shifted(tokens, np.full(len(tokens), -self.presence_penalty))
