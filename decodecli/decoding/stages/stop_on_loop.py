"""Ending an output that has begun to go round."""

from collections.abc import Sequence

import numpy as np
from pydantic import Field

from decodecli.decoding.branch import Branch
from decodecli.decoding.method import Method
from decodecli.models.arrays import Ints

_SHORTEST_LOOP = 16  # Tokens in all its copies. A rule of dashes or a row of zeros is shorter.


class StopOnLoop(Method):
    key = "stop_on_loop"
    order = 4

    stop_on_loop: int | None = Field(
        None, ge=2, description="Ends an output that ends in this many copies of one run, covering 16 tokens or more."
    )

    def after(self, child: Branch) -> Branch:
        rules = child.job.rules
        may_end = not child.finish_reason or child.finish_reason in ("length", "context")
        if self.stop_on_loop and may_end and child.length > len(rules.prefix) and rules.may_stop_at(child.length):
            output = child.history()[len(rules.start) :]
            if ends_in_a_loop(output, self.stop_on_loop):
                child.finish_reason = "loop"
        return child


def ends_in_a_loop(tokens: Sequence[int] | Ints, copies: int) -> bool:
    backwards = np.asarray(tokens)[::-1]
    periods = np.arange(-(-_SHORTEST_LOOP // copies), len(backwards) // copies + 1)
    # Each token from the end rules out most periods, until few are left to be compared whole.
    for offset in range(min(_SHORTEST_LOOP // 2, len(backwards))):
        periods = periods[backwards[periods + offset] == backwards[offset]]
    return any(np.array_equal(backwards[: (copies - 1) * one], backwards[one : copies * one]) for one in periods)
