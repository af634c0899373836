"""Intervals for the difference between two cells, at levels that are corrected for the number of comparisons."""

import math
from dataclasses import dataclass
from functools import reduce

import numpy as np

from decodecli.models.arrays import Floats
from decodecli.study.intervals import LEVEL, UNKNOWN, Estimate, normal, paired_proportions, student

_LEADING_SHARE = 0.8  # The leading metric's share of the chance of a false claim, if other metrics are compared too.
_MAX_FLIPPED = 20  # With more prompts than this, the sign patterns are too many to list, and Student's t will do.


@dataclass(frozen=True)
class Levels:
    """Shares one chance of a false claim among all of a report's comparisons, by a weighted Bonferroni correction."""

    leading_metric: str | None
    in_leading: int  # The number of comparisons in the leading metric.
    in_others: int

    @property
    def comparisons(self) -> int:
        return self.in_leading + self.in_others

    @property
    def leading(self) -> float:
        return self.of(self.leading_metric)

    def of(self, metric: str | None) -> float:
        """The confidence level of one comparison in a metric."""
        own, others, share = self.in_leading, self.in_others, _LEADING_SHARE
        if metric != self.leading_metric:
            own, others, share = others, own, 1 - share
        return 1 - (1 - LEVEL) * (share if others else 1) / max(own, 1)


def paired_means(gains: Floats, level: float = LEVEL) -> Estimate:
    """The mean of each prompt's difference, with Student's t interval made safe for few, skewed or discrete values.

    Student's interval falls short on the side of a long tail, so that side gets Johnson's (1978) term for skewness.
    """
    value = float(gains.mean())
    size = len(gains)
    if size < 2:
        return Estimate(value, *UNKNOWN)
    error = float(gains.std(ddof=1)) / math.sqrt(size)
    skewness = float(np.mean(((gains - value) / gains.std()) ** 3)) if error else 0.0
    tail = skewness * (2 * normal(level) ** 2 + 1) / (6 * math.sqrt(size))
    half_width = student(level, size)
    estimate = Estimate(value, value - error * (half_width - min(tail, 0)), value + error * (half_width + max(tail, 0)))
    return _confirmed(estimate, gains, level)


def paired_shares(gains: Floats, value: float, level: float = LEVEL) -> Estimate:
    """The interval of `paired_proportions`, which is too narrow only if the cells disagree on every prompt."""
    estimate = paired_proportions(gains, value, level)
    return _confirmed(estimate, gains, level) if gains.all() else estimate


def _confirmed(estimate: Estimate, gains: Floats, level: float) -> Estimate:
    """The interval, which may leave out 0 only if a sign-flip test agrees."""
    if estimate.low <= 0 <= estimate.high or _sign_flip_p_value(gains) <= 1 - level:
        return estimate
    return reaching_zero(estimate)


def _sign_flip_p_value(gains: Floats) -> float:
    """The chance of so large a sum if each prompt's two results were swapped at random, or 0 for very many prompts.

    A few equal gains have no variance, so Student's t alone would take them as certain.
    """
    from scipy.special import bdtr

    sizes = np.abs(gains)
    rounding = 1e-9 * sizes.max()
    sizes = sizes[sizes > rounding]
    if np.ptp(sizes) <= rounding:  # Only the signs vary, so this is the exact sign test.
        return 2 * float(bdtr(min(np.sum(gains > rounding), np.sum(gains < -rounding)), len(sizes), 0.5))
    if len(sizes) > _MAX_FLIPPED:
        return 0.0
    excess = np.abs(reduce(np.add.outer, np.stack([sizes, -sizes], axis=1))) - abs(gains.sum())
    return float(np.mean(excess > rounding) + np.mean(np.abs(excess) <= rounding) / 2)  # A tie counts half: mid-p.


def unpaired_means(ours: Floats, theirs: Floats, value: float, level: float = LEVEL) -> Estimate:
    """An interval around the difference `value`, from two independent sets of observations.

    The standard error is the larger of Welch's and the pooled one, since a small set can lack spread by chance.
    """
    sizes = np.array([len(ours), len(theirs)])
    if sizes.min() < 2:
        return Estimate(value, *UNKNOWN)
    variances = np.array([ours.var(ddof=1), theirs.var(ddof=1)])
    pooled = np.average(variances, weights=sizes - 1)
    half_width = student(level, sizes.min()) * math.sqrt(max(np.sum(variances / sizes), np.sum(pooled / sizes)))
    if not 0 < half_width < math.inf:
        return Estimate(value, *UNKNOWN)
    estimate = Estimate(value, value - half_width, value + half_width)
    splits = math.comb(sizes.sum(), min(sizes.min(), _MAX_FLIPPED))  # No permutation test gets below 2 / splits.
    return estimate if splits >= 2 / (1 - level) else reaching_zero(estimate)


def reaching_zero(estimate: Estimate) -> Estimate:
    """The interval extended to 0, for a difference that another test could not tell from 0."""
    return Estimate(estimate.value, min(estimate.low, 0.0), max(estimate.high, 0.0))
