"""The result of `decode outcomes` for one prompt. docs/outcomes.md describes every field."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field
from functools import singledispatch
from typing import Any, NamedTuple, Protocol

from decodecli.records.output import FinishReason, Output, Shown, strict_json

DEFAULT_TOP = 10
DEFAULT_BUDGET = 2000


@dataclass(frozen=True)
class Outcome:
    """A complete output. Its probability is the sum over the `sequences` of tokens that were found to spell it."""

    text: str
    finish_reason: FinishReason
    probability: float
    sequences: int
    answer: str | None
    grade: float | None  # From 0 to 1, if there is a rule and a reference.
    output: Output = field(repr=False, compare=False)  # The likeliest of the sequences, for `explain` and `branch`.

    def to_dict(self) -> dict[str, Any]:
        own = {name: value for name, value in vars(self).items() if name != "output"}
        return own | {"token_ids": self.output.token_ids}


@dataclass(frozen=True)
class Chance:
    """An unbiased estimate, its 95% interval, and bounds that are certain."""

    probability: float
    low: float
    high: float
    at_least: float
    at_most: float
    samples: int


@dataclass(frozen=True)
class AnswerChance(Chance):
    answer: str | None  # None stands for the outputs in which the rule finds no answer.


@dataclass(frozen=True)
class StepChance(Chance):
    """The chance of ending right, given the output up to and including a step. Step 0 is the prompt alone."""

    step: int


@dataclass(frozen=True)
class TokenAlternative(Chance):
    """The chance of ending right, had another token been chosen at the turning point."""

    id: int
    text: str
    token_probability: float


@dataclass(frozen=True, kw_only=True, repr=False)
class Outcomes(Shown):
    """What one profile makes of one prompt."""

    record: Output  # The prompt, settings and any notes or error. For a saved output, it has that output's tokens.
    budget: int
    tokens_run: int = 0
    outcomes: list[Outcome] = field(default_factory=list)
    covered: float = 0.0
    unexplored_best: float = 1.0  # No token sequence that the search missed is likelier than this.
    grade: str | None = None  # The rule's name.
    answers: list[AnswerChance] | None = None
    correct: Chance | None = None
    steps: list[StepChance] | None = None
    turning_point: int | None = None
    turning_point_confidence: float | None = None
    alternatives: list[TokenAlternative] | None = None

    def __repr__(self) -> str:
        found = f"error={self.error!r}" if self.error else f"outcomes={self.outcomes!r}, covered={self.covered!r}"
        return f"Outcomes(id={self.id!r}, {found})"

    @property
    def id(self) -> str:
        return self.record.id

    @property
    def notes(self) -> list[str]:
        return self.record.notes

    @property
    def error(self) -> str | None:
        return self.record.error

    def to_dict(self) -> dict[str, Any]:
        """The result, ready for strict JSON."""
        record = self.record
        found = {name: getattr(record, name) for name in ("id", "profile", "prompt", "reference")}
        if self.steps is not None:
            found |= {"index": record.index, "text": record.text}
        found |= {name: _as_data(value) for name, value in vars(self).items() if name != "record"}
        found |= {name: getattr(record, name) for name in ("fields", "seed", "settings", "runtime", "notes", "error")}
        return dict(strict_json(found))


def _as_data(value: object) -> object:
    if isinstance(value, list):
        return list(map(_as_data, value))
    if isinstance(value, Outcome):
        return value.to_dict()
    return asdict(value) if isinstance(value, Chance) else value


class Verdict(NamedTuple):
    score: float | None  # None if there is no reference to compare with.
    answer: str | None = None


class Judge(Protocol):
    """What the search needs from `study/`: a grading rule, and a confidence interval."""

    name: str
    extracts_answers: bool
    reads_text_only: bool  # Whether all the tokenisations of a text are sure to get the same verdict.
    decides_early: bool  # Whether `stays_right` can ever be true.

    def can_score(self, reference: object) -> bool:
        """Whether the rule has all that it needs to mark an output right or wrong."""

    def verdicts(self, records: Iterable[Mapping[str, Any]]) -> list[Verdict]: ...

    def stays_right(self, answer: str, reference: object) -> bool:
        """Whether every answer that starts with this text is right."""

    def interval(self, scores: list[float]) -> tuple[float, float]:
        """A 95% interval for the mean of independent scores from 0 to 1."""


@singledispatch
def as_judge(grade: object, timeout: float | None) -> Judge:
    """The judge for a grading rule. `study/` registers the implementation, since the workbench cannot import it."""
    raise NotImplementedError("import decodecli.api, which registers the grading rules")
