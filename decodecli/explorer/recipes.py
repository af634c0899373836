"""The two ways to make a line: from a prompt, or from part of another output. Each is one call of the workbench."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from decodecli import DecodeError, Output, Partial, Workbench
from decodecli.profiles.common import FIXED_IN_A_BRANCH
from decodecli.workbench.branching import Force
from decodecli.workbench.partial import Watcher

Settings = dict[str, Any]


@dataclass(frozen=True)
class Question:
    """A prompt, and what goes with it into the records."""

    id: str
    content: str | list[dict[str, Any]] | list[int]  # Text, messages or token ids.
    reference: str | list[str] | None = None
    extra: Mapping[str, Any] = field(default_factory=dict)

    @staticmethod
    def of(output: Output) -> "Question":
        extra = {name: value for name, value in output.extra.items() if name in ("fields", "template")}
        return Question(
            output.id, output.prompt_ids if output.prompt is None else output.prompt, output.reference, extra
        )

    def stamp(self, output: Output) -> Output:
        return replace(output, id=self.id, reference=self.reference, extra={**output.extra, **self.extra})


@dataclass(frozen=True)
class Start:
    name: str
    settings: Settings
    question: Question


@dataclass(frozen=True)
class Fork:
    name: str
    settings: Settings
    base: Output
    step: int
    force: Force = None


Recipe = Start | Fork


class _Seen(Exception):
    """It carries an output out of a call, and so cancels the call."""


@dataclass(frozen=True)
class Maker:
    bench: Workbench
    options: Mapping[str, Any]  # For `generate`.

    def make(self, recipes: Sequence[Recipe], watch: Watcher) -> list[Output]:
        """One fork, or any number of starts from one question, which then share their passes."""
        first = recipes[0]
        if isinstance(first, Fork):
            outputs = [self.bench.branch(first.base, first.step, first.force, watch=watch, **_overrides(first))]
        else:
            profiles = [recipe.settings | {"name": recipe.name} for recipe in recipes]
            outputs = list(self.bench.generate([first.question.content], profiles, watch=watch, **self.options))
        return [labelled(output, recipes) for output in outputs]

    def try_out(self, recipe: Recipe) -> Output:
        """The record as it stands before the model runs. Raises `DecodeError` if the recipe cannot be followed."""

        def stop_at_once(partials: Iterator[Partial]) -> None:
            for partial in partials:
                raise _Seen(labelled(partial.output, [recipe]))

        try:
            refused = self.make([recipe], stop_at_once)[0]
        except _Seen as seen:
            output: Output = seen.args[0]
            return output
        raise DecodeError(str(refused.error).partition(": ")[2])


def labelled(output: Output, recipes: Sequence[Recipe]) -> Output:
    first = recipes[0]
    if isinstance(first, Fork):
        return replace(output, profile=first.name)
    return first.question.stamp(output)


def go_together(one: Recipe, other: Recipe) -> bool:
    return one is other or (isinstance(one, Start) and isinstance(other, Start) and one.question == other.question)


def _overrides(fork: Fork) -> Settings:
    """A record spells out every key, so those that the fork does not set are reset."""
    overrides = dict.fromkeys(fork.base.settings) | fork.settings
    return {key: value for key, value in overrides.items() if key not in FIXED_IN_A_BRANCH}
