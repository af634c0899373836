"""Calibrates and grades a collection's cells by label. The grades of `classify` come from here."""

from collections.abc import Mapping

from decodecli.errors import InputError
from decodecli.records.saved import listed
from decodecli.study.cells import Cell
from decodecli.study.collection import FILE, Collection
from decodecli.study.labels import LABEL_RULES, LabelGrader, as_labelled, measure_prior

_MAX_FOUND_LABELS = 200  # Generated texts with more different answers than this are not labels.


def grade(collection: Collection, *, wants_labels: bool) -> None:
    """Give labels to the graded samples that have any. `wants_labels` takes any answers for labels."""
    graders = collection.grader
    if graders is None:
        return
    for whole in collection.cells.values():
        tasks = whole.by_group() if graders.tasks or collection.by == FILE else {None: whole}
        for task, cell in tasks.items():
            *of_texts, main = graders.of(task)
            if main.name not in LABEL_RULES:
                of_texts.append(main)
            elif _has_choices(cell):
                _grade_choices(collection, cell)
            else:
                _label_answers(cell, wants_labels)
            for grader in [one for one in of_texts if one.needs_reference and _has_choices(cell)]:
                problem = (
                    f"the rule {grader.name} compares texts, and takes no reference for a choice's letter or index"
                )
                collection.warn_once(f"{problem}; --grade exact does, and reports on the labels", cell.name)
        if len(tasks) > 1:
            drop_partial_labels(whole)


def drop_partial_labels(cell: Cell) -> None:
    """Keep labels only if every task has them, since a confusion matrix of some would pass for one of all."""
    samples = cell.every_sample()
    if {sample.group for sample in samples if sample.labelled} != {sample.group for sample in samples}:
        for sample in samples:
            sample.labelled = None


def _has_choices(cell: Cell) -> bool:
    return any(sample.choices and sample.choices.scores for sample in cell.every_sample())


def check_can_calibrate(collection: Collection) -> None:
    others = [name for name, cell in collection.cells.items() if not _has_choices(cell)]
    if len(others) == len(collection.cells):
        raise InputError("--calibrate needs choice_scores, which these records lack", "make them with -p classify")
    if others:
        collection.warn_once("only classify can be calibrated, so these cells are unchanged", listed(others))


def calibrate(cells: Mapping[str, Cell], sources: Mapping[str, Cell]) -> None:
    """Choose again in each cell, without the prior that its namesake in `sources` has."""
    for name, cell in cells.items():
        if not _has_choices(cell):
            continue
        firsts = (samples[0].choices for samples in sources[name].by_prompt().values())
        cell.prior = measure_prior(name, filter(None, firsts))
        for sample in cell.every_sample():
            if sample.choices and sample.choices.scores:
                before = sample.choices.best
                sample.choices = sample.choices.without_prior(cell.prior)
                if (best := sample.choices.best) != before and best is not None:
                    sample.text, sample.thought = sample.choices.texts[best], None


def _grade_choices(collection: Collection, cell: Cell) -> None:
    graded = [
        (prompt_id, sample, sample.choices, references)
        for prompt_id, samples in cell.samples.items()
        for sample in samples.values()
        if sample.choices and (references := [one for one in sample.references or () if one.strip()])
    ]
    grader = LabelGrader([(choices, references) for *_, choices, references in graded])
    for prompt_id, sample, choices, references in graded:
        sample.choices, sample.grade, sample.labelled = grader.grade(prompt_id, choices, references)
        sample.has_no_answer = sample.grade.answer is None
    for problem, details in grader.warnings():
        collection.warn_once(problem, cell.name, details)


def _label_answers(cell: Cell, is_wanted: bool) -> None:
    """Generated answers are labels if the profile had `choices`, or if each reference recurs on average."""
    samples = cell.every_sample()
    found = [as_labelled(sample.grade) if sample.grade else None for sample in samples]
    true = {one.true for one in found if one}
    every = true | {one.predicted for one in found if one}
    are_labels = bool(cell.settings.get("choices")) or 2 <= len(true) <= len(cell.samples) / 2
    for sample, labelled in zip(samples, found, strict=True):
        sample.labelled = labelled if is_wanted or (are_labels and len(every) <= _MAX_FOUND_LABELS) else None
