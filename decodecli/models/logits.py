"""A model's prediction of the next token: whole on the host, or on a device with a summary at hand."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from decodecli.models.arrays import Floats, Ints, Moments, joined, largest, moments


class Logits:
    """What every token needs of them is worked out once, for all who ask."""

    def __init__(self, values: Floats) -> None:
        self._values = values
        self.size = len(values)
        self._likeliest: dict[int, list[tuple[int, float]]] = {}

    @property
    def values(self) -> Floats:
        """[vocabulary], float32"""
        return self._values

    @cached_property
    def moments(self) -> Moments:
        return moments(self.values)

    def likeliest(self, count: int) -> list[tuple[int, float]]:
        """Tokens and their log-probabilities, best first."""
        if count not in self._likeliest:
            peak, log_sum, _ = self.moments
            best = zip(*self._largest(count), strict=True) if count else ()
            self._likeliest[count] = [(int(token), float(value) - peak - log_sum) for token, value in best]
        return self._likeliest[count]

    def _largest(self, count: int) -> tuple[Ints, Floats]:
        tokens = largest(self.values, count)
        return tokens, self.values[tokens]


def rows_of(logits: Floats) -> list[Logits]:
    """Each row is copied, or one that is kept would hold on to its whole pass's array."""
    return [Logits(row.copy()) for row in logits]


@dataclass(frozen=True, eq=False)
class Summary:
    """The values of a few listed tokens, and what the others come to between them."""

    ids: Ints  # [listed], ascending
    values: Floats  # [listed]
    others: int  # How many of them are above -inf.
    ceiling: float  # The largest of their values.
    of_others: Moments | None  # A temperature leaves these unknown.

    @cached_property
    def moments(self) -> Moments | None:
        return None if self.of_others is None else joined(moments(self.values), self.of_others)

    @cached_property
    def leaders(self) -> Ints:
        """Positions of the listed tokens that no other reaches, best first. Their ranks are certain."""
        above = np.flatnonzero(self.values > self.ceiling)
        return above[np.argsort(-self.values[above], kind="stable")]

    def settles(self, count: int) -> bool:
        """Whether the `count` likeliest tokens are among the leaders."""
        return count <= len(self.leaders) or self.ceiling == -math.inf


class SummarisedLogits(Logits):
    """The whole row stays where the model left it, until someone reads `values`."""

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
