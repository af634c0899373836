"""Metrics of graded outputs: accuracy, pass@k (Chen et al., 2021) and majority votes (Wang et al., 2022)."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from itertools import combinations
from statistics import fmean

import numpy as np

from decodecli.models.arrays import Floats
from decodecli.study.cells import Cell
from decodecli.study.grading import Grade
from decodecli.study.metrics.metric import Metric, per_prompt, proportion

MAX_SUBSETS = 1000  # Up to this many subsets are enumerated. Beyond that, this many are sampled.

_MAX_TABULATED = 256  # For more outputs than this, a table of the subsets would take too much memory.
_VOTES_AT_ONCE = 1 << 16


def accuracy_metrics(cell: Cell, seed: int, *, with_answers: bool) -> list[Metric]:
    sizes = _sizes(min(outputs_per_prompt(cell), default=1))
    metrics = [_graded("accuracy", lambda grades: fmean(grade.score for grade in grades))]
    if with_answers:
        metrics.append(_graded("answered", lambda grades: fmean(grade.answer is not None for grade in grades)))
        metrics.extend(_graded(f"majority_at_{size}", partial(majority_at, size, seed=seed), size) for size in sizes)
    metrics.extend(_graded(f"pass_at_{size}", partial(pass_at, size), size) for size in sizes)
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
    worth = np.array(list(scores.values()))
    credits = []
    for votes in _votes([grade.answer for grade in grades], list(scores), min(size, len(grades)), seed):
        commonest = (votes == votes.max(axis=1, keepdims=True)) & (votes > 0)
        credits.append(commonest @ worth / np.maximum(commonest.sum(axis=1), 1))
    return float(np.concatenate(credits).mean())


def _votes(given: Sequence[str | None], answers: Sequence[str], size: int, seed: int) -> Iterator[Floats]:
    """Blocks of [subset, answer]: the votes for each answer, in subsets of `size` of the outputs' `given` answers."""
    if len(given) <= _MAX_TABULATED:
        gives = np.array([[one == answer for answer in answers] for one in given], np.float64)  # [output, answer]
        yield _subsets(len(given), size, seed) @ gives
        return
    counts = Counter(given)
    urn = [counts[answer] for answer in (*answers, None)]
    rng = np.random.default_rng(seed)
    subsets = MAX_SUBSETS if size < len(given) else 1
    at_once = max(_VOTES_AT_ONCE // len(urn), 1)
    for done in range(0, subsets, at_once):
        votes = rng.multivariate_hypergeometric(urn, size, min(at_once, subsets - done), method="count")
        yield votes[:, :-1].astype(np.float64)


def _graded(name: str, of: Callable[[list[Grade]], float], samples_needed: int = 1) -> Metric:
    sums = per_prompt(lambda samples: of([sample.grade for sample in samples]))
    return replace(proportion(name, sums, "higher", "grade"), samples_needed=samples_needed)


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
