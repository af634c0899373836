"""A cell's sufficient statistics, and the estimates and differences that come from them."""

import math
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from decodecli.models.arrays import Floats
from decodecli.study import differences, intervals
from decodecli.study.cells import Sample
from decodecli.study.intervals import LEVEL, UNKNOWN, Difference, Estimate
from decodecli.study.metrics.metric import Metric, Sums

_ROUNDING = 1e-12  # Values that differ by less than this share of their size are equal.


class CellStats:
    """Intervals are over prompts, because one prompt's samples are alike. With one prompt, they are over samples."""

    def __init__(self, samples: Mapping[str, Sequence[Sample]], metrics: Iterable[Metric]) -> None:
        """`samples` maps each prompt id to its samples, as `Cell.by_prompt` does."""
        self.metrics = {metric.name: metric for metric in metrics}
        self.prompt_ids = samples.keys()
        self._rows = {prompt_id: row for row, prompt_id in enumerate(samples)}
        self._tables: dict[Sums, Floats] = {}  # Each is [prompt, statistic]. Several metrics may share one.
        self._measured: dict[Sums, list[str]] = {}  # The prompts that have a sample which the metric can use.
        self._observations: dict[Sums, Floats] = {}  # Each is like a table, but with rows for one prompt's samples.
        for metric in self.metrics.values():
            if metric.sums not in self._tables:
                usable = {prompt_id: metric.usable(own) for prompt_id, own in samples.items()}
                table = self._tables[metric.sums] = np.array([metric.sums(own) for own in usable.values()], np.float64)
                self._measured[metric.sums] = [prompt_id for prompt_id, own in usable.items() if own]
                groups = _independent_groups(metric, *usable.values()) if len(samples) == 1 else []
                self._observations[metric.sums] = np.array(list(map(metric.sums, groups)), float) if groups else table

    def value(self, name: str) -> float:
        """The metric over all prompts, or NaN if it is undefined."""
        metric = self.metrics[name]
        return _value(metric, self._tables[metric.sums])

    def estimates(self, seed: int = 0) -> dict[str, Estimate]:
        """Each metric that has a value, with its interval."""
        found = {}
        resampled = self._resampled(seed)
        for name, metric in self.metrics.items():
            if not self._measured[metric.sums] or math.isnan(self.value(name)):
                continue
            found[name] = self._proportion(metric) if metric.is_proportion else self._mean(metric, resampled.get(name))
        return found

    def difference(self, other: "CellStats", name: str, level: float = LEVEL) -> Difference | None:
        """This cell minus the other, paired on the prompts that both have. None if they cannot be compared."""
        metric = self.metrics[name]
        common = self._measured_in_both(other, name)
        if not common:
            return None
        ours, theirs = self._table(name, common), other._table(name, common)
        value = _value(metric, ours) - _value(metric, theirs)
        if math.isnan(value):
            return None
        if len(self.prompt_ids) == len(other.prompt_ids) == 1:
            estimate = differences.unpaired_means(self._sample_values(name), other._sample_values(name), value, level)
            estimate = _within_100(estimate) if metric.is_proportion and estimate.has_interval else estimate
            return Difference(value, estimate.low, estimate.high, estimate.low <= 0 <= estimate.high, None)
        if metric.is_proportion:
            shares = differences.paired_shares(*_share_gains(ours, theirs), level)
            return intervals.as_difference(_in_percent(shares), len(common), level)

        with np.errstate(invalid="ignore"):
            gains = _pseudo_values(metric, ours) - _pseudo_values(metric, theirs)
        if not np.isfinite(gains).all():
            return Difference(value, *UNKNOWN, within_noise=True, more_prompts=None)
        gains[np.abs(gains) <= _ROUNDING * len(gains) * abs(_value(metric, ours))] = 0
        found = differences.paired_means(gains, level)
        estimate = Estimate(value, min(found.low, value), max(found.high, value))
        return intervals.as_difference(estimate, len(common), level)

    def screening_difference(self, other: "CellStats", name: str, level: float) -> Difference | None:
        """The looser interval by which a race drops cells, where a mistake makes no false claim.

        A resumed race replays its rounds, so a change here would send an unfinished job down another path.
        """
        metric = self.metrics[name]
        if metric.is_proportion:
            if not (common := self._measured_in_both(other, name)):
                return None
            gains = _share_gains(self._table(name, common), other._table(name, common))
            return intervals.as_difference(_in_percent(intervals.paired_proportions(*gains, level)), len(common), level)
        common = [prompt_id for prompt_id in self._rows if prompt_id in other._rows]
        with np.errstate(all="ignore"):
            ours, theirs = (intervals.resampled_sums(one._table(name, common), seed=0) for one in (self, other))
            resampled = metric.value(ours) - metric.value(theirs)
            estimate = intervals.percentiles(resampled, intervals.expanded_level(level, len(common)))
        return intervals.as_difference(estimate, len(common), level) if estimate else None

    def _measured_in_both(self, other: "CellStats", name: str) -> list[str]:
        return sorted({*self._measured[self.metrics[name].sums]} & {*other._measured[other.metrics[name].sums]})

    def _table(self, name: str, prompt_ids: Sequence[str]) -> Floats:
        return self._tables[self.metrics[name].sums][[self._rows[prompt_id] for prompt_id in prompt_ids]]

    def _size(self, metric: Metric) -> int:
        """The number of independent observations of a metric."""
        return len(self._observations[metric.sums] if len(self.prompt_ids) == 1 else self._measured[metric.sums])

    def _resampled(self, seed: int) -> dict[str, Floats]:
        """Each bootstrapped metric's values, [1 + resample]. Tables of one length share one matrix product."""
        by_length: dict[int, list[Metric]] = {}
        for metric in self.metrics.values():
            if not metric.is_proportion and self._size(metric) > 1:
                by_length.setdefault(len(self._observations[metric.sums]), []).append(metric)
        found: dict[str, Floats] = {}
        for metrics in by_length.values():
            tables = [self._observations[metric.sums] for metric in metrics]
            sums = intervals.resampled_sums(np.hstack(tables), seed)
            blocks = np.hsplit(sums, np.cumsum([table.shape[1] for table in tables])[:-1])
            with np.errstate(all="ignore"):
                found |= {metric.name: metric.value(block) for metric, block in zip(metrics, blocks, strict=True)}
        return found

    def _mean(self, metric: Metric, resampled: Floats | None) -> Estimate:
        estimate = None if resampled is None else intervals.percentiles(resampled)
        # Samples of one prompt that happen to agree do not show that the next would agree too.
        if estimate is None or (len(self.prompt_ids) == 1 and math.isclose(estimate.low, estimate.high)):
            return Estimate(self.value(metric.name), *UNKNOWN)
        return intervals.stretched(estimate, self._size(metric), metric.bounds)

    def _proportion(self, metric: Metric) -> Estimate:
        table = self._observations[metric.sums]
        return _in_percent(intervals.proportion(_shares(table[table[:, 1] > 0]), _pooled(self._tables[metric.sums])))

    def _sample_values(self, name: str) -> Floats:
        """The metric's value for each independent observation of the cell's one prompt."""
        metric = self.metrics[name]
        table = self._observations[metric.sums]
        if metric.is_proportion and len(table) > 1:
            return 100 * np.append(_shares(table), [0, 1])  # A set of all 0s or all 1s gets some variance this way.
        return _pseudo_values(metric, table)


def _independent_groups(metric: Metric, samples: Sequence[Sample]) -> list[Sequence[Sample]]:
    """Split one prompt's samples into groups that each give a value of the metric, if they were drawn at random."""
    size = metric.samples_needed
    if size is None or any(sample.is_ranked for sample in samples):
        return []
    return [samples[start : start + size] for start in range(0, len(samples) - size + 1, size)]


def _value(metric: Metric, table: Floats) -> float:
    with np.errstate(all="ignore"):
        return float(metric.value(table.sum(axis=0, keepdims=True))[0])


def _pseudo_values(metric: Metric, table: Floats) -> Floats:
    """The jackknife's stand-in for each row's own value, which lets a ratio or a corpus score be treated as a mean.

    For a plain mean they are the rows' values. They are centred on the metric's value.
    """
    if len(table) < 2:
        return np.array([math.nan])
    with np.errstate(all="ignore"):
        left_out = metric.value(table.sum(axis=0) - table)
        return _value(metric, table) + (len(table) - 1) * (float(left_out.mean()) - left_out)


def _shares(table: Floats) -> Floats:
    """A proportion, from 0 to 1, in each row of [row, (successes, trials)]."""
    return table[:, 0] / table[:, 1]


def _share_gains(ours: Floats, theirs: Floats) -> tuple[Floats, float]:
    """The difference of a proportion on each prompt, and pooled over all of them."""
    return _shares(ours) - _shares(theirs), _pooled(ours) - _pooled(theirs)


def _pooled(table: Floats) -> float:
    return math.fsum(table[:, 0]) / math.fsum(table[:, 1])


def _in_percent(estimate: Estimate) -> Estimate:
    return Estimate(100 * estimate.value, 100 * estimate.low, 100 * estimate.high)


def _within_100(estimate: Estimate) -> Estimate:
    return Estimate(estimate.value, max(estimate.low, -100), min(estimate.high, 100))
