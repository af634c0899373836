"""Metrics of named scores, which come from several rules, from a JSON answer's fields, or from a grader's object."""

from collections.abc import Iterable
from dataclasses import replace
from statistics import fmean

from decodecli.study.cells import Sample
from decodecli.study.grading import SCORE
from decodecli.study.metrics.metric import Metric, per_prompt, proportion


def score_metrics(names: Iterable[str]) -> list[Metric]:
    return list(map(_score_metric, names))


def _score_metric(name: str) -> Metric:
    """The mean of a score in percent, over the outputs that have it. Every prompt weighs the same, as for accuracy."""

    def applies_to(sample: Sample) -> bool:
        # A user's grader is not asked about an output that failed or never finished thinking, which scores 0.
        was_not_asked = name.startswith(SCORE) and (sample.failed or sample.is_unfinished)
        return name in sample.scores or (was_not_asked and sample.grade is not None)

    sums = per_prompt(lambda samples: fmean(sample.scores.get(name, 0) for sample in samples))
    return replace(proportion(name, sums, "higher", "grade"), applies_to=applies_to)
