"""Outputs as labels: reading references as choices, removing the labels' prior, and grading by label."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from string import ascii_uppercase
from typing import NamedTuple

import numpy as np

from decodecli.errors import InputError, Option
from decodecli.prompts.choices import INDEX, LETTER
from decodecli.records.choices import ChoiceScore, softmax
from decodecli.records.saved import listed
from decodecli.study.grading import Grade

LABEL_RULES = ("exact", "choice")  # Under these grading rules, an answer is a label.

_READINGS = ("text", "letter", "index")  # If several fit equally many references, the earlier one is used.


class Labelled(NamedTuple):
    """An output's place in a confusion matrix."""

    true: str
    predicted: str | None  # None means that the output failed, or has no answer.


@dataclass(frozen=True, slots=True)
class Choices:
    """The choices of one record, with their scores. A record that failed has the texts alone."""

    texts: tuple[str, ...]  # Without the spaces around them.
    probabilities: tuple[float, ...] = ()
    scores: tuple[float, ...] = ()  # The log-probabilities that the run ranked by. Calibration starts from these.
    true: int | None = None  # The position of the right choice, if the reference names one.

    @staticmethod
    def of(scored: Sequence[ChoiceScore], *, is_adjusted: bool) -> "Choices":
        """`is_adjusted` says that `choice_length` or `choice_prior` came between `logprob` and `probability`."""
        probabilities = tuple(one.probability for one in scored)
        scores = [one.logprob for one in scored]
        if is_adjusted or -math.inf in scores:
            scores = [math.log(max(probability, math.ulp(0))) for probability in probabilities]
        return Choices(tuple(one.text.strip() for one in scored), probabilities, tuple(scores))

    @property
    def best(self) -> int | None:
        return self.probabilities.index(self.confidence) if self.probabilities else None

    @property
    def confidence(self) -> float:
        return max(self.probabilities, default=0.0)

    def without_prior(self, prior: dict[str, float]) -> "Choices":
        if not self.scores:
            return self
        if unknown := [text for text in self.texts if text not in prior]:
            raise _cannot_calibrate(f"the choice {unknown[0]!r:.40} is in none of the prompts that gave the prior")
        scores = np.array(self.scores) - [prior[text] for text in self.texts]
        return replace(self, probabilities=tuple(softmax(scores).tolist()))


def measure_prior(name: str, prompts: Iterable[Choices]) -> dict[str, float]:
    """Each label's mean log-probability over the prompts that offer it. `name` is the cell's."""
    scores = defaultdict(list)
    for choices in prompts:
        for text, score in zip(choices.texts, choices.scores, strict=False):
            scores[text].append(score)
    if rare := [text for text, own in scores.items() if len(own) < 2]:
        raise _cannot_calibrate(f"in {name}, only one prompt has the choice {rare[0]!r:.40}")
    return {text: fmean(own) for text, own in scores.items()}


def _cannot_calibrate(reason: str) -> InputError:
    cause = f"a label's prior is its mean over many prompts, but {reason}"
    return InputError(cause, "use prompts that share their choices", Option("remove {}", "calibrate"))


class Graded(NamedTuple):
    choices: Choices
    grade: Grade
    labelled: Labelled


class LabelGrader:
    """Grades one cell. A reference may be a choice's text, letter or index, and the cell's references decide which."""

    def __init__(self, prompts: Sequence[tuple[Choices, Sequence[str]]]) -> None:
        """`prompts` has each output's choices and references."""
        fits = Counter(name for choices, own in prompts for one in own for name in _readings(one, choices.texts))
        self._order = sorted(_READINGS, key=lambda name: -fits[name])
        offered = Counter(text for choices, _ in prompts for text in choices.texts)
        is_fixed = len({frozenset(choices.texts) for choices, _ in prompts}) == 1
        # The options of multiple-choice questions seldom recur, so only their positions can be counted.
        self._by_position = not is_fixed and min(offered.values(), default=2) == 1
        self._disagreements: dict[str, str] = {}  # An example for each prompt's id.
        self._unmatched: dict[str, str] = {}
        self._read_as: dict[str, str] = {}  # The first prompt for which each reading was used.

    def grade(self, prompt_id: str, choices: Choices, references: Sequence[str]) -> Graded:
        right = [at for one in references if (at := self._position(prompt_id, one, choices.texts)) is not None]
        best = choices.best
        true = best if best in right else next(iter(right), None)
        answer = None if best is None else choices.texts[best]
        expected = tuple(choices.texts[at] for at in right) or tuple(references)
        grade = Grade(float(best in right), answer, expected, "(the output failed)" if answer is None else answer)
        predicted = None if best is None else self._label(choices, best)
        labelled = Labelled(references[0].strip() if true is None else self._label(choices, true), predicted)
        if true is None and self._by_position:  # The letter E, with four choices, must not pass for a label.
            labelled = labelled._replace(true="(no choice)")
        return Graded(replace(choices, true=true), grade, labelled)

    def warnings(self) -> Iterator[tuple[str, str]]:
        """Each kind of doubt about the references, with its details."""
        if found := self._disagreements:
            details = f"{next(iter(found.values()))}; their prompts are {listed(list(found))}"
            yield "some references name different choices as a text, a letter or an index", details
        if len(self._read_as) > 1:
            details = ", ".join(f"by {name} in prompt {prompt_id}" for name, prompt_id in self._read_as.items())
            yield "the references name their choices in several ways, so check that any index counts from 0", details
        if found := self._unmatched:
            details = f"the first is {next(iter(found.values()))!r:.40}, and their prompts are {listed(list(found))}"
            yield "some references are no choice's text, letter or index from 0, so those outputs are wrong", details

    def _position(self, prompt_id: str, reference: str, texts: Sequence[str]) -> int | None:
        readings = _readings(reference, texts)
        used = next((name for name in self._order if name in readings), None)
        if used is None:
            self._unmatched.setdefault(prompt_id, reference)
            return None
        self._read_as.setdefault(used, prompt_id)
        for name, position in readings.items():
            if position != readings[used]:
                ours, other = (f"{texts[readings[one]]!r:.40} by its {one}" for one in (used, name))
                self._disagreements.setdefault(prompt_id, f"{reference!r:.40} is read as {ours}, and not as {other}")
        return readings[used]

    def _label(self, choices: Choices, position: int) -> str:
        if not self._by_position:
            return choices.texts[position]
        return ascii_uppercase[position] if position < len(ascii_uppercase) else str(position)


def _readings(reference: str, texts: Sequence[str]) -> dict[str, int]:
    """The position of the choice that a reference names, for each way of reading it that names one."""
    reference = reference.strip()
    found = {}
    if reference in texts:
        found["text"] = texts.index(reference)
    elif len(alike := [at for at, text in enumerate(texts) if text.casefold() == reference.casefold()]) == 1:
        found["text"] = alike[0]
    if letter := LETTER.fullmatch(reference):
        found["letter"] = ascii_uppercase.index(letter[1].upper())
    if index := INDEX.fullmatch(reference):
        found["index"] = int(index[1])
    return {name: position for name, position in found.items() if position < len(texts)}


def as_labelled(grade: Grade) -> Labelled | None:
    """The labels of a generated text, which are the answers that a rule found in it and in its reference."""
    if not grade.expected:
        return None
    return Labelled(grade.answer if grade.score == 1 and grade.answer else grade.expected[0], grade.answer)
