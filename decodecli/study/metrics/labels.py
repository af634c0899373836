"""Metrics of labels and of their probabilities. Each follows scikit-learn's definition, where it has one."""

from collections.abc import Sequence

import numpy as np

from decodecli.models.arrays import Floats
from decodecli.study.cells import Sample
from decodecli.study.metrics.metric import PERCENT, Metric, having, per_output, ratio

LABEL_METRICS = ("macro_f1", "brier", "ece")

_BINS = 10
_INNER_EDGES = np.linspace(0, 1, _BINS + 1)[1:-1]


def label_metrics(samples: Sequence[Sample]) -> list[Metric]:
    labels = {label for sample in samples if sample.labelled for label in sample.labelled if label is not None}
    if not labels:
        return []
    positions = {label: position for position, label in enumerate(sorted(labels))}

    def f1_sums(own: Sequence[Sample]) -> list[float]:
        """For each label, twice its true positives. Then for each, its references plus its predictions."""
        sums = [0.0] * (2 * len(positions))
        for true, predicted in filter(None, (sample.labelled for sample in own)):
            sums[positions[true]] += 2 * (true == predicted)
            for label in (true, predicted):
                if label is not None:
                    sums[len(positions) + positions[label]] += 1
        return sums

    # scikit-learn halves the Brier score of two classes, so that it is the squared error of one probability.
    scale = 0.5 if all(len(sample.choices.texts) == 2 for sample in samples if sample.choices) else 1.0
    return [
        Metric("macro_f1", f1_sums, _macro_f1, "higher", having("labelled"), with_failures=True, bounds=PERCENT),
        Metric("brier", per_output(_squared_error), ratio(scale), "lower", has_confidence, bounds=(0, 2 * scale)),
        Metric("ece", _bin_sums, _calibration_error, "lower", has_confidence, bounds=(0, 1)),
    ]


def has_confidence(sample: Sample) -> bool:
    return bool(sample.labelled and sample.choices and sample.choices.probabilities)


def _macro_f1(sums: Floats) -> Floats:
    """The mean F1 of the labels that are some output's reference or prediction."""
    doubled_hits, occurrences = np.hsplit(sums, 2)
    scores = doubled_hits / np.maximum(occurrences, 1)  # [resample, label]
    means: Floats = 100 * scores.sum(axis=1) / np.count_nonzero(occurrences, axis=1)
    return means


def _squared_error(sample: Sample) -> float:
    """A reference that is no choice counts as a class of probability 0."""
    assert sample.choices
    true = sample.choices.true
    errors = (probability - (position == true) for position, probability in enumerate(sample.choices.probabilities))
    return sum(error**2 for error in errors) + (true is None)


def _bin_sums(samples: Sequence[Sample]) -> list[float]:
    """For each bin of the top probability, that probability less the score. Then the number of outputs."""
    sums = [0.0] * _BINS
    for sample in samples:
        assert sample.choices and sample.grade
        confidence = sample.choices.confidence
        sums[int(np.searchsorted(_INNER_EDGES, confidence))] += confidence - sample.grade.score
    return [*sums, len(samples)]


def _calibration_error(sums: Floats) -> Floats:
    errors: Floats = np.abs(sums[:, :-1]).sum(axis=1) / sums[:, -1]
    return errors
