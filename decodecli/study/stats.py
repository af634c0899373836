"""A cell's sufficient statistics, and the estimates and paired differences that come from them."""

import math
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from decodecli.models.arrays import Floats
from decodecli.study import intervals
from decodecli.study.collection import Sample
from decodecli.study.intervals import LEVEL, Difference, Estimate
from decodecli.study.metrics.metric import Metric, Sums


class CellStats:
    def __init__(self, samples: Mapping[str, Sequence[Sample]], metrics: Iterable[Metric]) -> None:
        """`samples` maps each prompt id to its samples, as `Cell.by_prompt` does."""
        self.metrics = {metric.name: metric for metric in metrics}
        self.prompt_ids = samples.keys()
        self._rows = {prompt_id: row for row, prompt_id in enumerate(samples)}
        self._tables: dict[Sums, Floats] = {}  # Each is [prompt, statistic]. Several metrics may share one.
        for metric in self.metrics.values():
            if metric.sums not in self._tables:
                sums = [metric.sums(metric.usable(own)) for own in samples.values()]
                self._tables[metric.sums] = np.array(sums, np.float64)

    def value(self, name: str) -> float:
        """The metric over all prompts, or NaN if it is undefined."""
        metric = self.metrics[name]
        with np.errstate(all="ignore"):
            return float(metric.value(self._tables[metric.sums].sum(axis=0, keepdims=True))[0])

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
        self, other: "CellStats", names: Iterable[str] | None = None, seed: int = 0, level: float = LEVEL
    ) -> dict[str, Difference]:
        """This cell minus the other, paired on the prompts that both have."""
        shared = [name for name in names or self.metrics if name in self.metrics and name in other.metrics]
        common = [prompt_id for prompt_id in self._rows if prompt_id in other._rows]
        if not common:
            return {}
        ours = self._resampled(common, shared, seed)
        theirs = other._resampled(common, shared, seed)
        found = {}
        for name in shared:
            if self.metrics[name].is_proportion:
                difference = self._proportion_difference(other, name, level)
            else:
                with np.errstate(invalid="ignore"):
                    estimate = intervals.percentiles(ours[name] - theirs[name], level)
                difference = intervals.as_difference(estimate, len(common), level) if estimate else None
            if difference:
                found[name] = difference
        return found

    def _table(self, name: str, prompt_ids: Sequence[str]) -> Floats:
        return self._tables[self.metrics[name].sums][[self._rows[prompt_id] for prompt_id in prompt_ids]]

    def _resampled(self, prompt_ids: Sequence[str], names: Sequence[str], seed: int) -> dict[str, Floats]:
        """Each bootstrapped metric's values, [1 + resample]: on these prompts, and then on each resample of them."""
        tables = {name: self._table(name, prompt_ids) for name in names if not self.metrics[name].is_proportion}
        if not tables:
            return {}
        sums = intervals.resampled_sums(np.hstack(list(tables.values())), seed)
        ends = np.cumsum([table.shape[1] for table in tables.values()])
        blocks = np.hsplit(sums, ends[:-1])
        with np.errstate(all="ignore"):
            return {name: self.metrics[name].value(block) for name, block in zip(tables, blocks, strict=True)}

    def _scored_prompts(self, name: str) -> list[str]:
        """The prompts on which a proportion has at least one trial."""
        trials = self._tables[self.metrics[name].sums][:, 1]
        return [prompt_id for prompt_id, row in self._rows.items() if trials[row]]

    def _shares(self, name: str, prompt_ids: Sequence[str]) -> tuple[Floats, float]:
        """A proportion from 0 to 1 on each of these prompts, and pooled over all of them."""
        hits, totals = self._table(name, prompt_ids).T
        return hits / totals, math.fsum(hits) / math.fsum(totals)

    def _proportion(self, name: str, level: float) -> Estimate | None:
        prompt_ids = self._scored_prompts(name)
        if not prompt_ids:
            return None
        return _in_percent(intervals.proportion(*self._shares(name, prompt_ids), level))

    def _proportion_difference(self, other: "CellStats", name: str, level: float) -> Difference | None:
        common = sorted({*self._scored_prompts(name)} & {*other._scored_prompts(name)})
        if not common:
            return None
        ours, our_value = self._shares(name, common)
        theirs, their_value = other._shares(name, common)
        estimate = intervals.paired_proportions(ours - theirs, our_value - their_value, level)
        return intervals.as_difference(_in_percent(estimate), len(common), level)


def _in_percent(estimate: Estimate) -> Estimate:
    return Estimate(100 * estimate.value, 100 * estimate.low, 100 * estimate.high)
