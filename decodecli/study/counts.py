"""One cell under some metrics: its score on each prompt, its estimates, and its differences from another cell."""

import math
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from decodecli.models.arrays import Floats
from decodecli.study import intervals
from decodecli.study.collection import Sample
from decodecli.study.intervals import LEVEL, Difference, Estimate
from decodecli.study.metrics.metric import Count, Metric


class Counts:
    def __init__(self, samples: Mapping[str, Sequence[Sample]], metrics: Iterable[Metric]) -> None:
        """`samples` is by prompt id, as `Cell.by_prompt` gives them."""
        self.metrics = {metric.name: metric for metric in metrics}
        self.prompt_ids = samples.keys()
        self._rows = {prompt_id: row for row, prompt_id in enumerate(samples)}
        self._tables: dict[Count, Floats] = {}  # [prompt, count]; several metrics may share one
        for metric in self.metrics.values():
            if metric.count not in self._tables:
                counts = [metric.count(metric.usable(own)) for own in samples.values()]
                self._tables[metric.count] = np.array(counts, np.float64)

    def scores(self, name: str) -> dict[str, float]:
        """The metric on each prompt alone, for the prompts on which it has a value."""
        metric = self.metrics[name]
        with np.errstate(all="ignore"):
            values = metric.value(self._tables[metric.count]).tolist()
        return {key: value for key, value in zip(self._rows, values, strict=True) if not math.isnan(value)}

    def value(self, name: str) -> float:
        """On all prompts; NaN if it has none."""
        metric = self.metrics[name]
        with np.errstate(all="ignore"):
            return float(metric.value(self._tables[metric.count].sum(axis=0, keepdims=True))[0])

    def estimates(self, seed: int = 0, level: float = LEVEL) -> dict[str, Estimate]:
        """Each metric that has a value, with its interval over prompts."""
        resampled = self._resampled(list(self._rows), list(self.metrics), seed)
        found = {}
        for name, metric in self.metrics.items():
            if metric.is_proportion:
                estimate = self._proportion(name, level)
            else:
                estimate = intervals.percentiles(resampled[name], level)
            if estimate:
                found[name] = estimate
        return found

    def differences(
        self, other: "Counts", names: Iterable[str] | None = None, seed: int = 0, level: float = LEVEL
    ) -> dict[str, Difference]:
        """This cell less the other, paired on the prompts that both have."""
        shared = [name for name in names or self.metrics if name in self.metrics and name in other.metrics]
        common = [prompt_id for prompt_id in self._rows if prompt_id in other._rows]
        if not common:
            return {}
        ours = self._resampled(common, shared, seed)
        theirs = other._resampled(common, shared, seed)
        found = {}
        for name in shared:
            if self.metrics[name].is_proportion:
                difference = self._proportions_apart(other, name, level)
            else:
                with np.errstate(invalid="ignore"):
                    estimate = intervals.percentiles(ours[name] - theirs[name], level)
                difference = intervals.as_difference(estimate, len(common), level) if estimate else None
            if difference:
                found[name] = difference
        return found

    def _table(self, name: str, prompt_ids: Sequence[str]) -> Floats:
        return self._tables[self.metrics[name].count][[self._rows[prompt_id] for prompt_id in prompt_ids]]

    def _resampled(self, prompt_ids: Sequence[str], names: Sequence[str], seed: int) -> dict[str, Floats]:
        """The metrics that are no proportions, on these prompts and then on each resample of them."""
        tables = {name: self._table(name, prompt_ids) for name in names if not self.metrics[name].is_proportion}
        if not tables:
            return {}
        sums = intervals.resampled_sums(np.hstack(list(tables.values())), seed)
        ends = np.cumsum([table.shape[1] for table in tables.values()])
        blocks = np.hsplit(sums, ends[:-1])
        with np.errstate(all="ignore"):
            return {name: self.metrics[name].value(block) for name, block in zip(tables, blocks, strict=True)}

    def _shares(self, name: str, prompt_ids: Sequence[str]) -> tuple[Floats, float]:
        """A proportion from 0 to 1: on each of these prompts, and on all of them."""
        hits, totals = self._table(name, prompt_ids).T
        return hits / totals, math.fsum(hits) / math.fsum(totals)

    def _proportion(self, name: str, level: float) -> Estimate | None:
        prompt_ids = list(self.scores(name))
        if not prompt_ids:
            return None
        return _in_percent(intervals.proportion(*self._shares(name, prompt_ids), level))

    def _proportions_apart(self, other: "Counts", name: str, level: float) -> Difference | None:
        common = sorted(self.scores(name).keys() & other.scores(name).keys())
        if not common:
            return None
        ours, our_value = self._shares(name, common)
        theirs, their_value = other._shares(name, common)
        estimate = intervals.paired_proportions(ours - theirs, our_value - their_value, level)
        return intervals.as_difference(_in_percent(estimate), len(common), level)


def _in_percent(estimate: Estimate) -> Estimate:
    return Estimate(100 * estimate.value, 100 * estimate.low, 100 * estimate.high)
