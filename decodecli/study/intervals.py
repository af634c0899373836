"""Confidence intervals, computed from arrays that hold a number for each prompt, or each sample of one prompt."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from decodecli.models.arrays import Floats

LEVEL = 0.95
POWER = 0.8  # The statistical power that `more_prompts` aims for.
RESAMPLES = 1000
UNKNOWN = (-math.inf, math.inf)  # The interval of a value whose spread cannot be measured.

_WEIGHTS_AT_ONCE = 1 << 21
_IMPOSSIBLE = -1e300  # This replaces -inf, since 0 * -inf would make NaN of the resamples that omit a prompt.


@dataclass(frozen=True)
class Estimate:
    value: float
    low: float
    high: float

    @property
    def has_interval(self) -> bool:
        return (self.low, self.high) != UNKNOWN


@dataclass(frozen=True)
class Difference(Estimate):
    within_noise: bool
    more_prompts: int | None  # The further prompts needed to detect a difference of this size, if it is within noise.


def student(level: float, size: int) -> float:
    """The half-width of Student's t interval for a sample of this size, in standard errors."""
    from scipy.special import stdtrit

    return float(stdtrit(max(size - 1, 1), (1 + level) / 2))


def normal(level: float) -> float:
    return NormalDist().inv_cdf((1 + level) / 2)


def proportion(scores: Floats, value: float | None = None, level: float = LEVEL) -> Estimate:
    """The mean of scores from 0 to 1, or their weighted mean `value`, with Clopper and Pearson's interval.

    Fractional scores, as from several samples of a prompt, vary less than 0s and 1s do, so they raise the effective
    number of trials (Korn and Graubard, 1998). A 0 and a 1 are added when estimating the variance, because a small
    set may happen to hold neither.
    """
    from scipy.special import betaincinv

    value = float(scores.mean()) if value is None else value
    padded = np.append(scores, [0, 1])
    trials = len(scores) * padded.mean() * (1 - padded.mean()) / padded.var()
    right = value * trials
    tail = (1 - level) / 2
    low = betaincinv(right, trials - right + 1, tail) if value > 0 else 0.0
    high = betaincinv(right + 1, trials - right, 1 - tail) if value < 1 else 1.0
    return Estimate(value, float(low), float(high))


def mean_of(estimates: Sequence[Estimate]) -> Estimate:
    """The mean of independent estimates. Their intervals' arms add in quadrature, as in Newcombe's (1998) method."""
    value = sum(one.value for one in estimates) / len(estimates)
    if not all(math.isfinite(end) for one in estimates for end in (one.low, one.high)):
        return Estimate(value, *UNKNOWN)
    below = math.hypot(*(one.value - one.low for one in estimates))
    above = math.hypot(*(one.high - one.value for one in estimates))
    return Estimate(value, value - below / len(estimates), value + above / len(estimates))


def paired_proportions(gains: Floats, value: float | None = None, level: float = LEVEL) -> Estimate:
    """The mean of one side's scores minus the other's, with Bonett and Price's (2012) interval, by Student's t.

    The method adds a prompt won by each side, so the interval has some width even if the sides always agree.
    """
    value = float(gains.mean()) if value is None else value
    padded = np.append(gains, [-1, 1])
    centre = value * len(gains) / len(padded)
    half_width = student(level, len(gains)) * float(padded.std()) / math.sqrt(len(padded))
    low = max(centre - half_width, -1.0)
    high = min(centre + half_width, 1.0)
    return Estimate(value, min(low, value), max(high, value))


def resampled_sums(counts: Floats, seed: int) -> Floats:
    """Map [prompt, statistic] to [1 + RESAMPLES, statistic]: the sums over all prompts, and then over each resample.

    The same seed and number of prompts give the same resamples, which is what pairs two cells.
    """
    counts = np.maximum(counts, _IMPOSSIBLE)
    with np.errstate(all="ignore"):
        blocks = [counts.sum(axis=0, keepdims=True), *(weights @ counts for weights in _weights(len(counts), seed))]
    sums = np.concatenate(blocks)
    return np.where(sums < -1e200, -np.inf, sums)


def percentiles(values: Floats, level: float = LEVEL) -> Estimate | None:
    """`values` holds a metric on all prompts, and then on each resample. Return None if the metric is undefined."""
    value = float(values[0])
    if math.isnan(value):
        return None
    tail = round((1 - level) / 2, 12)
    low, high = np.nanquantile(values[1:], [tail, 1 - tail], method="nearest").tolist()
    return Estimate(value, min(low, value), max(high, value))


def stretched(estimate: Estimate, size: int, bounds: tuple[float, float]) -> Estimate:
    """Widen a bootstrap's percentile interval to the width of Student's. On few prompts it is otherwise too narrow."""
    value = estimate.value
    if not math.isfinite(value):
        return estimate
    stretch = _expanded_half_width(LEVEL, size) / normal(LEVEL)
    low = max(value + stretch * (estimate.low - value), bounds[0])
    high = min(value + stretch * (estimate.high - value), bounds[1])
    return Estimate(value, min(low, value), max(high, value))


def expanded_level(level: float, prompts: int) -> float:
    """The level at which a percentile interval is as wide as Student's (Hesterberg, 2015)."""
    return 2 * NormalDist().cdf(_expanded_half_width(level, prompts)) - 1


def _expanded_half_width(level: float, size: int) -> float:
    return student(level, size) * math.sqrt(size / (size - 1))


def as_difference(estimate: Estimate, prompts: int, level: float = LEVEL) -> Difference:
    within_noise = prompts < 2 or estimate.low <= 0 <= estimate.high
    more = _more_prompts(estimate, prompts, level) if within_noise else None
    return Difference(estimate.value, estimate.low, estimate.high, within_noise, more)


def _more_prompts(estimate: Estimate, prompts: int, level: float) -> int | None:
    """Scale the interval, which narrows with the square root of the sample size. A difference of 0 gives None."""
    half_width = (estimate.high - estimate.low) / 2
    if prompts < 2 or abs(estimate.value) < 1e-9 or not 0 < half_width < math.inf:
        return None
    standard_error = half_width / student(level, prompts)
    growth = ((normal(level) + NormalDist().inv_cdf(POWER)) * standard_error / estimate.value) ** 2
    for_student = normal(level) ** 2 / 2  # A t test needs about this many more than a z test.
    for_signs = math.log2(2 / (1 - level))  # On fewer prompts, chance alone can give every difference one sign.
    return max(math.ceil(max(prompts * growth + for_student, for_signs)) - prompts, 1)


def _weights(prompts: int, seed: int) -> Iterator[Floats]:
    """Blocks of [resample, prompt]: how often each prompt was drawn."""
    rng = np.random.default_rng(seed)
    at_once = max(_WEIGHTS_AT_ONCE // prompts, 1)
    for done in range(0, RESAMPLES, at_once):
        draws = rng.integers(prompts, size=(min(at_once, RESAMPLES - done), prompts))
        draws += prompts * np.arange(len(draws))[:, None]  # Each resample gets its own bins, so one count serves all.
        yield np.bincount(draws.ravel(), minlength=draws.size).reshape(draws.shape).astype(np.float64)
