"""The `Metric` type, and the building blocks of most metrics."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from decodecli.models.arrays import Floats
from decodecli.study.cells import Sample

Sums = Callable[[Sequence[Sample]], Sequence[float]]  # Reduces one prompt's samples to sufficient statistics.
Value = Callable[[Floats], Floats]  # Maps the statistics' totals, [resample, statistic], to values, [resample].
Direction = Literal["higher", "lower"]

PERCENT = (0, 100)


@dataclass(frozen=True)
class Metric:
    name: str
    sums: Sums
    value: Value
    better: Direction | None = None
    applies_to: Callable[[Sample], bool] = lambda sample: True
    with_failures: bool = False
    is_proportion: bool = False  # A proportion is a percentage whose two statistics are successes and trials.
    bounds: tuple[float, float] = (0, math.inf)  # No interval reaches beyond the values that are possible.
    samples_needed: int | None = 1  # The samples of a prompt that give one value. None means all of them together.

    def usable(self, samples: Sequence[Sample]) -> list[Sample]:
        return [sample for sample in samples if (self.with_failures or not sample.failed) and self.applies_to(sample)]


def having(*attributes: str) -> Callable[[Sample], bool]:
    return lambda sample: all(getattr(sample, name) is not None for name in attributes)


def proportion(name: str, sums: Sums, better: Direction | None, needs: str, *, with_failures: bool = True) -> Metric:
    return Metric(name, sums, ratio(100), better, having(needs), with_failures, is_proportion=True)


def ratio(scale: float = 1) -> Value:
    return lambda sums: scale * sums[:, 0] / sums[:, 1]


def pooled(numerator: Callable[[Any], float], denominator: Callable[[Any], float]) -> Sums:
    return lambda samples: (sum(map(numerator, samples)), sum(map(denominator, samples)))


def per_output(of_sample: Callable[[Any], float]) -> Sums:
    return pooled(of_sample, lambda sample: 1)


def per_prompt(of_samples: Callable[[Any], float]) -> Sums:
    """Give the same weight to every prompt that has a sample."""
    return lambda samples: (of_samples(samples), 1) if samples else (0, 0)
