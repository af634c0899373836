"""`--by file`, under which each file is a task with ids, settings and a grading rule of its own."""

import re
from collections.abc import Sequence

from decodecli.errors import log
from decodecli.study.cells import Cell, Sample
from decodecli.study.collection import Collection
from decodecli.study.graders import Graders
from decodecli.study.labelling import drop_partial_labels
from decodecli.study.names import split_name

# A task's rule is evident if all its references have one of these forms.
_FORMS = {
    "choice": re.compile(r"\(?[A-Z]\)?"),
    "number": re.compile(r"(?s)(.*\n#### )?-?\d[\d,]*(\.\d+)?"),
    "json": re.compile(r'(?s)\{\s*".*\}'),
}


def evident_graders(collection: Collection) -> Graders | None:
    """A rule for each task, if every task's references leave no doubt about it."""
    by_task: dict[str | None, list[Sample]] = {}
    for sample in collection.every_sample():
        by_task.setdefault(sample.group, []).append(sample)
    rules = {task: _evident_rule(samples) for task, samples in by_task.items()}
    if not all(task and rule and not re.search("[:=]", task) for task, rule in rules.items()):
        if any(rules.values()):
            log.warning("the references do not show every task's rule; name the rules with --grade TASK=RULE")
        return None
    typed = [f"{task}={rule}" for task, rule in rules.items()]
    if len(set(rules.values())) == 1:
        typed = [str(rule) for rule in set(rules.values())]
    log.warning("grading by the form of the references, as with %s", " ".join(f"--grade {one}" for one in typed))
    return Graders(typed)


def _evident_rule(samples: Sequence[Sample]) -> str | None:
    references = {one.strip() for sample in samples for one in sample.references or ()}
    if not references:
        return None
    rule = next((rule for rule, form in _FORMS.items() if all(map(form.fullmatch, references))), None)
    if rule != "choice" and any(sample.choices for sample in samples):
        return "exact"  # Among choices, a number may be an index.
    return rule


def join_profiles(collection: Collection) -> None:
    """Give each model one cell, if it ran only one profile on each task, which need not be the same for all tasks."""
    by_model: dict[str | None, list[Cell]] = {}
    for cell in collection.cells.values():
        by_model.setdefault(cell.model, []).append(cell)
    for cells in by_model.values():
        tasks = [task for cell in cells for task in cell.by_group()]
        if len(set(tasks)) < len(tasks):
            return
    if any(len(cells) > 1 for cells in by_model.values()):
        collection.replace_cells([_joined(cells, with_model=len(by_model) > 1) for cells in by_model.values()])


def _joined(cells: Sequence[Cell], *, with_model: bool) -> Cell:
    first = cells[0]
    name = "+".join(sorted({split_name(cell.name)[0] for cell in cells}))
    joined = Cell(f"{name},model={first.model}" if with_model and first.model else name, first.model)
    joined.runtime = first.runtime
    joined.prior = next((cell.prior for cell in cells if cell.prior), None)
    joined.samples = {prompt_id: own for cell in cells for prompt_id, own in cell.samples.items()}
    for key in dict.fromkeys(key for cell in cells for key in (*cell.settings, *cell.varied)):
        if all(key in cell.settings and cell.settings[key] == first.settings.get(key) for cell in cells):
            joined.settings[key] = first.settings[key]
        else:
            each = (cell.varied.get(key) or dict.fromkeys(cell.samples, cell.settings.get(key)) for cell in cells)
            joined.varied[key] = {prompt_id: value for own in each for prompt_id, value in own.items()}
    drop_partial_labels(joined)
    return joined
