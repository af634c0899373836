"""Grading outputs: by a rule, by a field of the record, by a function, or by a command."""

import contextlib
import inspect
import json
import numbers
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import IO, Any, overload

from decodecli.decoding.answers import RULE_NAMES, RULES, Rule, folded, plain, read_rule
from decodecli.decoding.answers.equivalence import MATH_SECONDS, Undecided, math_rule
from decodecli.decoding.answers.rule import passage
from decodecli.decoding.answers.text import printable
from decodecli.errors import DecodeError, InputError, RunError, first_line, log, suggest
from decodecli.files.frames import parse_cell
from decodecli.records.saved import Saved, listed
from decodecli.records.thinking import saved_reference, saved_thinking_fields
from decodecli.study.command import run_grader
from decodecli.study.fields import as_text, field_names, look_up, plain_value, references_of, with_object_reference
from decodecli.study.json_fields import FieldPair, pair_fields
from decodecli.study.words import find_phrase

GRADE_TIMEOUT = 60.0
GRADE_NAMES = [*RULE_NAMES, "math", "contains", "field:NAME", "command:CMD"]
MAX_NOTATIONS = 16  # An answer under `math` is compared with this many of its prompt's other answers.

# The name of a score starts with one of these, so that it cannot be the name of any other metric.
SCORE = "score."
JSON_FIELD = "json."

GradeRule = str | Callable[..., Any]


@dataclass(frozen=True, slots=True)
class Grade:
    score: float  # A score runs from 0 to 1.
    answer: str | None = None
    expected: tuple[str, ...] = ()  # The answers that the rule extracted from the references.
    passage: str = ""  # One short line of the output, which holds the answer.
    is_ambiguous: bool = False  # The output had several different candidate answers, and the rule had to guess.
    scores: Mapping[str, float] = field(default_factory=dict)  # Further scores, each of which is a metric.
    wrong_fields: tuple[FieldPair, ...] = ()  # The fields in which a JSON answer differs from its reference.


class Grader:
    """Takes records one at a time, and holds back any error until `collect`, so that grading never stops a job."""

    extracts_answers = False
    needs_reference = False

    def __init__(self, name: str) -> None:
        self.name = name
        self._grades: list[Grade | None] = []
        self._failure: DecodeError | None = None

    @property
    def score_name(self) -> str:
        """The name of this rule's column, among those of several rules."""
        kind, _, argument = self.name.partition(":")
        return argument if kind == "field" else kind.strip("<>")

    def possible_scores(self, references: Sequence[object] | None) -> list[str] | None:
        """The names that a grade's `scores` can have, or None if only grading will tell."""
        return [] if self.needs_reference else None

    def submit(self, record: Saved) -> None:
        if self._failure:
            return
        try:
            self._take(_with_thinking_fields(record))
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

    def _take(self, record: Saved) -> None:
        self._grades.append(self.grade(record))

    def _take_grades(self) -> list[Grade | None]:
        grades = self._grades
        self._grades = []
        return grades


def check_timeout(timeout: float) -> None:
    if not 0 < timeout <= 86_400:
        raise DecodeError(f"the grader's timeout should be above 0 seconds and at most a day, got {timeout}")


@overload
def grader_for(grade: GradeRule, timeout: float) -> Grader: ...
@overload
def grader_for(grade: None, timeout: float) -> None: ...
def grader_for(grade: GradeRule | None, timeout: float) -> Grader | None:
    check_timeout(timeout)
    if grade is None:
        return None
    if callable(grade):
        return _ByFunction(grade)
    if not isinstance(grade, str):
        raise DecodeError(f"grade should be a rule or a function, not {type(grade).__name__}")
    kind, _, argument = grade.partition(":")
    if grade == "contains":
        return _ByContaining(grade)
    if grade == "math":
        return _ByMath()
    if grade == "json":
        return _ByJson(read_rule(grade))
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
        references = self._references(record.fields)
        if not references:
            return None
        expected = tuple(filter(None, map(self._rule.expected, references)))
        if reason := _why_no_answer(record.fields):
            return Grade(0.0, None, expected, reason)
        answer, source, is_ambiguous = self._rule.extract(record.fields["after_thinking"])
        wrong = Grade(0.0, answer, expected, source, is_ambiguous)
        return wrong if answer is None else self._compared(wrong, answer, record)

    def _references(self, fields: Mapping[str, Any]) -> list[str]:
        return _references(fields)

    def _compared(self, grade: Grade, answer: str, record: Saved) -> Grade:
        return replace(grade, score=float(any(self._rule.matches(answer, one) for one in grade.expected)))


class _ByJson(_ByAnswer):
    """Grades the whole value. If the reference is an object, each of its fields gets a score too."""

    def grade(self, record: Saved) -> Grade | None:
        if (grade := super().grade(record)) is None:
            return None
        if not grade.score and all(one.startswith('"{') for one in grade.expected):
            # The reference is an object that is not JSON, as Python prints one. A report has a note for this case.
            grade = replace(grade, expected=())
        scores = {"valid_json": float(grade.answer is not None)}
        reference = parse_cell(grade.expected[0]) if len(grade.expected) == 1 else None
        if not reference or not isinstance(reference, dict):
            return replace(grade, scores=scores)
        answer = parse_cell(grade.answer)
        pairs = list(pair_fields(answer, reference))
        by_field = {JSON_FIELD + one.field: float(one.is_right) for one in pairs if one.reference is not None}
        wrong = tuple(one for one in pairs if not one.is_right) if isinstance(answer, dict) else ()
        scores |= {"field_accuracy": fmean(by_field.values()), **by_field}
        return replace(grade, scores=scores, wrong_fields=wrong)

    def possible_scores(self, references: Sequence[object] | None) -> list[str] | None:
        if references is None:
            return None
        grades = (self.grade(Saved("", {"after_thinking": "", "reference": one})) for one in references)
        return list({name: None for grade in grades if grade for name in grade.scores})

    def _references(self, fields: Mapping[str, Any]) -> list[str]:
        fields = with_object_reference(fields)
        references = _references(fields)
        if references and isinstance(fields["reference"], list):
            references.append(as_text(fields["reference"]))  # The list may itself be the value.
        return references


class _ByMath(_ByAnswer):
    def __init__(self) -> None:
        super().__init__(math_rule())
        self._undecided: list[str] = []  # The locations of the records that math-verify gave up on.
        self._known: dict[tuple[object, ...], dict[str, Grade | None]] = {}  # By prompt, and then by answer.

    def _compared(self, grade: Grade, answer: str, record: Saved) -> Grade:
        prompt = [as_text(record.fields.get(name)) for name in ("id", "profile")]
        known = self._known.setdefault((*prompt, grade.expected), {})
        if answer not in known:
            known[answer] = None  # A comparison that times out is not tried again.
            with contextlib.suppress(Undecided):
                score = super()._compared(grade, answer, record).score
                others = [one.answer for one in known.values() if one and one.answer and one.score == score]
                known[answer] = Grade(score, self._notation(answer, others if "id" in record.fields else []))
        if result := known[answer]:
            return replace(grade, score=result.score, answer=result.answer)
        self._undecided.append(record.where)
        return grade

    def _notation(self, answer: str, others: list[str]) -> str:
        """Equal answers to a prompt take the notation of the first, so that a majority vote counts them together."""
        with contextlib.suppress(Undecided):
            for other in list(dict.fromkeys(others))[:MAX_NOTATIONS]:
                if self._rule.matches(answer, other):
                    return other
        return answer

    def _take_grades(self) -> list[Grade | None]:
        if self._undecided:
            problem = f"math-verify could not compare some answers with their references within {MATH_SECONDS:g} s"
            log.warning("%s, so they count as wrong; their records are %s", problem, listed(self._undecided))
            self._undecided = []
        return super()._take_grades()


class _ByContaining(Grader):
    needs_reference = True

    def grade(self, record: Saved) -> Grade | None:
        expected = tuple(filter(None, map(plain, _references(record.fields))))
        if not expected:
            return None
        if reason := _why_no_answer(record.fields):
            return Grade(0.0, None, expected, reason)
        text = printable(record.fields["after_thinking"])
        searched = " ".join(folded(text).split())
        for phrase in expected:
            if found := find_phrase(searched, " ".join(phrase.split())):
                return Grade(1.0, None, expected, passage(searched, *found))
        return Grade(0.0, None, expected, passage(text, 0, 0))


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
        return _given_grade(value, f"{record.where}: {name} is")


class _ByFunction(Grader):
    """The function takes a record, or else a text and its reference."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(getattr(function, "__name__", type(function).__name__))
        self._function = function
        self._takes_record = _accepts(function, 1)
        if not self._takes_record and not _accepts(function, 2):
            raise DecodeError(f"grade: {self.name} should take a record, or a text and its reference")

    def grade(self, record: Saved) -> Grade | None:
        fields = with_object_reference(record.fields)
        if not self._takes_record and not _references(fields):
            return None
        if reason := _why_no_answer(fields):
            return Grade(0.0, passage=reason)
        try:
            arguments = [fields] if self._takes_record else [fields["after_thinking"], saved_reference(fields)]
            value = self._function(*arguments)
        except Exception as error:
            problem = f"{type(error).__name__}: {first_line(error)}"
            given = "the record as a dict" if self._takes_record else "the text and its reference"
            raise RunError(f"{record.where}: the grader {self.name}, given {given}, raised {problem}") from error
        return _given_grade(value, f"{record.where}: the grader {self.name} returned")


class _ByCommand(Grader):
    """The records are buffered in a temporary file, and one process grades them all."""

    def __init__(self, name: str, timeout: float) -> None:
        super().__init__(name)
        self._timeout = timeout
        self._file: IO[bytes] | None = None
        self._waiting: list[tuple[str, str]] = []  # Each record's location, and why its output has no answer, if so.

    def _take(self, record: Saved) -> None:
        try:
            self._file = self._file or tempfile.TemporaryFile()  # noqa: SIM115 - `_take_grades` closes it.
            self._file.write(json.dumps(record.fields, default=plain_value).encode() + b"\n")
            self._file.flush()
        except OSError as error:
            if self._file:
                with contextlib.suppress(OSError):  # Closing frees the space, which the job's own file may need.
                    self._file.close()
            cause = f"cannot keep a copy of the records for the grader: {error.strerror}"
            raise RunError(cause, "free some disk space", "set TMPDIR") from None
        self._waiting.append((record.where, _why_no_answer(record.fields)))

    def _take_grades(self) -> list[Grade | None]:
        if self._file is None:
            return []
        waiting = self._waiting

        def read(index: int, line: str) -> Grade | None:
            where, reason = waiting[index]
            return Grade(0.0, passage=reason) if reason else _given_grade(line, f"{where}: the grader printed")

        with self._file as records:
            self._file = None
            self._waiting = []
            records.seek(0)
            return run_grader(self.name.removeprefix("command:"), records, len(waiting), self._timeout, read)


def _with_thinking_fields(record: Saved) -> Saved:
    """The record as graders see it. It always has `after_thinking`, which is the whole text if there is no thought."""
    text = "" if record.fields.get("text") is None else as_text(record.fields["text"])
    fields = record.fields | saved_thinking_fields(record.fields, text)
    answer = fields.get("after_thinking")
    return Saved(record.where, fields | {"after_thinking": text if answer is None else as_text(answer)})


def _why_no_answer(fields: Mapping[str, Any]) -> str:
    """What stands in place of the passage of an output that has nothing to grade. It is empty for any other output."""
    if _failed(fields):
        return "(the output failed)"
    return "(never finished thinking)" if fields.get("thinking_finished") is False else ""


def _failed(fields: Mapping[str, Any]) -> bool:
    return bool(fields.get("error")) or fields.get("finish_reason") == "error"


def _references(fields: Mapping[str, Any]) -> list[str]:
    return [one for one in references_of(fields) if one.strip()]


def _accepts(function: Callable[..., Any], arguments: int) -> bool:
    try:
        inspect.signature(function).bind(*[None] * arguments)
    except (TypeError, ValueError):
        return False
    return True


def _given_grade(given: Any, source: str) -> Grade:
    """Parse a score, or an object of named scores, either of which may be JSON text. `source` starts the error message.

    An object's main score is `score`, or else its last number. Its other values, such as a reason, are passed over.
    """
    value = _plain(given)
    scores = {}
    if isinstance(value, Mapping):
        named = {str(name): one.tolist() if hasattr(one, "tolist") else one for name, one in value.items()}
        main = next((name for name in named if name.lower() == "score"), None)
        scores = {SCORE + name: one for name, one in named.items() if _is_number(one) and name != main}
        value = next(reversed(scores.values()), None) if main is None else named[main]
    if not _is_number(value) or not 0 <= value <= 1:
        raise DecodeError(f"{source} {given!r:.60}, but a score is true, false, or a number from 0 to 1")
    # A report leaves out a name that has values beyond 0 to 1, so such a value need only stay beyond that range.
    return Grade(float(value), scores={name: float(min(max(one, -1), 2)) for name, one in scores.items()})


def _plain(given: Any) -> Any:
    value = given.tolist() if hasattr(given, "tolist") else given
    for text in (value, value.lower()) if isinstance(value, str) else ():  # Python prints `True`.
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(text)
    return value


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and value == value  # NaN marks a missing value.
