"""The logits for the next token, which are either on the host, or on a device with a summary on the host."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from decodecli.models.arrays import Floats, Ints, Moments, largest, merge_moments, moments


class Logits:
    """A row of logits, whose statistics are cached because several sequences may share the row."""

    def __init__(self, values: Floats) -> None:
        self._values = values
        self.size = len(values)
        self._likeliest: dict[int, list[tuple[int, float]]] = {}

    @property
    def values(self) -> Floats:
        """The whole row: [vocabulary], float32."""
        return self._values

    @cached_property
    def moments(self) -> Moments:
        return moments(self.values)

    def likeliest(self, count: int) -> list[tuple[int, float]]:
        """The top `count` tokens and their log-probabilities, in descending order."""
        if count not in self._likeliest:
            peak, log_sum, _ = self.moments
            best = zip(*self._largest(count), strict=True) if count else ()
            self._likeliest[count] = [(int(token), float(value) - peak - log_sum) for token, value in best]
        return self._likeliest[count]

    def _largest(self, count: int) -> tuple[Ints, Floats]:
        tokens = largest(self.values, count)
        return tokens, self.values[tokens]


def split_logits(logits: Floats) -> list[Logits]:
    """Copy each row, so that a row that is cached does not keep the whole batch's array alive."""
    return [Logits(row.copy()) for row in logits]


@dataclass(frozen=True, eq=False)
class Summary:
    """The logits of a few listed tokens, and statistics of all the other tokens."""

    ids: Ints  # [listed], ascending
    values: Floats  # [listed]
    others: int  # The number of other tokens whose logit is above -inf.
    ceiling: float  # The largest logit of the other tokens.
    of_others: Moments | None  # The moments of the other tokens, which are unknown once a temperature is applied.

    @cached_property
    def moments(self) -> Moments | None:
        return None if self.of_others is None else merge_moments(moments(self.values), self.of_others)

    @cached_property
    def leaders(self) -> Ints:
        """The indices of the listed tokens above `ceiling`, whose ranks are therefore certain, in descending order."""
        above = np.flatnonzero(self.values > self.ceiling)
        return above[np.argsort(-self.values[above], kind="stable")]

    def settles(self, count: int) -> bool:
        """Whether the summary alone determines the top `count` tokens."""
        return count <= len(self.leaders) or self.ceiling == -math.inf


class SummarisedLogits(Logits):
    """Logits whose whole row stays on the device until `values` is accessed."""

    def __init__(self, size: int, summary: Summary, fetch: Callable[[], Floats]) -> None:
        self.size = size
        self.summary = summary
        self._fetch: Callable[[], Floats] | None = fetch
        self._likeliest = {}

    @property
    def values(self) -> Floats:
        if self._fetch is not None:
            self._values = self._fetch()
            self._fetch = None  # This frees the row on the device.
        return self._values

    @cached_property
    def moments(self) -> Moments:
        return self.summary.moments or super().moments

    def _largest(self, count: int) -> tuple[Ints, Floats]:
        if not self.summary.settles(count):
            return super()._largest(count)
        best = self.summary.leaders[:count]
        return self.summary.ids[best], self.summary.values[best]
