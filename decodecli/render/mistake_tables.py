"""The table of `--wrong`, which shows only what differs: the wrong fields, and the part of a prompt that varies."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from decodecli.render import parts
from decodecli.render.tables import TableColumn, non_empty, text_column
from decodecli.study.cells import Cell
from decodecli.study.json_fields import FieldPair
from decodecli.study.report import Miss

LONGEST_ANSWER = 60

_LONGEST_PROMPT = 200
_LONGEST_SHARED = 24  # This much shared text may stay within a line, where it helps to read the part that varies.
_LABEL = re.compile(r"\w+:")  # Each few-shot example starts as the question does, with `Question:` or `user:`.


class _Line(NamedTuple):
    id: str = ""
    cell: str = ""
    right: str = ""
    field: str = ""
    answer: str = ""
    reference: str = ""
    passage: str = ""
    prompt: str = ""


def mistake_columns(cell: Cell, misses: Sequence[Miss], *, with_baseline: bool, is_json: bool) -> list[TableColumn]:
    """A line for each prompt, or for each of its wrong fields. The baseline's lines follow the cell's."""
    prompts = _varying_parts(cell)
    has_answers = is_json or any(miss.answer or miss.baseline_answer for miss in misses)
    no_answer = "(not valid JSON)" if is_json else "(none)" * has_answers

    def lines_of(first: _Line, score: float, answer: str | None, fields: Sequence[FieldPair] | None) -> Iterator[_Line]:
        # A passage that is only the answer is not repeated.
        passage = "" if fields or first.passage == answer or (is_json and answer) else first.passage
        line = first._replace(right=f"{score:.0%}", answer=answer or no_answer, passage=passage)
        if not fields:
            yield line
        for one in fields or ():
            yield line._replace(field=one.field, answer=one.answer or "(absent)", reference=one.reference or "(absent)")
            line = _Line()

    lines: list[_Line] = []
    for miss in misses:
        reference = "" if is_json and miss.answer is None else " | ".join(miss.reference)
        first = _Line(miss.id, "this" * with_baseline, reference=reference, passage=miss.passage)
        lines += lines_of(first._replace(prompt=prompts[miss.id]), miss.score, miss.answer, miss.fields)
        if with_baseline:
            first = _Line(cell="baseline", passage=miss.baseline_passage or "")
            lines += lines_of(first, miss.baseline_score or 0, miss.baseline_answer, miss.baseline_fields)

    def column(name: str) -> TableColumn:
        longest = _LONGEST_PROMPT if name in ("passage", "prompt") else LONGEST_ANSWER
        cells = [parts.shorten(getattr(line, name), longest) for line in lines]
        return TableColumn(name, cells) if name == "right" else text_column(name, cells)

    return [column("id"), *non_empty(map(column, _Line._fields[1:]))]


def _varying_parts(cell: Cell) -> dict[str, str]:
    """Each prompt, by its id, without the template and the examples that it shares with the others of its task."""
    by_task: dict[str | None, dict[str, str]] = {}
    for prompt_id, samples in cell.by_prompt().items():
        prompt = samples[0].prompt
        turns = [[message] for message in prompt] if isinstance(prompt, list) else [prompt]
        by_task.setdefault(samples[0].file, {})[prompt_id] = "\n\n".join(map(parts.prompt_as_text, turns))
    return {prompt_id: part for own in by_task.values() for prompt_id, part in _without_shared_text(own).items()}


def _without_shared_text(prompts: Mapping[str, str]) -> dict[str, str]:
    paragraphs = {text: text.split("\n\n") for text in prompts.values()}
    if len(paragraphs) < 2:
        return dict(prompts)
    counts = Counter(paragraph for own in paragraphs.values() for paragraph in set(own))
    kept = {}
    for text, own in paragraphs.items():
        varying = [paragraph for paragraph in own if counts[paragraph] < len(paragraphs)] or own
        start = next((at for at, paragraph in enumerate(varying) if counts[paragraph] == 1), len(varying) - 1)
        if (label := _LABEL.match(varying[-1])) and sum(paragraph.startswith(label[0]) for paragraph in own) > 1:
            start = len(varying) - 1
        kept[text] = "\n\n".join(varying[start:])

    head = _cut(_common_prefix(kept.values()), r"(?s).*(\n|: )")
    tail = _cut(_common_prefix(text[len(head) :][::-1] for text in kept.values()), r"(?s).*\n")
    return {prompt_id: kept[text][len(head) :].removesuffix(tail[::-1]).strip() for prompt_id, text in prompts.items()}


def _common_prefix(texts: Iterable[str]) -> str:
    distinct = set(texts)
    return os.path.commonprefix(list(distinct)) if len(distinct) > 1 else ""  # noqa: RUF071


def _cut(shared: str, boundary: str) -> str:
    """The part of a shared start to leave out. It ends at the last `boundary`, or at a word if much would remain."""
    cut = found[0] if (found := re.match(boundary, shared)) else ""
    return cut if len(shared) - len(cut) <= _LONGEST_SHARED else shared[: max(shared.rfind(" ") + 1, len(cut))]
