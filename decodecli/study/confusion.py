"""The part of a report that only labels have: the confusion matrix, and accuracy against coverage."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from decodecli.study import intervals
from decodecli.study.cells import Cell, Sample
from decodecli.study.metrics.labels import has_confidence

_COVERAGE_STEPS = 10


@dataclass(frozen=True)
class Confusion:
    """One entry of the confusion matrix."""

    reference: str
    predicted: str | None  # None means that the output failed, or has no answer.
    count: int


@dataclass(frozen=True)
class LabelScores:
    """Percentages, as in scikit-learn's `classification_report`. One that would divide by zero is 0."""

    label: str
    support: int  # The number of outputs whose reference is this label.
    precision: float
    recall: float
    f1: float


@dataclass(frozen=True)
class Coverage:
    """The result of accepting only the outputs whose top probability is at least `threshold`."""

    threshold: float
    outputs: int
    coverage: float  # This and the accuracy are percentages.
    accuracy: float
    low: float
    high: float


@dataclass(frozen=True)
class LabelReport:
    classes: list[LabelScores]
    confusion: list[Confusion]  # The entries that are not 0.
    majority_label: str
    majority_baseline: float  # The accuracy of always answering the commonest reference.
    coverage: list[Coverage]  # From the lowest threshold up. It is empty if the outputs have no probabilities.


def label_report(cell: Cell) -> LabelReport | None:
    samples = [sample for own in cell.by_prompt().values() for sample in own if sample.labelled]
    pairs = Counter(sample.labelled for sample in samples if sample.labelled)
    if not pairs:
        return None
    support = Counter(sample.labelled.true for sample in samples if sample.labelled)
    predicted = Counter(sample.labelled.predicted for sample in samples if sample.labelled)
    hits = {pair.true: count for pair, count in pairs.items() if pair.true == pair.predicted}

    # The labels keep the order of the choices, if they are those.
    offered = next((sample.choices.texts for sample in samples if sample.choices), ())
    occurring = {*support, *(label for label in predicted if label is not None)}
    labels = [label for label in dict.fromkeys([*offered, *sorted(occurring)]) if label in occurring]
    places: dict[str | None, int] = {label: place for place, label in enumerate(labels)} | {None: len(labels)}

    def scores(label: str) -> LabelScores:
        wholes = predicted[label], support[label], (predicted[label] + support[label]) / 2
        return LabelScores(label, support[label], *(100 * hits.get(label, 0) / (whole or 1) for whole in wholes))

    majority = max(labels, key=support.__getitem__)
    in_order = sorted(pairs, key=lambda pair: (places[pair.true], places[pair.predicted]))
    return LabelReport(
        classes=list(map(scores, labels)),
        confusion=[Confusion(*pair, pairs[pair]) for pair in in_order],
        majority_label=majority,
        majority_baseline=100 * support[majority] / len(samples),
        coverage=list(_coverage(samples)) if any(map(has_confidence, samples)) else [],
    )


def _coverage(samples: Sequence[Sample]) -> Iterator[Coverage]:
    """A point for about each tenth of the outputs. A failed output has a probability of 0, and is wrong."""
    confidences = np.array([sample.choices.confidence if sample.choices else 0.0 for sample in samples])
    scores = np.array([sample.grade.score if sample.grade else 0.0 for sample in samples])
    ascending = np.sort(confidences)
    for lowest in np.unique(ascending[np.arange(_COVERAGE_STEPS) * len(samples) // _COVERAGE_STEPS]).tolist():
        accepted = scores[confidences >= lowest]
        rejected = confidences[confidences < lowest]
        threshold = _shortest_between(float(rejected.max()), lowest) if len(rejected) else 0.0
        share = intervals.proportion(accepted)
        accuracy = 100 * share.value, 100 * share.low, 100 * share.high
        yield Coverage(threshold, len(accepted), 100 * len(accepted) / len(samples), *accuracy)


def _shortest_between(rejected: float, accepted: float) -> float:
    """The threshold with the fewest digits that separates two probabilities, so that it can be copied as printed."""
    rounded = (math.floor(accepted * 10**digits) / 10**digits for digits in range(2, 16))
    return next((one for one in rounded if rejected < one <= accepted), accepted)
