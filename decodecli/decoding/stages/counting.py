"""Penalties on the tokens that were seen, and the count that they share."""

import numpy as np
from pydantic import Field

from decodecli.decoding.branch import Branch
from decodecli.decoding.options import Options
from decodecli.decoding.stage import Stage
from decodecli.models.arrays import Ints


def seen(branch: Branch, window: int, *, with_prompt: bool) -> tuple[Ints, Ints]:
    """The tokens among the latest `window` (0 is all), ascending, and how often each came."""
    rules = branch.job.rules
    skipped = 0 if with_prompt else len(rules.start)

    def first() -> Ints:
        tokens = np.array(rules.start[skipped:][-window:], np.int64)
        return np.bincount(tokens, minlength=rules.vocabulary.size).astype(np.int32)

    def after(counts: Ints, child: Branch) -> Ints:
        counts = counts.copy()
        counts[child.choice.token] += 1
        # The path of the branch that was asked about runs through `child`, so its history serves.
        leaving = len(rules.start) + child.length - 1 - window
        if window and leaving >= skipped:
            counts[branch.history()[leaving]] -= 1
        return counts

    counts = branch.fold(("seen", window, with_prompt), first, after)  # [vocabulary]
    tokens = np.flatnonzero(counts > 0)
    return tokens, counts[tokens]


class _Counting(Stage):
    count_prompt: bool = Field(False, description="Whether the frequency and presence penalties count the prompt too.")
    count_window: int = Field(0, ge=0, description="They count only this many of the latest tokens; 0 is all.")


class FrequencyPenalty(_Counting):
    key = "frequency_penalty"
    order = 12

    frequency_penalty: float = Field(
        0.0, ge=-1e6, le=1e6, description="Subtracted from a token's value for each time that it was seen."
    )

    def apply(self, options: Options, branch: Branch) -> Options:
        tokens, counts = seen(branch, self.count_window, with_prompt=self.count_prompt)
        return options.shifted(tokens, -self.frequency_penalty * counts)


class PresencePenalty(_Counting):
    key = "presence_penalty"
    order = 13

    presence_penalty: float = Field(0.0, ge=-1e6, le=1e6, description="Subtracted once from a seen token's value.")

    def apply(self, options: Options, branch: Branch) -> Options:
        tokens, _ = seen(branch, self.count_window, with_prompt=self.count_prompt)
        return options.shifted(tokens, np.full(len(tokens), -self.presence_penalty))
