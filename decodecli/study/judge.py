"""Gives `Workbench.outcomes` the same grading rules and intervals that reports use."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from decodecli.errors import InputError
from decodecli.records.outcomes import Judge, Verdict, as_judge
from decodecli.records.saved import Saved
from decodecli.study.fields import as_text, references_of
from decodecli.study.grading import GRADE_TIMEOUT, grader_for
from decodecli.study.intervals import proportion

_ANY_REFERENCE = "0"  # A grader extracts an answer only if it has a reference. The score against this one is dropped.

# Grading removes markup that starts with one of these characters. Later text may close it, and so change earlier text.
_MARKUP = re.compile(r"[\x1b\x9b\\{<*_`]")
_WHOLE_WORDS = re.compile(r".*[\s.,;:!?]", re.DOTALL)
_WHOLE_SENTENCES = re.compile(r".*[.!?]\s", re.DOTALL)  # A number may go on after a space, as in "7 1/2".


class RuleJudge:
    def __init__(self, grade: Any, timeout: float | None) -> None:
        grader = grader_for(grade, GRADE_TIMEOUT if timeout is None else timeout)
        self._grader = grader
        self.name = grader.name
        self.extracts_answers = grader.extracts_answers
        self.reads_text_only = grader.needs_reference  # Only the built-in rules for text need one.
        # The other rules read the whole text or its last answer, so more text can always change their verdict.
        self.decides_early = grade == "contains"

    def can_score(self, reference: object) -> bool:
        has_reference = any(one.strip() for one in references_of({"reference": reference}))
        return has_reference or not self._grader.needs_reference

    def verdicts(self, records: Iterable[Mapping[str, Any]]) -> list[Verdict]:
        is_scored = []
        for record in records:
            is_scored.append(self.can_score(record["reference"]))
            fields = dict(record) if is_scored[-1] else {**record, "reference": _ANY_REFERENCE}
            self._grader.submit(Saved(f"prompt {record['id']}, output {record['text']!r:.60}", fields))
        verdicts = []
        for grade, has_score in zip(self._grader.collect(), is_scored, strict=True):
            if grade is None:
                raise InputError(f"the rule {self.name} cannot grade without a reference", "give the prompt one")
            verdicts.append(Verdict(grade.score if has_score else None, grade.answer))
        return verdicts

    def stays_right(self, answer: str, reference: object) -> bool:
        has_number = re.search(r"\d", as_text(reference))
        final = (_WHOLE_SENTENCES if has_number else _WHOLE_WORDS).match(answer)
        if final is None or _MARKUP.search(final[0]):
            return False
        grade = self._grader.grade(Saved("", {"after_thinking": final[0], "reference": reference}))
        return grade is not None and grade.score == 1

    def interval(self, scores: list[float]) -> tuple[float, float]:
        estimate = proportion(np.array(scores))
        return estimate.low, estimate.high


@as_judge.register
def _from_rule(grade: object, timeout: float | None) -> Judge:
    return RuleJudge(grade, timeout)
