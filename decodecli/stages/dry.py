import math
from typing import Annotated

import numpy as np
from pydantic import Field

from decodecli.decoding.detokenize import label
from decodecli.decoding.history import followers
from decodecli.decoding.string_index import MatchState
from decodecli.plugin import Branch, Options, Stage

_LARGEST_PENALTY = 1e30  # A penalty of this size is still finite in float32.


class DontRepeatYourself(Stage):
    """Penalises a token that would extend a repeat, exponentially in the repeat's length."""

    key = "dry_multiplier"
    alias = "dry"
    order = 15

    dry_multiplier: float = Field(
        0.0, ge=0, description="DRY: the penalty on a token that would extend a repeated sequence; 0 is off."
    )
    dry_base: float = Field(1.75, ge=1, description="Multiplies DRY's penalty for each further token of the repeat.")
    dry_allowed_length: int = Field(
        2, ge=1, le=2**31 - 1, description="The shortest repeat whose extension is penalised."
    )
    dry_sequence_breakers: list[Annotated[str, Field(min_length=1)]] = Field(
        ["\n", ":", '"', "*"], description="A token that contains one of these ends a repeat, and is never penalised."
    )
    dry_window: int = Field(0, ge=0, description="DRY looks at only this many of the latest tokens; 0 looks at all.")

    def apply(self, options: Options, branch: Branch) -> Options:
        history = branch.history()[-self.dry_window :]
        codec = branch.job.rules.vocabulary.codec
        breakers = self.once(branch, lambda _: MatchState.start(self.dry_sequence_breakers))

        def breaks(token: int) -> bool:
            return breakers.matches_within(label(codec, token))

        longest = np.zeros(branch.job.rules.vocabulary.size, np.int32)  # By id: the longest repeat it would extend.
        for length, positions in enumerate(followers(history), 1):
            if length > self._saturating_length or breaks(int(history[-length])):
                break
            if length >= self.dry_allowed_length:
                longest[history[positions]] = length

        tokens = [token for token in np.flatnonzero(longest > 0).tolist() if not breaks(token)]
        excess = (longest[tokens] - self.dry_allowed_length).astype(np.float64)
        return options.shifted(tokens, -np.minimum(self.dry_multiplier * self.dry_base**excess, _LARGEST_PENALTY))

    @property
    def _saturating_length(self) -> float:
        """The length at which the penalty reaches its maximum, so that longer repeats need not be searched for."""
        if self.dry_base == 1:
            return self.dry_allowed_length
        steps = (math.log(_LARGEST_PENALTY) - math.log(self.dry_multiplier)) / math.log(self.dry_base)
        return self.dry_allowed_length + max(steps, 0) + 2
