"""What went wrong in a graded cell: counts of doubtful outputs, and the prompts that `--wrong` lists."""

import math
from collections import Counter
from dataclasses import replace
from statistics import fmean

from decodecli.study.cells import Cell, Sample
from decodecli.study.report import Counts, Miss

# These are decode's own two reasons, and the names that other tools give them.
_CUT_OFF = ("length", "context", "max_tokens", "max_output_tokens", "model_context_window_exceeded")


def is_cut_off(sample: Sample) -> bool:
    return (sample.finish_reason or "").lower() in _CUT_OFF and not sample.is_scored


def count_doubtful(cell: Cell) -> Counts:
    samples = cell.every_sample()
    return Counts(
        ambiguous=sum(sample.grade.is_ambiguous for sample in samples if sample.grade),
        cut_off=sum(map(is_cut_off, samples)) if any(sample.finish_reason for sample in samples) else None,
        no_answer=sum(sample.has_no_answer for sample in samples),
    )


def misses(cell: Cell, baseline: Cell | None) -> list[Miss]:
    """The prompts that a cell got wrong. Against a baseline, the cell's losses and then its wins."""
    if baseline is None:
        return [ours for ours in _prompt_results(cell) if ours.score < 1]
    theirs = {result.id: result for result in _prompt_results(baseline)}
    found = [
        replace(ours, **{f"baseline_{name}": getattr(other, name) for name in ("score", "answer", "passage", "fields")})
        for ours in _prompt_results(cell)
        if (other := theirs.get(ours.id)) and not math.isclose(ours.score, other.score)
    ]
    return sorted(found, key=lambda miss: miss.score > theirs[miss.id].score)


def _prompt_results(cell: Cell) -> list[Miss]:
    """Each graded prompt's mean score, with its commonest wrong answer, or else its right answer."""
    results = []
    for prompt_id, own in cell.samples.items():
        if grades := [sample.grade for sample in own.values() if sample.grade]:
            first = next(sample for sample in own.values() if sample.grade)
            candidates = [grade for grade in grades if grade.score < 1] or grades
            [(answer, _)] = Counter(grade.answer for grade in candidates).most_common(1)
            shown = next(grade for grade in candidates if grade.answer == answer)
            references = list(grades[0].expected or first.references or ())
            score = fmean(grade.score for grade in grades)
            fields = list(shown.wrong_fields) or None
            results.append(Miss(prompt_id, score, answer, references, first.prompt, shown.passage, fields=fields))
    return results
