"""Metrics of graded outputs: accuracy, pass@k (Chen et al., 2021) and majority votes (Wang et al., 2022)."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from itertools import combinations
from statistics import fmean

import numpy as np

from decodecli.models.arrays import Floats
from decodecli.study.collection import Cell
from decodecli.study.grading import Grade
from decodecli.study.metrics.metric import Metric, per_prompt, proportion

MAX_SUBSETS = 1000  # Up to this many subsets are enumerated. Beyond that, this many are sampled.


def accuracy_metrics(cell: Cell, seed: int, *, with_answers: bool) -> list[Metric]:
    sizes = _sizes(min(outputs_per_prompt(cell), default=1))
    metrics = [_graded("accuracy", lambda grades: fmean(grade.score for grade in grades))]
    if with_answers:
        metrics.append(_graded("answered", lambda grades: fmean(grade.answer is not None for grade in grades)))
        metrics.extend(_graded(f"majority_at_{size}", partial(majority_at, size, seed=seed)) for size in sizes)
    metrics.extend(_graded(f"pass_at_{size}", partial(pass_at, size)) for size in sizes)
    return metrics


def outputs_per_prompt(cell: Cell) -> set[int]:
    """The numbers of graded outputs that prompts have. A prompt that failed outright has one record, and is skipped."""
    graded = ([sample for sample in own.values() if sample.grade] for own in cell.samples.values())
    return {len(samples) for samples in graded if not all(sample.failed for sample in samples)}


def pass_at(size: int, grades: Sequence[Grade]) -> float:
    """The chance that at least one of `size` outputs, drawn from these, is wholly right."""
    wrong = sum(grade.score < 1 for grade in grades)
    if wrong == len(grades):
        return 0.0
    size = min(size, len(grades))
    return 1 - math.comb(wrong, size) / math.comb(len(grades), size)


def majority_at(size: int, grades: Sequence[Grade], seed: int = 0) -> float:
    """The chance that the commonest answer among `size` of these outputs is right. Tied answers share the credit."""
    scores = {grade.answer: grade.score for grade in grades if grade.answer is not None}
    if not any(scores.values()):
        return 0.0
    gives = np.array([[one.answer == answer for answer in scores] for one in grades], np.float64)  # [output, answer]
    votes = _subsets(len(grades), min(size, len(grades)), seed) @ gives  # [subset, answer]
    commonest = (votes == votes.max(axis=1, keepdims=True)) & (votes > 0)
    credit = commonest @ np.array(list(scores.values())) / np.maximum(commonest.sum(axis=1), 1)
    return float(credit.mean())


def _graded(name: str, of: Callable[[list[Grade]], float]) -> Metric:
    return proportion(name, per_prompt(lambda samples: of([sample.grade for sample in samples])), "higher", "grade")


def _sizes(outputs: int) -> list[int]:
    """The values of K: 2, 4, 8 and so on, and then the number of outputs."""
    powers = [2**exponent for exponent in range(1, outputs.bit_length())]
    return sorted({*powers, outputs} - {1})


@lru_cache(maxsize=32)
def _subsets(outputs: int, size: int, seed: int) -> Floats:
    """A matrix of [subset, output], with 1 where the output is in the subset."""
    if math.comb(outputs, size) <= MAX_SUBSETS:
        members = np.array(list(combinations(range(outputs), size)))
    else:
        members = np.random.default_rng(seed).random((MAX_SUBSETS, outputs)).argsort(axis=1)[:, :size]
    subsets = np.zeros((len(members), outputs))
    np.put_along_axis(subsets, members, 1, axis=1)
    return subsets
