"""Saving a study's winner as a profile, with comments on the conditions that a profile cannot hold."""

from collections.abc import Iterator
from itertools import takewhile
from pathlib import Path

from decodecli.errors import InputError
from decodecli.profiles.resolve import resolve
from decodecli.profiles.schema import to_yaml
from decodecli.records.identity import is_url
from decodecli.study.caveats import constant_answer
from decodecli.study.cells import Cell
from decodecli.study.report import Report
from decodecli.study.settings import settings_lines

_SHORTEST_TEMPLATE = 12  # Prompts may share fewer characters than this by chance.
_LONGEST_QUOTE = 160
_DESCRIPTION = "Chosen from a study"


def winner_note(report: Report) -> str:
    """The winner, with the settings that set it apart and any reason to doubt that it is better."""
    cells = [cell for cell in report.collection.cells.values() if cell is not report.collection.reference_cell]
    winner = report.collection.cells[str(report.winner)]
    settings = settings_lines([winner, *cells], with_model=True)[0]
    clauses = [f"the winner is {winner.name}" + (f" ({settings})" if settings else "")]
    if report.verdict.best == [winner.name] and report.verdict.lead and report.verdict.lead.within_noise:
        clauses.append("its lead is within noise")
    if answer := constant_answer(winner):
        clauses.append(f"it answers {answer} to every prompt")
    return "; ".join(clauses)


def as_profile(cell: Cell, report: Report) -> str:
    """The cell's settings as YAML. The seed is left out, because it belongs to the study."""
    name = cell.name
    if "strategy" in cell.varied:
        raise InputError(f"{name} cannot be saved as a profile: it has several strategies", "report on one task's file")
    if "strategy" not in cell.settings:
        raise InputError(f"{name} cannot be saved as a profile: its records are not decode's, and hold no settings")
    [profile] = resolve(cell.settings | {"seed": None} | _calibration(cell))
    about: dict[str, str | None] = {"description": f"{_DESCRIPTION}: {name}"}
    if not is_url(cell.model):  # A profile cannot name a server.
        about["model"] = cell.model
    if "template" in cell.settings:
        about["template"] = cell.settings["template"]
    text = to_yaml(about | profile.effective_settings)
    # The verdict is about the leading cell, which `--best` need not have picked.
    remarks = [report.verdict.sentence, *([] if name in report.verdict.best else [f"Note: {winner_note(report)}."])]
    text += "".join(f"# {''.join(filter(str.isprintable, remark))}\n" for remark in remarks)
    if conditions := list(depended_on(cell)):
        text += "# Its score also depended on these, which this file does not hold:\n"
        text += "".join(f"# - {condition}\n" for condition in conditions)
    return text


def _calibration(cell: Cell) -> dict[str, dict[str, float]]:
    """The key that repeats `--calibrate`. Records that had a prior already were measured after its removal."""
    if cell.prior is None:
        return {}
    earlier = {choice.strip(): value for choice, value in (cell.settings.get("choice_prior") or {}).items()}
    return {"choice_prior": {label: round(value + earlier.get(label, 0), 6) for label, value in cell.prior.items()}}


def is_a_saved_winner(path: Path) -> bool:
    return path.is_file() and _DESCRIPTION in path.read_text("utf-8", errors="replace").partition("\n")[0]


def depended_on(cell: Cell) -> Iterator[str]:
    """The conditions outside the profile that the records reveal. Their text is quoted, so each fits one line."""
    if "template" not in cell.settings:
        yield from _shared_text(cell)
    if cell.shots:
        yield f"the {cell.shots} examples of --shots"
    for key in cell.varied:
        if key != "seed":
            yield f"the {key} of each prompt, from the prompt file"
    runtime = cell.runtime
    if is_url(cell.model):
        yield f"the server, which --model names: {cell.model!r}"
    if runtime.get("left_out"):
        yield f"the server running without these settings: {runtime['left_out']!r}"
    if runtime.get("model", cell.model) != cell.model:
        yield f"the base model {runtime['model']!r}"
    if runtime.get("dtype") not in (None, "float32"):
        yield f"the dtype {runtime['dtype']!r}"
    if runtime.get("revision"):
        yield f"the model's revision {runtime['revision']!r}"


def _shared_text(cell: Cell) -> Iterator[str]:
    """The text that all prompts share, which does what a template would."""
    given = [sample.prompt for sample in cell.every_sample()]
    if any(isinstance(prompt, list) and len(prompt) > 1 for prompt in given):
        yield "the earlier messages of each chat, from the prompt file"
    prompts = {prompt for prompt in given if isinstance(prompt, str)}
    if len(prompts) < 2:
        return
    start = _common_prefix(prompts)
    end = _common_prefix({prompt[::-1] for prompt in prompts})[::-1]
    for place, shared in (("starts", start), ("ends", end)):
        if len(shared) >= _SHORTEST_TEMPLATE or any(mark in shared.strip("\n") for mark in ":\n"):
            quoted = shared if len(shared) <= _LONGEST_QUOTE else f"{shared[:_LONGEST_QUOTE]}…"
            yield f"the text that every prompt {place} with, {quoted!r}"


def _common_prefix(texts: set[str]) -> str:
    agreeing = takewhile(lambda characters: len(set(characters)) == 1, zip(*texts, strict=False))
    return "".join(characters[0] for characters in agreeing)
