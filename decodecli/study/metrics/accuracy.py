"""Metrics of graded outputs: accuracy, pass@k (Chen et al., 2021) and majority votes (Wang et al., 2022)."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from itertools import combinations
from statistics import fmean

import numpy as np

from decodecli.models.arrays import Floats
from decodecli.study.collection import Cell
from decodecli.study.grading import Mark
from decodecli.study.metrics.metric import Metric, per_prompt, proportion

MOST_SUBSETS = 1000  # Where there are no more than this, all are counted.


def accuracy_metrics(cell: Cell, seed: int, *, with_answers: bool) -> list[Metric]:
    sizes = _sizes(min(outputs_per_prompt(cell), default=1))
    metrics = [_of_marks("accuracy", lambda marks: fmean(mark.score for mark in marks))]
    if with_answers:
        metrics.append(_of_marks("answered", lambda marks: fmean(mark.answer is not None for mark in marks)))
        metrics.extend(_of_marks(f"majority_at_{size}", partial(majority_at, size, seed=seed)) for size in sizes)
    metrics.extend(_of_marks(f"pass_at_{size}", partial(pass_at, size)) for size in sizes)
    return metrics


def outputs_per_prompt(cell: Cell) -> set[int]:
    """How many graded outputs its prompts have. One that failed outright left a single record, and is passed over."""
    graded = ([sample for sample in own.values() if sample.mark] for own in cell.samples.values())
    return {len(samples) for samples in graded if not all(sample.failed for sample in samples)}


def pass_at(size: int, marks: Sequence[Mark]) -> float:
    """The chance that at least one of `size` outputs, drawn from these, is wholly right."""
    wrong = sum(mark.score < 1 for mark in marks)
    if wrong == len(marks):
        return 0.0
    size = min(size, len(marks))
    return 1 - math.comb(wrong, size) / math.comb(len(marks), size)


def majority_at(size: int, marks: Sequence[Mark], seed: int = 0) -> float:
    """The chance that the commonest answer among `size` of these outputs is right. Tied answers share the credit."""
    scores = {mark.answer: mark.score for mark in marks if mark.answer is not None}
    if not any(scores.values()):
        return 0.0
    gives = np.array([[mark.answer == answer for answer in scores] for mark in marks], np.float64)  # [output, answer]
    votes = _subsets(len(marks), min(size, len(marks)), seed) @ gives  # [subset, answer]
    commonest = (votes == votes.max(axis=1, keepdims=True)) & (votes > 0)
    credit = commonest @ np.array(list(scores.values())) / np.maximum(commonest.sum(axis=1), 1)
    return float(credit.mean())


def _of_marks(name: str, of: Callable[[list[Mark]], float]) -> Metric:
    return proportion(name, per_prompt(lambda samples: of([sample.mark for sample in samples])), "higher", "mark")


def _sizes(outputs: int) -> list[int]:
    """2, 4, 8 and so on, and then all of them."""
    powers = [2**exponent for exponent in range(1, outputs.bit_length())]
    return sorted({*powers, outputs} - {1})


@lru_cache(maxsize=32)
def _subsets(outputs: int, size: int, seed: int) -> Floats:
    """[subset, output], with 1 where the output is in the subset."""
    if math.comb(outputs, size) <= MOST_SUBSETS:
        members = np.array(list(combinations(range(outputs), size)))
    else:
        members = np.random.default_rng(seed).random((MOST_SUBSETS, outputs)).argsort(axis=1)[:, :size]
    subsets = np.zeros((len(members), outputs))
    np.put_along_axis(subsets, members, 1, axis=1)
    return subsets
