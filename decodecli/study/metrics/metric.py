"""What a metric is, and the pieces that most are made of."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from decodecli.models.arrays import Floats
from decodecli.study.collection import Sample

Count = Callable[[Sequence[Sample]], Sequence[float]]  # from one prompt's samples to its part of the sums
Value = Callable[[Floats], Floats]  # from [resamples, sums] to [resamples]
Direction = Literal["higher", "lower"]


@dataclass(frozen=True)
class Metric:
    name: str
    count: Count
    value: Value
    better: Direction | None = None
    needs: tuple[str, ...] = ()  # the fields that a sample must have to count
    with_failures: bool = False
    is_proportion: bool = False  # in percent, with two sums: how many of how many

    def usable(self, samples: Sequence[Sample]) -> list[Sample]:
        return [
            sample
            for sample in samples
            if (self.with_failures or not sample.failed)
            and all(getattr(sample, need) is not None for need in self.needs)
        ]


def proportion(name: str, count: Count, better: Direction | None, need: str, *, with_failures: bool = True) -> Metric:
    return Metric(name, count, ratio(100), better, (need,), with_failures, is_proportion=True)


def ratio(scale: float = 1) -> Value:
    return lambda sums: scale * sums[:, 0] / sums[:, 1]


def per_output(of: Callable[[Any], float]) -> Count:
    return lambda samples: (sum(map(of, samples)), len(samples))


def per_token(of: Callable[[Any], float]) -> Count:
    return lambda samples: (sum(map(of, samples)), sum(sample.tokens or 0 for sample in samples))


def per_prompt(of: Callable[[Any], float]) -> Count:
    """`of` takes all of a prompt's samples. Every prompt that has one weighs the same."""
    return lambda samples: (of(samples), 1) if samples else (0, 0)
