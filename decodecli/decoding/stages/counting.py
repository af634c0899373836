import numpy as np
from pydantic import Field

from decodecli.decoding.algorithm import Stage
from decodecli.decoding.branch import Branch
from decodecli.decoding.options import Options
from decodecli.models.arrays import Ints


class _Counting(Stage):
    count_prompt: bool = Field(False, description="Whether the frequency and presence penalties count the prompt too.")
    count_window: int = Field(0, ge=0, description="They count only this many of the latest tokens; 0 is all.")

    def counts(self, branch: Branch) -> tuple[Ints, Ints]:
        seen = branch.history() if self.count_prompt else np.array(branch.tokens(), np.int64)
        return np.unique(seen[-self.count_window :], return_counts=True)


class FrequencyPenalty(_Counting):
    key = "frequency_penalty"
    order = 12

    frequency_penalty: float = Field(
        0.0, ge=-1e6, le=1e6, description="Subtracted from a token's value for each time that it was seen."
    )

    def apply(self, options: Options, branch: Branch) -> Options:
        tokens, counts = self.counts(branch)
        return options.shifted(tokens, -self.frequency_penalty * counts)


class PresencePenalty(_Counting):
    key = "presence_penalty"
    order = 13

    presence_penalty: float = Field(0.0, ge=-1e6, le=1e6, description="Subtracted once from a seen token's value.")

    def apply(self, options: Options, branch: Branch) -> Options:
        tokens, _ = self.counts(branch)
        return options.shifted(tokens, np.full(len(tokens), -self.presence_penalty))
