"""Metrics with bootstrap intervals, paired differences, and the best trade-offs."""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from decodecli.errors import DecodeError, suggest
from decodecli.models.arrays import Floats
from decodecli.records import saved
from decodecli.study.collection import Collection, Group, Sample
from decodecli.study.metrics import Counter, Metric, metrics_for

log = logging.getLogger("decodecli")

RESAMPLES = 1000
_WEIGHTS_AT_ONCE = 1 << 21


@dataclass(frozen=True)
class Estimate:
    value: float
    low: float
    high: float


@dataclass(frozen=True)
class Difference(Estimate):
    within_noise: bool


@dataclass
class Row:
    name: str
    prompts: int
    outputs: int
    finish_reasons: dict[str, int]
    metrics: dict[str, Estimate]
    differences: dict[str, Difference] = field(default_factory=dict)
    best_trade_off: bool = False  # no other profile is both likelier and more diverse


@dataclass(frozen=True)
class Report:
    profiles: list[Row]
    better: dict[str, str | None]  # every metric that some profile has, in order
    baseline: str | None
    seed: int
    resamples: int = RESAMPLES

    @property
    def likelihood(self) -> str:
        return "coherence" if "coherence" in self.better else "mean_logprob"

    def winner(self, by: str, among: Sequence[str]) -> str:
        """`by` is a metric, or a profile's own name."""
        if by in among:
            return by
        rows = [row for row in self.profiles if row.name in among and by in row.metrics]
        if not rows or not self.better[by]:
            ranked = [name for name, better in self.better.items() if better]
            raise DecodeError(f"--best {by}: choose a profile from decode's own records, or {', '.join(ranked)}")
        return (max if self.better[by] == "higher" else min)(rows, key=lambda row: row.metrics[by].value).name


class _Sums:
    """One group's counts: a row for each prompt, and some columns for each metric."""

    def __init__(self, group: Group, metrics: Sequence[Metric]) -> None:
        self.rows = {prompt_id: at for at, prompt_id in enumerate(sorted(group.samples))}
        self.metrics: dict[Metric, slice] = {}
        blocks: list[Floats] = [np.zeros((len(self.rows), 0))]
        shared: dict[Counter, slice] = {}
        for metric in metrics:
            if metric.count not in shared:
                usable = [[one for one in group.samples[key].values() if _counts(one, metric)] for key in self.rows]
                if not any(usable):
                    continue
                start = sum(block.shape[1] for block in blocks)
                blocks.append(np.array(list(map(metric.count, usable)), np.float64))
                shared[metric.count] = slice(start, start + blocks[-1].shape[1])
            self.metrics[metric] = shared[metric.count]
        self.table = np.maximum(np.hstack(blocks), -1e300)  # 0 * -inf would spoil resamples that leave it out

    def resample(self, prompt_ids: Sequence[str], seed: int) -> dict[str, Floats]:
        """Each metric on these prompts, then on each resample. The same prompts and seed give the same resamples."""
        table, size = self.table[[self.rows[key] for key in prompt_ids]], len(prompt_ids)
        chance, sums = np.random.default_rng(seed), [table.sum(axis=0, keepdims=True)]
        at_once = max(_WEIGHTS_AT_ONCE // size, 1)
        with np.errstate(all="ignore"):
            for done in range(0, RESAMPLES, at_once):
                draws = chance.integers(size, size=(min(at_once, RESAMPLES - done), size))
                sums.append(np.array([np.bincount(draw, minlength=size) for draw in draws], np.float64) @ table)
            every = np.concatenate(sums)
            every[every < -1e200] = -np.inf
            return {metric.name: metric.value(every[:, columns]) for metric, columns in self.metrics.items()}


def _counts(sample: Sample, metric: Metric) -> bool:
    usable = metric.with_failures or sample.finish_reason != "error"
    return usable and all(getattr(sample, need) is not None for need in metric.needs)


def measure(collection: Collection, baseline: str | None = None, seed: int = 0) -> Report:
    groups = collection.groups
    metrics = metrics_for([sample for group in groups.values() for sample in group.every_sample()])
    base = _Sums(groups[baseline], metrics) if baseline is not None else None
    rows = []
    for name, group in groups.items():
        sums, samples = _Sums(group, metrics), group.every_sample()
        reasons = [one.finish_reason for one in samples if one.finish_reason]
        counts = {reason: reasons.count(reason) for reason in dict.fromkeys(reasons)}
        rows.append(Row(name, len(sums.rows), len(samples), counts, _estimates(sums.resample(list(sums.rows), seed))))
        if base and name != baseline:
            rows[-1].differences = _differences(sums, base, seed)
            if not rows[-1].differences:
                log.warning("%s shares no prompt id with %s, so it has no differences", name, baseline)
    present = {metric.name: metric.better for metric in metrics if any(metric.name in row.metrics for row in rows)}
    report = Report(rows, dict(present), baseline, seed)
    _mark_trade_offs([row for row in rows if groups[row.name] is not collection.reference_group], report.likelihood)
    return report


def check_baseline(collection: Collection, baseline: str | None) -> None:
    if baseline is not None and baseline not in collection.groups:
        advice = suggest(baseline, collection.groups) or f"; there are {saved.listed(list(collection.groups))}"
        raise DecodeError(f"--baseline: no profile is named {baseline!r}{advice}")


def _estimates(resampled: Mapping[str, Floats]) -> dict[str, Estimate]:
    found = {}
    for name, values in resampled.items():
        if not math.isnan(value := float(values[0])):
            low, high = np.nanquantile(values[1:], [0.025, 0.975], method="nearest").tolist()
            found[name] = Estimate(value, min(low, value), max(high, value))
    return found


def _differences(own: _Sums, base: _Sums, seed: int) -> dict[str, Difference]:
    """On the prompts that both have, resampled together."""
    common = [key for key in own.rows if key in base.rows]
    if not common:
        return {}
    ours, theirs = own.resample(common, seed), base.resample(common, seed)
    with np.errstate(invalid="ignore"):
        estimates = _estimates({name: ours[name] - theirs[name] for name in ours if name in theirs})
    return {
        name: Difference(one.value, one.low, one.high, len(common) < 2 or one.low <= 0 <= one.high)
        for name, one in estimates.items()
    }


def _mark_trade_offs(rows: Sequence[Row], likelihood: str) -> None:
    def place(row: Row) -> Any:
        return row.metrics[likelihood].value, row.metrics["diversity"].value

    best = None
    for row in sorted((row for row in rows if {likelihood, "diversity"} <= set(row.metrics)), key=place, reverse=True):
        row.best_trade_off = best is None or place(row)[1] > best[1] or place(row) == best
        best = place(row) if row.best_trade_off else best
