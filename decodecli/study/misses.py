"""`--wrong`: the prompts that a cell missed, or on which it and a baseline disagree."""

import math
from collections import Counter
from statistics import fmean
from typing import Any

from decodecli.study.collection import Cell
from decodecli.study.report import Miss


def missed(cell: Cell) -> list[Miss]:
    """In the order of the records."""
    found = []
    for prompt_id, (score, answer) in _outcomes(cell).items():
        if score < 1:
            found.append(Miss(prompt_id, score, answer, _expected(cell, prompt_id), _prompt(cell, prompt_id)))
    return found


def disagreements(cell: Cell, baseline: Cell) -> list[Miss]:
    """Its losses and then its wins, on the prompts that both have."""
    theirs = _outcomes(baseline)
    found = []
    for prompt_id, (score, answer) in _outcomes(cell).items():
        if prompt_id in theirs and not math.isclose(score, theirs[prompt_id][0]):
            prompt = _prompt(cell, prompt_id)
            found.append(Miss(prompt_id, score, answer, _expected(cell, prompt_id), prompt, *theirs[prompt_id]))
    return sorted(found, key=lambda miss: miss.score > theirs[miss.id][0])


def _outcomes(cell: Cell) -> dict[str, tuple[float, str | None]]:
    """Each graded prompt's score, with the commonest of its wrong answers, or else its right one."""
    outcomes = {}
    for prompt_id, samples in cell.samples.items():
        marks = [sample.mark for sample in samples.values() if sample.mark]
        if marks:
            telling = [mark for mark in marks if mark.score < 1] or marks
            [(answer, _)] = Counter(mark.answer for mark in telling).most_common(1)
            outcomes[prompt_id] = fmean(mark.score for mark in marks), answer
    return outcomes


def _prompt(cell: Cell, prompt_id: str) -> Any:
    return next(iter(cell.samples[prompt_id].values())).prompt


def _expected(cell: Cell, prompt_id: str) -> list[str]:
    """The references as the rule read them, or as they stand."""
    sample = next(sample for sample in cell.samples[prompt_id].values() if sample.mark)
    assert sample.mark is not None
    return list(sample.mark.expected or sample.references or ())
