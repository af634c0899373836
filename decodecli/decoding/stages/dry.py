from typing import Annotated

import numpy as np
from pydantic import Field

from decodecli.decoding.algorithm import Stage
from decodecli.decoding.branch import Branch
from decodecli.decoding.options import Options
from decodecli.decoding.text import label

_LARGEST_PENALTY = 1e30  # still finite in float32


class DontRepeatYourself(Stage):
    """Penalises a token that would extend a repeat, exponentially in the repeat's length."""

    key = "dry_multiplier"
    alias = "dry"
    order = 15

    dry_multiplier: float = Field(
        0.0, ge=0, description="Subtracted from a token that would extend a repeat of the allowed length; 0 is off."
    )
    dry_base: float = Field(1.75, ge=1, description="Multiplies that for each further token of the repeat.")
    dry_allowed_length: int = Field(2, ge=1, description="The shortest repeat whose extension is penalised.")
    dry_sequence_breakers: list[Annotated[str, Field(min_length=1)]] = Field(
        ["\n", ":", '"', "*"], description="A token holding one of these ends a repeat, and is never penalised."
    )
    dry_window: int = Field(0, ge=0, description="Looks at only this many of the latest tokens; 0 is all.")

    def apply(self, options: Options, branch: Branch) -> Options:
        history, codec = branch.history()[-self.dry_window :], branch.job.task.vocabulary.codec

        def breaks(token: int) -> bool:
            return any(breaker in label(codec, token) for breaker in self.dry_sequence_breakers)

        longest: dict[int, int] = {}  # for each token, the longest repeat that it would extend
        followers = np.arange(len(history))  # positions whose predecessors match the history's end so far
        for length in range(1, len(history)):
            followers = followers[followers >= length]
            followers = followers[history[followers - length] == history[-length]]
            if not len(followers) or breaks(int(history[-length])):
                break
            if length >= self.dry_allowed_length:
                longest.update(dict.fromkeys(np.unique(history[followers]).tolist(), length))

        tokens = [token for token in longest if not breaks(token)]
        excess = np.array([longest[token] - self.dry_allowed_length for token in tokens], np.float64)
        return options.shifted(tokens, -np.minimum(self.dry_multiplier * self.dry_base**excess, _LARGEST_PENALTY))
