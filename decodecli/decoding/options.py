"""The tokens that a step may choose from."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property

import numpy as np

from decodecli.models.arrays import Floats, Ints, Mask, Moments, largest, moments
from decodecli.models.logits import Logits

# A value that is at a filter's edge on paper may miss it by this share in float32, and then counts as at the edge.
ROUNDING = 1e-6

Term = float | Sequence[str] | Sequence[int] | Callable[[int], float]  # A function is given the token that was chosen.


def count_to_reach(probabilities: Floats, total: float) -> int:
    """How many of the first it takes for their sum to reach `total`: at least one, and at most all."""
    # The allowance is a share of the last one taken, so it vanishes in a long tail, where no sum is exact.
    sums = np.cumsum(probabilities) + ROUNDING * probabilities
    return 1 + int(np.count_nonzero(sums[:-1] < total))


@cache
def all_ids(size: int) -> Ints:
    return np.arange(size)


@dataclass(frozen=True, eq=False)
class Options:
    """Unnormalised log-probabilities. A removed token is absent or at -inf; no method changes an array in place."""

    ids: Ints  # [n], ascending
    values: Floats  # [n]
    terms: Mapping[str, Term] = field(default_factory=dict)  # What stages want recorded with the chosen token.
    whole: "Options | None" = None  # Where a replay dictates the token, this is what it was first chosen from.

    @staticmethod
    def dense(values: Floats) -> "Options":
        return Options(all_ids(len(values)), values)

    @staticmethod
    def of(logits: Logits) -> "Options":
        """The model's own prediction. Its moments are worked out once, for all the jobs that share it."""
        options = Options.dense(logits.values)
        vars(options)["moments"] = logits.moments
        return options

    @staticmethod
    def only(token: int) -> "Options":
        return Options(np.array([token]), np.zeros(1, np.float32))

    @cached_property
    def moments(self) -> Moments:
        return moments(self.values)

    @cached_property
    def kept(self) -> int:
        return int(np.count_nonzero(self.values > -np.inf))

    @property
    def is_empty(self) -> bool:
        return not self.kept

    @property
    def log_total(self) -> float:
        return self.moments.peak + self.moments.log_sum

    def logprobs(self) -> Floats:
        shifted = self.values - self.moments.peak
        shifted -= self.moments.log_sum
        return shifted

    def value(self, token: int) -> float:
        position = int(self.ids.searchsorted(token))
        if position < len(self.ids) and self.ids[position] == token:
            return float(self.values[position])
        return -np.inf

    def holds(self, token: int) -> bool:
        return self.value(token) > -np.inf

    def logprob(self, token: int) -> float:
        value = self.value(token)
        return value - self.moments.peak - self.moments.log_sum if value > -np.inf else value

    def rank(self, token: int) -> int:
        """1-based; among equals, lower ids come first."""
        position = self.ids.searchsorted(token)
        value = self.value(token)
        ahead = np.count_nonzero(self.values[:position] >= value) + np.count_nonzero(self.values[position:] > value)
        return 1 + int(ahead)

    def best(self) -> int:
        return int(self.ids[self.values.argmax()])

    def head(self, count: int) -> list[int]:
        """The `count` likeliest tokens, best first."""
        return list(self.ids[largest(self.values, count)].tolist()) if count else []

    def ranked(self, expected: int) -> Iterator[tuple[int, float]]:
        """Every token and its value, best first. Only what is read gets sorted; `expected` sizes the first batch."""
        done = 0
        count = expected
        while len(positions := largest(self.values, count)[done:]):
            yield from zip(self.ids[positions].tolist(), self.values[positions].tolist(), strict=True)
            done = count
            count *= 8

    def positions(self, tokens: Sequence[int] | Ints) -> Ints:
        """Where those of `tokens` that are present stand in `values`."""
        positions, present = self._locate(tokens)
        return positions[present]

    def _locate(self, tokens: Sequence[int] | Ints) -> tuple[Ints, Mask]:
        wanted = np.asarray(tokens, dtype=np.int64)
        size = len(self.ids)
        if not size or self.ids[-1] == size - 1:  # No id is missing, so each stands at its own position.
            return wanted, (wanted >= 0) & (wanted < size)
        positions = np.minimum(self.ids.searchsorted(wanted), size - 1)
        return positions, self.ids[positions] == wanted

    def with_values(self, values: Floats, **terms: Term) -> "Options":
        return Options(self.ids, values, {**self.terms, **terms})

    def keep(self, which: Ints | Mask) -> "Options":
        """Only these positions (or those where a mask is true)."""
        positions = np.flatnonzero(which) if which.dtype == np.bool_ else np.sort(which.astype(np.intp))
        return Options(self.ids[positions], self.values[positions], self.terms)

    def present(self) -> "Options":
        """Without the tokens at -inf."""
        return self if self.kept == len(self.ids) else self.keep(self.values > -np.inf)

    def normalised(self) -> "Options":
        """With log-probabilities as its values."""
        return self.with_values(self.logprobs())

    def divided_by(self, divisor: float) -> "Options":
        return self.with_values(self.values / divisor)

    def top(self, count: int) -> "Options":
        """Only the `count` likeliest tokens."""
        return self if count >= self.kept else self.keep(largest(self.values, count))

    def holding(self, share: float) -> "Options":
        """The likeliest tokens, in some number that holds more than this share of the probability."""
        # Tokens below (1 - share) / n hold less than 1 - share between them.
        floor = self.log_total + math.log((1 - share) / len(self.ids))
        return self.keep(self.values >= min(floor, self.moments.peak))

    def at_least(self, floor: float) -> "Options":
        """The tokens whose value reaches `floor`, or else the best one."""
        floor -= ROUNDING
        if floor > self.moments.peak:
            return self.keep(np.array([self.values.argmax()]))
        return self.keep(self.values >= floor)

    def shifted(self, tokens: Sequence[int] | Ints, amounts: Floats) -> "Options":
        """With each amount added to its token. A token may be named twice."""
        positions, present = self._locate(tokens)
        values = self.values.copy()
        np.add.at(values, positions[present], amounts[present])
        return self.with_values(values)

    def confined_to(self, token: int) -> "Options":
        """Only `token`, at its own value if it has one."""
        value = self.value(token) if self.holds(token) else 0.0
        return Options(np.array([token]), np.array([value]), self.terms, whole=self)

    def remove(self, tokens: Sequence[int] | Ints) -> "Options":
        if not len(tokens):
            return self
        values = self.values.copy()
        values[self.positions(tokens)] = -np.inf
        return self.with_values(values)
