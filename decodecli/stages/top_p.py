import numpy as np
from pydantic import Field

from decodecli.decoding.options import count_to_reach
from decodecli.plugin import Branch, Options, Stage


class TopP(Stage):
    """Nucleus sampling: Holtzman et al. (2020)."""

    key = "top_p"
    order = 130
    sampling = True

    top_p: float = Field(
        1.0, ge=0, le=1, description="Keeps the likeliest tokens until their probabilities add up to p; 1 is off."
    )

    def apply(self, options: Options, branch: Branch) -> Options:
        head = options.holding(self.top_p)  # The nucleus lies within the head, so only the head is sorted.
        descending = np.sort(head.values)[::-1]
        logprobs = descending.astype(np.float64) - options.moments.peak - options.moments.log_sum
        size = count_to_reach(np.exp(logprobs), self.top_p)

        edge = descending[size - 1]
        above = np.flatnonzero(head.values > edge)
        # Tokens that tie at the nucleus's edge are kept in order of id.
        tied = np.flatnonzero(head.values == edge)
        return head.keep(np.concatenate([above, tied[: size - len(above)]]))
