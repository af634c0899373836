"""Grading outputs: by a rule, by a field of the record, by a function, or by a command."""

import contextlib
import inspect
import json
import numbers
import re
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import IO, Any

from decodecli.decoding.answers import RULE_NAMES, RULES, Rule, folded, plain, read_rule
from decodecli.errors import DecodeError, InputError, RunError, first_line, suggest
from decodecli.records.saved import Saved, listed
from decodecli.study.command import run_grader
from decodecli.study.fields import as_text, field_names, look_up, plain_value, references_of
from decodecli.study.words import UNSPACED, pattern

GRADE_TIMEOUT = 60.0
GRADE_NAMES = [*RULE_NAMES, "contains", "field:NAME", "command:CMD"]

GradeRule = str | Callable[..., Any]


@dataclass(frozen=True, slots=True)
class Grade:
    score: float  # A score runs from 0 to 1.
    answer: str | None = None
    expected: tuple[str, ...] = ()  # The answers that the rule extracted from the references.
    passage: str = ""  # One short line of the output, which holds the answer.
    is_ambiguous: bool = False  # The output had several different candidate answers, and the rule had to guess.


class Grader:
    """Takes records one at a time, and holds back any error until `collect`, so that grading never stops a job."""

    extracts_answers = False
    needs_reference = False

    def __init__(self, name: str) -> None:
        self.name = name
        self._grades: list[Grade | None] = []
        self._failure: DecodeError | None = None

    def submit(self, record: Saved) -> None:
        if self._failure:
            return
        try:
            self._grades.append(self.grade(record))
        except DecodeError as error:
            self._failure = error

    def collect(self) -> list[Grade | None]:
        """A grade for each record since the last call, or None for a record that lacks a needed reference."""
        if self._failure:
            raise self._failure
        try:
            return self._take_grades()
        except DecodeError as error:
            self._failure = error
            raise

    def grade(self, record: Saved) -> Grade | None:
        raise NotImplementedError

    def _take_grades(self) -> list[Grade | None]:
        grades = self._grades
        self._grades = []
        return grades


def grader_for(grade: GradeRule | None, timeout: float) -> Grader | None:
    if not 0 < timeout <= 86_400:
        raise DecodeError(f"the grader's timeout should be above 0 seconds and at most a day, got {timeout}")
    if grade is None:
        return None
    if callable(grade):
        return _ByFunction(grade)
    if not isinstance(grade, str):
        raise DecodeError(f"grade should be a rule or a function, not {type(grade).__name__}")
    kind, _, argument = grade.partition(":")
    if grade == "contains":
        return _ByContaining(grade)
    if kind == "field" and argument:
        return _ByField(grade)
    if kind == "command" and argument.strip():
        return _ByCommand(grade, timeout)
    if grade in RULES or grade.startswith("regex:"):
        return _ByAnswer(read_rule(grade))
    fix = suggest(grade, GRADE_NAMES) or f"choose from {', '.join(GRADE_NAMES)}"
    raise DecodeError(f"--grade: no rule is named {grade!r:.60}", fix)


class _ByAnswer(Grader):
    extracts_answers = True
    needs_reference = True

    def __init__(self, rule: Rule) -> None:
        super().__init__(rule.name)
        self._rule = rule

    def grade(self, record: Saved) -> Grade | None:
        references = _references(record.fields)
        if not references:
            return None
        if self.name == "json" and isinstance(record.fields["reference"], list):
            references.append(as_text(record.fields["reference"]))  # The list may itself be the value.
        expected = tuple(answer for answer in map(self._rule.expected, references) if answer is not None)
        answer = None if _failed(record.fields) else self._rule.find(_text(record.fields))
        return Grade(float(answer in expected), answer, expected)


class _ByContaining(Grader):
    needs_reference = True

    def grade(self, record: Saved) -> Grade | None:
        expected = tuple(map(plain, _references(record.fields)))
        if not expected:
            return None
        text = "" if _failed(record.fields) else " ".join(folded(_text(record.fields)).split())
        return Grade(float(any(_contains_phrase(text, " ".join(one.split())) for one in expected)), None, expected)


class _ByField(Grader):
    def grade(self, record: Saved) -> Grade | None:
        name = self.name.removeprefix("field:")
        if _failed(record.fields):
            return Grade(0.0)
        value = look_up(record.fields, name)
        if value is None:
            names = field_names(record.fields)
            fix = suggest(name, names) or f"it has {listed(names)}"
            raise InputError(f"{record.where}: --grade {self.name}: this record has no value for {name}", fix)
        return Grade(_score(value, f"{record.where}: {name} is"))


class _ByFunction(Grader):
    """The function takes a record, or else a text and its reference."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(getattr(function, "__name__", type(function).__name__))
        self._function = function
        self._takes_record = _accepts(function, 1)
        if not self._takes_record and not _accepts(function, 2):
            raise DecodeError(f"grade: {self.name} should take a record, or a text and its reference")

    def grade(self, record: Saved) -> Grade | None:
        fields = record.fields
        if not self._takes_record and not _references(fields):
            return None
        if _failed(fields):
            return Grade(0.0)
        try:
            value = self._function(fields) if self._takes_record else self._function(_text(fields), fields["reference"])
        except Exception as error:
            problem = f"{type(error).__name__}: {first_line(error)}"
            given = "the record as a dict" if self._takes_record else "the text and its reference"
            raise RunError(f"{record.where}: the grader {self.name}, given {given}, raised {problem}") from error
        return Grade(_score(value, f"{record.where}: the grader {self.name} returned"))


class _ByCommand(Grader):
    """The records are buffered in a temporary file, and one process grades them all."""

    def __init__(self, name: str, timeout: float) -> None:
        super().__init__(name)
        self._timeout = timeout
        self._file: IO[bytes] | None = None
        self._waiting: list[tuple[str, bool]] = []  # Each record's location, and whether its output failed.

    def submit(self, record: Saved) -> None:
        self._file = self._file or tempfile.TemporaryFile()  # noqa: SIM115 - `_take_grades` closes it.
        self._file.write(json.dumps(record.fields, default=plain_value).encode() + b"\n")
        self._waiting.append((record.where, _failed(record.fields)))

    def _take_grades(self) -> list[Grade | None]:
        if self._file is None:
            return []
        waiting = self._waiting
        with self._file as records:
            self._file = None
            self._waiting = []
            records.seek(0)
            lines = run_grader(self.name.removeprefix("command:"), records, len(waiting), self._timeout)
        return [
            Grade(0.0 if failed else _score(line, f"{where}: the grader printed"))
            for (where, failed), line in zip(waiting, lines, strict=True)
        ]


def _text(fields: Mapping[str, Any]) -> str:
    return as_text(fields.get("after_thinking", fields["text"]))


def _failed(fields: Mapping[str, Any]) -> bool:
    return bool(fields.get("error")) or fields.get("finish_reason") == "error"


def _references(fields: Mapping[str, Any]) -> list[str]:
    return [one for one in references_of(fields.get("reference")) if one.strip()]


def _accepts(function: Callable[..., Any], arguments: int) -> bool:
    try:
        inspect.signature(function).bind(*[None] * arguments)
    except (TypeError, ValueError):
        return False
    return True


def _score(given: Any, source: str) -> float:
    """Parse a boolean or a number from 0 to 1, which may be given as text. `source` starts the error message."""
    value = given.tolist() if hasattr(given, "tolist") else given
    if isinstance(value, str):
        with contextlib.suppress(ValueError, RecursionError):
            value = json.loads(value.lower())
    if isinstance(value, Mapping):
        value = value.get("score")
    if not isinstance(value, numbers.Real) or not 0 <= value <= 1:  # type: ignore[operator]
        raise DecodeError(f"{source} {given!r:.60}, but a score is true, false, or a number from 0 to 1")
    return float(value)


def _contains_phrase(text: str, phrase: str) -> bool:
    """Match whole words only, so that 3.5 does not contain 3. Scripts without spaces need no word boundary."""
    letter = rf"(?:(?![{UNSPACED}])\w)"
    inside_a_word = pattern(rf"(?<={letter}){letter}|(?<=\d)[.,]\d|(?<=\d[.,])\d")
    for found in re.finditer(f"(?={re.escape(phrase)})", text):
        edges = (found.start(), found.start() + len(phrase))
        if not any(inside_a_word.match(text, edge) for edge in edges):
            return True
    return False
