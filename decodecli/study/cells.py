"""What a report keeps of each output, and the cells into which it groups them."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from decodecli.study.fields import (
    Logged,
    Thought,
)
from decodecli.study.grading import Grade
from decodecli.study.labels import Choices, Labelled


@dataclass(slots=True)
class Sample:
    text: str
    prompt: Any = None
    references: tuple[str, ...] | None = None
    thought: Thought | None = None
    given: str = ""  # The start of the text that a prefix or a branch supplied.
    is_scored: bool = False  # The record comes from `decode score`, so its text is its reference.
    tokens: int | None = None
    scored_tokens: int | None = None  # The tokens that `logprob` covers. A server may leave out some, such as EOS.
    spent_tokens: float | None = None  # This includes a share of the candidates that `select` discarded.
    loops: bool | None = None
    rows: float | None = None
    logprob: float | None = None
    entropies: tuple[float, int] | None = None  # The sum and the number of the tokens' entropies after all stages.
    seconds: float | None = None
    finish_reason: str | None = None
    is_completion: bool = False  # The text continues its prompt, with no chat template.
    is_ranked: bool = False  # A search or `select` ranked it among its prompt's outputs, so it is no random sample.
    group: str | None = None  # The value of the field that `--by` names.
    file: str | None = None  # The task's file: that of the prompts if the record names it, or else that of the records.
    logged: Logged | None = None  # Only a record from the log of `decode serve` has this.
    coherence: float | None = None  # The mean log-probability under the judge.
    grade: Grade | None = None
    scores: Mapping[str, float] = field(default_factory=dict)  # The named scores of all the rules.
    has_no_answer: bool = False  # The grading rule found no answer, or there was no text for it to grade.
    choices: Choices | None = None  # Only a record of `classify` has these.
    labelled: Labelled | None = None
    numbers: dict[str, float] = field(default_factory=dict)  # The numbers that methods added to the record.

    @property
    def failed(self) -> bool:
        return self.finish_reason == "error"

    @property
    def is_unfinished(self) -> bool:
        return self.thought is not None and not self.thought.is_finished

    @property
    def answer(self) -> str:
        """The text without its thought. It is empty if the thought never ended."""
        return self.thought.answer.lstrip() if self.thought else self.text

    @property
    def is_all_given(self) -> bool:
        return bool(self.given) and self.given.strip() == self.text.strip()


@dataclass
class Cell:
    """The outputs of one profile under one model."""

    name: str
    model: str | None = None
    settings: dict[str, Any] = field(default_factory=dict)  # The settings that all its records share.
    varied: dict[str, dict[str, Any]] = field(default_factory=dict)  # The other settings, by key and prompt id.
    runtime: dict[str, Any] = field(default_factory=dict)
    samples: dict[str, dict[int, Sample]] = field(default_factory=dict)  # The keys are prompt id, then index.
    prior: dict[str, float] | None = None  # The labels' mean log-probabilities, if `--calibrate` has removed them.
    shots: int = 0  # The number of examples that `--shots` put before its prompts.

    def every_sample(self) -> list[Sample]:
        return [sample for own in self.samples.values() for sample in own.values()]

    def without(self, prompt_ids: Iterable[str]) -> "Cell":
        left_out = set(prompt_ids)
        return replace(self, samples={key: own for key, own in self.samples.items() if key not in left_out})

    def by_group(self) -> "dict[str | None, Cell]":
        """The cell's part for each value of the field that `--by` names."""
        groups: dict[str | None, Cell] = {}
        for prompt_id, own in self.samples.items():
            for index, sample in own.items():
                if sample.group not in groups:
                    groups[sample.group] = replace(self, samples={})
                groups[sample.group].samples.setdefault(prompt_id, {})[index] = sample
        return groups

    def by_prompt(self) -> dict[str, list[Sample]]:
        """The samples, sorted so that no result depends on the order of the records."""
        return {key: [own[index] for index in sorted(own)] for key, own in sorted(self.samples.items())}
