"""Checks that a report's numbers mean what they seem to. Each one refuses the records, or warns of a caveat."""

from collections.abc import Sequence

from decodecli.errors import InputError, log
from decodecli.records.saved import listed
from decodecli.study.cells import Cell, Sample
from decodecli.study.collection import Collection
from decodecli.study.metrics import catalog
from decodecli.study.metrics.accuracy import outputs_per_prompt
from decodecli.study.words import bare_words

_FEWEST_ALIKE = 5  # Fewer prompts than this often get one answer by chance.
_LONGEST_QUOTE = 40


def refuse_given_texts(collection: Collection, option: str) -> None:
    """Refuse an option that would compare references with texts that no model wrote."""
    cells = collection.cells.values()
    if scored := [cell.name for cell in cells if any(sample.is_scored for sample in cell.every_sample())]:
        cause = f"{option}: {listed(scored)} holds records of `decode score`, whose text is the reference itself"
        raise InputError(cause, "generate outputs with `decode run` or `decode sweep`", "use --sort mean_logprob")
    samples = [sample for cell in cells if cell is not collection.reference_cell for sample in cell.every_sample()]
    if any(sample.given for sample in samples) and all(sample.failed or sample.is_all_given for sample in samples):
        cause = f"{option}: the model wrote none of these texts, which were all given by a prefix or a branch"
        raise InputError(cause, "give less of each text, so that the model writes the answer")


def warn_of_caveats(collection: Collection, cells: Sequence[Cell], *, are_compared: bool) -> None:
    for name in filter(catalog.is_taken, collection.method_fields):
        log.warning("the field %s is left out, because a built-in metric has that name; rename the field", name)
    if not are_compared:
        return
    if len({frozenset(cell.samples) for cell in cells}) > 1:
        log.warning("the cells have different prompts; each is measured on its own, and compared on those shared")
    if any(sample.is_scored for cell in cells for sample in cell.every_sample()):
        log.warning("records of `decode score` hold the reference as their text, so they get no overlap metrics")
    for cell in cells:
        if helped := [key for key, own in cell.samples.items() if any(map(_was_given_the_answer, own.values()))]:
            problem = f"in {cell.name}, a prefix or a branch gave the whole output or part of the reference"
            log.warning("%s, and that text is scored as the model's, for the prompts %s", problem, listed(helped))
    _warn_of_constant_answers(cells)
    if collection.grader:
        _warn_of_grades(collection, cells)


def constant_answer(cell: Cell) -> str | None:
    """The quoted answer that a cell gives whatever the prompt, if there is one and it is not always right."""
    answered = [(key, sample) for key, own in cell.samples.items() for sample in own.values() if _answer(sample)]
    answers = {_answer(sample) for _, sample in answered}
    is_always_right = all(sample.grade and sample.grade.score == 1 for _, sample in answered)
    if len(answers) != 1 or len({key for key, _ in answered}) < _FEWEST_ALIKE or is_always_right:
        return None
    [answer] = answers
    return repr(answer if len(answer) <= _LONGEST_QUOTE else f"{answer[:_LONGEST_QUOTE]}…")


def _answer(sample: Sample) -> str:
    """The answer that the grading rule found, or else all the text after any thought."""
    if sample.failed or sample.has_no_answer:
        return ""
    return sample.grade.answer if sample.grade and sample.grade.answer is not None else sample.answer.strip()


def _warn_of_constant_answers(cells: Sequence[Cell]) -> None:
    by_answer: dict[str, list[str]] = {}
    for cell in cells:
        if answer := constant_answer(cell):
            by_answer.setdefault(answer, []).append(cell.name)
    for answer, names in by_answer.items():
        where = "" if len(names) == len(cells) else f"in {listed(names)}, "
        log.warning("%severy answer is the same, %s, whatever the prompt; check how it is asked", where, answer)


def _was_given_the_answer(sample: Sample) -> bool:
    """Whether the given start of an output is all of it, holds a reference, or is how a reference starts."""
    if not sample.given or not sample.references or sample.failed:
        return False
    given = f" {' '.join(bare_words(sample.given))} "
    references = [f" {' '.join(words)} " for words in map(bare_words, sample.references) if words]
    return sample.is_all_given or any(one in given or one.startswith(given) for one in references)


def _warn_of_grades(collection: Collection, cells: Sequence[Cell]) -> None:
    assert collection.grader
    samples = [(key, sample) for cell in cells for key, own in cell.samples.items() for sample in own.values()]
    if ungraded := list(dict.fromkeys(key for key, sample in samples if sample.grade is None)):
        log.warning("outputs without a reference are not graded; their prompts are %s", listed(ungraded))
    has_fields = {key: "field_accuracy" in one.scores for key, one in samples if "valid_json" in one.scores}
    if any(has_fields.values()) and (others := [key for key, has in has_fields.items() if not has]):
        log.warning("the fields' scores leave out the prompts whose reference is not one object: %s", listed(others))
    unanswerable: dict[str, dict[str, None]] = {}  # The prompts' ids, for each rule.
    for key, sample in samples:
        grader = collection.grader.main(sample.group)
        if sample.grade and not sample.grade.expected and grader.extracts_answers:
            unanswerable.setdefault(grader.name, {})[key] = None
    for rule, prompt_ids in unanswerable.items():
        problem = f"the rule {rule} finds no answer in some references"
        log.warning("%s, so no output can be right for the prompts %s", problem, listed(list(prompt_ids)))
    for cell in cells:
        if len(sizes := outputs_per_prompt(cell)) > 1:
            span = f"{min(sizes)} to {max(sizes)} outputs for each prompt"
            log.warning("%s has %s, so pass@k and votes go no further than %d", cell.name, span, min(sizes))
