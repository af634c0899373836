"""Searches for the sampler that best explains a server's tokens, gives intervals, and tests how well it fits."""

import math
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from decodecli.diffing.sampler_model import (
    MIN_P_FIRST,
    OFF,
    PENALTIES,
    TEMPERATURE_FIRST,
    TEMPERATURE_LAST,
    Likelihood,
    Sampler,
)
from decodecli.models.arrays import Mask

_COUNTS = (-1.0, -0.5, -0.2, 0.0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.8, 1.0, 1.2, 1.5, 2.0)
_GRID: dict[str, tuple[float, ...]] = {
    "temperature": (*(step / 20 for step in range(31)), 1.6, 1.7, 1.8, 2.0, 2.5, 3.0),
    "top_k": (2, 3, 4, 5, 6, 8, 10, 12, 15, 20, 25, 30, 40, 50, 64, 80, 100, 150, 200, 0),
    "top_p": (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.75, 0.8, 0.85, 0.88, 0.9, 0.92, 0.95, 0.97, 0.98, 0.99, 1.0),
    "min_p": (0.0, 0.002, 0.005, 0.01, 0.02, 0.03, 0.05, 0.07, 0.1, 0.15, 0.2, 0.3, 0.5),
    "repetition_penalty": (0.9, 1.0, 1.03, 1.05, 1.08, 1.1, 1.15, 1.2, 1.25, 1.3, 1.4, 1.5, 1.75, 2.0),
    "frequency_penalty": _COUNTS,
    "presence_penalty": _COUNTS,
}
FILTERS = ("top_k", "top_p", "min_p")

# The next five are differences of log-likelihood, in nats.
_TO_ACCUSE = 9.0  # The sampler that was asked for stands, unless another is likelier by this much.
_TO_CHANGE = 6.0  # Each setting that is found to differ must add this much.
_TO_FILL_IN = 3.0  # Less is needed for a filter that the request left to the server.
_INTERVAL = 3.0  # An interval holds the values that are within this much of the best.
_HOPELESS = 12.0  # A search along one setting ends once it has fallen this far.
# Noisy logits favour some wrong sampler by an amount that grows with the number of tokens times the noise squared.
# An honest server's Q4_K_M file, scored under the original weights, looked hotter by 0.34 times that product.
_BIAS = 0.6
_MISFIT_Z = 4.5


class Interval(NamedTuple):
    """The nearest values on either side that the tokens rule out, or else the ends of the setting's range."""

    low: float
    high: float | None  # None is no bound. For top-k that includes off.


@dataclass(frozen=True)
class Fit:
    found: Sampler
    differences: list[str]  # The fields in which `found` is not what was asked for, the best supported first.
    plausible: dict[str, set[float]]  # For each setting, the values on its grid that the tokens allow.
    intervals: dict[str, Interval]
    unconfirmed: list[str]  # Settings that are on in `found`, but that may as well have been off.
    misfit: str | None  # How the tokens contradict even `found`.


def fit(likelihood: Likelihood, asked: Sampler, stated: Collection[str]) -> Fit:
    """`stated` names the fields of `asked` that the request set. The server was free to choose the order if not."""
    search = _Search(likelihood, asked, stated)
    orders = dict.fromkeys([asked.order, TEMPERATURE_LAST, TEMPERATURE_FIRST, MIN_P_FIRST])
    starts = [asked._replace(order=order) for order in orders]
    honest = asked if "order" in stated else max(starts, key=search.merit)
    found = max(map(search.climb, starts), key=search.merit)
    if search.differences(found):  # One filter can stand in for another, so each gets a turn at being fitted first.
        bare = found._replace(top_k=asked.top_k, top_p=asked.top_p, min_p=asked.min_p)
        found = max(found, *(search.climb(search.best_along(bare, key)) for key in FILTERS), key=search.merit)
    found = search.simplify(found)
    if likelihood(found) - likelihood(honest) < _TO_ACCUSE + search.bias or search.merit(found) < search.merit(honest):
        found = honest

    def support(key: str) -> float:
        return likelihood(found) - likelihood(found.changed(key, getattr(asked, key)))

    differences = sorted(search.differences(found), key=support, reverse=True)
    plausible = {key: search.plausible(found, key) for key in _GRID}
    intervals = {key: search.interval(key, values) for key, values in plausible.items()}
    unconfirmed = [key for key in _GRID if found.is_on(key) and OFF[key] in plausible[key]]
    return Fit(found, differences, plausible, intervals, unconfirmed, misfit(likelihood, found))


def noise_of_greedy(likelihood: Likelihood) -> float:
    """The noise in the logits, from a greedy server's tokens: the temperature at which the scorer would draw them."""
    search = _Search(likelihood, Sampler(), ())
    found = Sampler()
    for key in ("temperature", *PENALTIES, "temperature"):  # A penalty moves greedy tokens too, and is not noise.
        found = search.best_along(found, key)
    return max(found.temperature, likelihood.noise)


class _Search:
    def __init__(self, likelihood: Likelihood, asked: Sampler, stated: Collection[str]) -> None:
        self._likelihood = likelihood
        self._asked = asked
        self._stated = stated
        self.bias = _BIAS * len(likelihood.steps) * likelihood.noise**2
        self._grid = {
            key: sorted({*values, getattr(asked, key)}, key=lambda value, key=key: _place(key, value))  # type: ignore[misc]
            for key, values in _GRID.items()
        }

    def differences(self, sampler: Sampler) -> list[str]:
        asked = self._asked
        keys = [key for key in _GRID if getattr(sampler, key) != getattr(asked, key)]
        if "order" in self._stated and sampler.running_order != sampler._replace(order=asked.order).running_order:
            keys.append("order")
        if "window" in self._stated and asked.penalises and sampler.penalises and sampler.window != asked.window:
            keys.append("window")
        return keys

    def merit(self, sampler: Sampler) -> float:
        """The log-likelihood, less a cost for each difference, so that one cause is not explained by several."""
        costs = [
            _TO_FILL_IN if key in FILTERS and key not in self._stated else _TO_CHANGE
            for key in self.differences(sampler)
        ]
        unusual = (sampler.order != self._asked.order) + (sampler.window != self._asked.window)
        return self._likelihood(sampler) - sum(costs) - len(costs) * self.bias / 2 - 2.0 * unusual

    def climb(self, sampler: Sampler) -> Sampler:
        """Make the one change that helps most, and adjust the earlier changes to it, until none helps."""
        while True:
            best = self._adjusted(max((self.best_along(sampler, key) for key in _GRID), key=self.merit))
            if self.merit(best) <= self.merit(sampler):
                return sampler
            sampler = best

    def simplify(self, sampler: Sampler) -> Sampler:
        """Try what no single change reaches: undoing a difference, or moving the temperature, and climbing again."""
        while True:
            keys = [key for key in self.differences(sampler) if key in _GRID]
            moves = [(key, getattr(self._asked, key)) for key in keys]
            if keys:
                moves += [("temperature", value) for value in self._neighbours("temperature", sampler.temperature)]
            tries = [self._adjusted(sampler.changed(key, value), FILTERS, held=key) for key, value in moves]
            best = max([sampler, *tries], key=self.merit)
            if best == sampler:
                return sampler
            sampler = self.climb(best)

    def best_along(self, sampler: Sampler, key: str) -> Sampler:
        windows = self._likelihood.repeats if key in PENALTIES else [sampler.window]
        line = [one for window in windows for one in self._line(sampler._replace(window=window), key, _HOPELESS)]
        return max([sampler, *line, sampler.changed(key, getattr(self._asked, key))], key=self.merit)

    def plausible(self, found: Sampler, key: str) -> set[float]:
        """The values of one setting in all the samplers that were tried and are about as likely as `found`."""
        margin = _INTERVAL + self.bias
        list(self._line(found, key, margin))
        floor = self._likelihood(found) - margin
        return {getattr(sampler, key) for sampler, score in self._likelihood.tried.items() if score >= floor}

    def interval(self, key: str, plausible: set[float]) -> Interval:
        grid = self._grid[key]
        places = [at for at, value in enumerate(grid) if value in plausible]
        first, last = places[0] - 1, places[-1] + 1
        low = grid[first] if first >= 0 else {"top_k": 1, "top_p": 0.0}.get(key, grid[0])
        high = grid[last] if last < len(grid) else 1.0 if key in ("top_p", "min_p") else math.inf
        return Interval(low, None if _place(key, high) == math.inf else high)

    def _adjusted(self, sampler: Sampler, also: Iterable[str] = (), held: str | None = None) -> Sampler:
        for key in dict.fromkeys([*self.differences(sampler), *also]):
            if key in _GRID and key != held:
                sampler = self.best_along(sampler, key)
        return sampler

    def _neighbours(self, key: str, value: float) -> list[float]:
        at = self._grid[key].index(value)
        return self._grid[key][max(at - 1, 0) : at] + self._grid[key][at + 1 : at + 2]

    def _line(self, sampler: Sampler, key: str, depth: float) -> Iterator[Sampler]:
        """Samplers that differ only in `key`, outwards from this one until the likelihood has fallen by `depth`."""
        grid = self._grid[key]
        at = grid.index(getattr(sampler, key))
        yield sampler
        for values in (grid[at + 1 :], grid[:at][::-1]):
            best = self._likelihood(sampler)
            for value in values:
                yield (other := sampler.changed(key, value))
                best = max(best, self._likelihood(other))
                if self._likelihood(other) < best - depth:
                    break


def _place(key: str, value: float) -> float:
    """A top-k of 0 is off, which is the loosest value."""
    return math.inf if key == "top_k" and value == 0 else value


def misfit(likelihood: Likelihood, sampler: Sampler) -> str | None:
    """Compare how often the server drew several kinds of token with how often the sampler would have."""
    share = likelihood.stray_share
    own = likelihood.probabilities(sampler)
    chances = (1 - share) * own + share * likelihood.raw
    worst, words = _MISFIT_Z, None
    for name, kind in _kinds_of_token(likelihood, own < 1e-3 * likelihood.raw):
        kind = np.broadcast_to(kind, chances.shape)
        each = (chances * kind).sum(axis=1, dtype=np.float64).clip(0, 1)  # [steps]
        expected, drawn = each.sum(), int(kind[likelihood.rows, likelihood.chosen].sum())
        variance = (each * (1 - each)).sum()
        # The second term allows for noisy logits and the grid's spacing. The third keeps small counts from deciding.
        spread = math.sqrt(variance + ((0.02 + 0.2 * likelihood.noise) * variance) ** 2 + 2)
        if (z := abs(drawn - expected) / spread) > worst:
            worst, words = z, f"it drew {name} {drawn:,} times, where about {expected:,.0f} were expected"
    return words


def _kinds_of_token(likelihood: Likelihood, is_removed: Mask) -> Iterator[tuple[str, Mask]]:
    """Kinds that samplers outside the candidates, such as XTC, DRY or typical sampling, favour or avoid."""
    raw = likelihood.raw
    ranks = likelihood.sizes.cumsum()
    yield "a token that the filters remove", is_removed
    yield "the likeliest token", ranks == 1
    for low, high in ((2, 3), (4, 10), (11, 40)):
        yield f"a token of rank {low} to {high}", (ranks >= low) & (ranks <= high)
    yield "a token of rank above 40", ranks > 40
    yield "the likeliest token when it was near certain", (ranks == 1) & (raw[:, :1] > 0.8)
    yield "the likeliest token when it had a close rival", (ranks == 1) & (raw[:, 1:2] > 0.1)
    yield "the likeliest token when many were possible", (ranks == 1) & (raw[:, :1] < 0.25)
    for is_repeat, _ in likelihood.repeats.values():
        yield "a token that it had seen before", is_repeat > 0
    if likelihood.steps[0].continues is not None:
        yield "a token that repeats a phrase", np.array([step.continues for step in likelihood.steps])
