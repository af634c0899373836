"""The candidate tokens of one step with their logits, which is what every stage takes and returns."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property

import numpy as np

from decodecli.models.arrays import Floats, Ints, Mask, Moments, largest, moments
from decodecli.models.logits import Logits

# A value that equals a filter's threshold in exact arithmetic may miss it by this much in float32. It still passes.
ROUNDING = 1e-6

# A term is a value that a stage records with the chosen token. If it is a function, it is called with that token.
Term = float | Sequence[str] | Sequence[int] | Callable[[int], float]


def count_to_reach(probabilities: Floats, total: float) -> int:
    """The length of the shortest prefix whose sum reaches `total`. It is at least 1, and at most the whole array."""
    # The rounding tolerance is relative to each probability, so that it cannot drop many tiny ones in a long tail.
    sums = np.cumsum(probabilities) + ROUNDING * probabilities
    return 1 + int(np.count_nonzero(sums[:-1] < total))


@cache
def all_ids(size: int) -> Ints:
    return np.arange(size)


@dataclass(frozen=True, eq=False)
class Options:
    """Token ids with unnormalised log-probabilities. A removed token is absent or at -inf. It is immutable."""

    ids: Ints  # [n], ascending
    values: Floats  # [n]
    terms: Mapping[str, Term] = field(default_factory=dict)  # The terms that stages have added so far.
    whole: "Options | None" = None  # If `confined_to` made these options, the options that it started from.

    @staticmethod
    def dense(values: Floats) -> "Options":
        return Options(all_ids(len(values)), values)

    @staticmethod
    def of(logits: Logits) -> "Options":
        """The model's raw prediction. Its moments are computed once, for all the jobs that share the logits."""
        options = Options.dense(logits.values)
        vars(options)["moments"] = logits.moments
        return options

    @staticmethod
    def only(token: int) -> "Options":
        return Options(np.array([token]), np.zeros(1, np.float32))

    @cached_property
    def moments(self) -> Moments:
        """The largest value, the log of the sum of exp(value - largest), and the entropy in nats."""
        return moments(self.values)

    @cached_property
    def kept(self) -> int:
        """The number of tokens that have not been removed."""
        return int(np.count_nonzero(self.values > -np.inf))

    @property
    def is_empty(self) -> bool:
        return not self.kept

    @property
    def log_total(self) -> float:
        """The logsumexp of the values."""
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
        """The token's rank, counted from 1. Among equal values, the lower id ranks first."""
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
        """Every token and its value, best first. Tokens are sorted lazily, starting with the best `expected`."""
        done = 0
        count = expected
        while len(positions := largest(self.values, count)[done:]):
            yield from zip(self.ids[positions].tolist(), self.values[positions].tolist(), strict=True)
            done = count
            count *= 8

    def positions(self, tokens: Sequence[int] | Ints) -> Ints:
        """The indices of `tokens` in `ids` and `values`. Absent tokens are left out."""
        positions, present = self._locate(tokens)
        return positions[present]

    def _locate(self, tokens: Sequence[int] | Ints) -> tuple[Ints, Mask]:
        wanted = np.asarray(tokens, dtype=np.int64)
        size = len(self.ids)
        if not size or self.ids[-1] == size - 1:  # No id is missing, so each id is its own index.
            return wanted, (wanted >= 0) & (wanted < size)
        positions = np.minimum(self.ids.searchsorted(wanted), size - 1)
        return positions, self.ids[positions] == wanted

    def with_values(self, values: Floats, **terms: Term) -> "Options":
        return Options(self.ids, values, {**self.terms, **terms})

    def keep(self, which: Ints | Mask) -> "Options":
        """Keep only the tokens at these indices, or where this mask is true."""
        positions = np.flatnonzero(which) if which.dtype == np.bool_ else np.sort(which.astype(np.intp))
        return Options(self.ids[positions], self.values[positions], self.terms)

    def present(self) -> "Options":
        """Drop the tokens at -inf from the arrays."""
        return self if self.kept == len(self.ids) else self.keep(self.values > -np.inf)

    def normalised(self) -> "Options":
        """Replace the values with log-probabilities."""
        return self.with_values(self.logprobs())

    def divided_by(self, divisor: float) -> "Options":
        return self.with_values(self.values / divisor)

    def top(self, count: int) -> "Options":
        """Keep only the `count` likeliest tokens."""
        return self if count >= self.kept else self.keep(largest(self.values, count))

    def holding(self, share: float) -> "Options":
        """Keep enough of the likeliest tokens to hold more than `share` of the probability. This avoids a sort."""
        # The tokens whose probability is below (1 - share) / n together hold less than 1 - share.
        floor = self.log_total + math.log((1 - share) / len(self.ids))
        return self.keep(self.values >= min(floor, self.moments.peak))

    def at_least(self, floor: float) -> "Options":
        """Keep the tokens whose value is at least `floor`. The best token is always kept."""
        floor -= ROUNDING
        if floor > self.moments.peak:
            return self.keep(np.array([self.values.argmax()]))
        return self.keep(self.values >= floor)

    def shifted(self, tokens: Sequence[int] | Ints, amounts: Floats) -> "Options":
        """Add each amount to its token's value. A token may be listed more than once."""
        positions, present = self._locate(tokens)
        values = self.values.copy()
        np.add.at(values, positions[present], amounts[present])
        return self.with_values(values)

    def confined_to(self, token: int) -> "Options":
        """Keep only `token`, even if it was removed. A replay uses this to make any strategy take a given token."""
        value = self.value(token) if self.holds(token) else 0.0
        return Options(np.array([token]), np.array([value]), self.terms, whole=self)

    def remove(self, tokens: Sequence[int] | Ints) -> "Options":
        if not len(tokens):
            return self
        values = self.values.copy()
        values[self.positions(tokens)] = -np.inf
        return self.with_values(values)
