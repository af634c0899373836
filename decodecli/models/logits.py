"""The logits for the next token, which are either on the host, or on a device with a summary on the host."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from decodecli.models.arrays import Floats, Ints, Moments, largest, merge_moments, moments


@dataclass(frozen=True, slots=True)
class LogitsSpec:
    """What a forward pass should bring to the host for a row of logits, besides the row's summary."""

    whole_row: bool = False
    exits: frozenset[int] = frozenset()  # Early exits: the layers to whose hidden states the LM head is also applied.

    def __or__(self, other: "LogitsSpec") -> "LogitsSpec":
        return self if self is other else LogitsSpec(self.whole_row or other.whole_row, self.exits | other.exits)


SUMMARY_ONLY = LogitsSpec()
WHOLE_ROW = LogitsSpec(whole_row=True)


class Logits:
    """A row of logits, whose statistics are cached because several sequences may share the row."""

    exits: Mapping[int, Floats] = {}  # The logits of early exits, by layer. The LM head is applied without a norm.
    stays_on_device = False  # Whether the row is on a device, and has not been asked for.

    def __init__(self, values: Floats) -> None:
        self._values = values
        self.size = len(values)
        self._likeliest: dict[int, list[tuple[int, float]]] = {}

    @property
    def values(self) -> Floats:
        """The whole row: [vocabulary], float32."""
        return self._values

    @property
    def nbytes(self) -> int:
        return 4 * self.size * (1 + len(self.exits))

    def prefetch(self) -> None:
        """If the row is on a device, add it to the next transfer from that device."""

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
    """Logits from a device. The summary answers whatever it can, so that no result depends on where the row is."""

    def __init__(self, values: Floats, summary: Summary) -> None:
        super().__init__(values)
        self.summary = summary

    @cached_property
    def moments(self) -> Moments:
        return self.summary.moments or super().moments

    def _largest(self, count: int) -> tuple[Ints, Floats]:
        if not self.summary.settles(count):
            return super()._largest(count)
        best = self.summary.leaders[:count]
        return self.summary.ids[best], self.summary.values[best]
