"""A branch is one output in the explorer's tree. A request says how to generate it: from a prompt, or as a fork."""

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

from decodecli import Explanation, Output
from decodecli.explorer.settings import Settings, recorded_settings, to_profile
from decodecli.jobs.model_pair import PairedStep

Force = str | Sequence[int] | None


@dataclass(frozen=True)
class PromptInput:
    """A prompt, with the fields that go into its records."""

    id: str
    content: str | list[dict[str, Any]] | list[int]  # Text, messages or token ids.
    reference: str | list[str] | None = None
    extra: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, output: Output) -> Self:
        extra = {name: value for name, value in output.extra.items() if name in ("fields", "template")}
        return cls(output.id, output.prompt_ids if output.prompt is None else output.prompt, output.reference, extra)


@dataclass(frozen=True)
class GenerateRequest:
    name: str
    settings: Settings
    prompt: PromptInput

    @property
    def prompt_id(self) -> str:
        return self.prompt.id

    def label(self, output: Output) -> Output:
        prompt = self.prompt
        return replace(output, id=prompt.id, reference=prompt.reference, extra={**output.extra, **prompt.extra})


@dataclass(frozen=True)
class ForkRequest:
    """Keep the tokens of `base` before `step`, add `force`, and decode the rest."""

    name: str
    settings: Settings
    base: Output
    step: int
    force: Force = None

    @property
    def prompt_id(self) -> str:
        return self.base.id

    def label(self, output: Output) -> Output:
        return replace(output, profile=self.name)


Request = GenerateRequest | ForkRequest


@dataclass(eq=False, repr=False)
class Branch:
    output: Output
    request: Request | None = None  # This becomes None when the output is finished.
    parent: "Branch | None" = None  # The branch that was current when this one was made.
    cursor: int = 1  # A step, which may lie beyond the tokens generated so far.
    explanations: dict[int, Explanation] = field(default_factory=dict)  # The keys are steps.
    was_stopped: bool = False  # The user stopped it, and its record is the unfinished one.
    is_kept: bool = False  # The user has named or restored it, so it stays even if it turns out to equal another.
    is_explained: bool = False
    explain_error: str | None = None
    has_candidates: bool = False  # Whether its explanations list the candidates of a search.
    paired: list[PairedStep] | None = None  # Both models' predictions at each step, once they have been computed.
    pair_error: str | None = None
    finished: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def name(self) -> str:
        has_siblings = self.output.index or self.output.settings.get("num_return_sequences", 1) > 1
        return f"{self.output.profile} [{self.output.index}]" if has_siblings else self.output.profile

    @cached_property
    def settings(self) -> Settings:
        """The settings that have an effect."""
        return to_profile(self.request.settings).effective_settings if self.request else recorded_settings(self.output)

    @property
    def step(self) -> int:
        """The step at which the cursor is shown, or 0 while there is no token."""
        return min(self.cursor, len(self.output.tokens))

    @property
    def first_change(self) -> int | None:
        """The first step at which the branch differs from its parent."""
        if self.parent is None or self.parent.output.id != self.output.id:
            return None
        before = self.parent.output.token_ids
        for step, token in enumerate(self.output.token_ids, 1):
            if step > len(before):
                return None if self.parent.request else step
            if token != before[step - 1]:
                return step
        return None

    def finish(self, output: Output) -> None:
        if self.request:  # The request's settings are kept, because a record resolves values such as `chat: auto`.
            self.settings = to_profile(self.request.settings).effective_settings
        self.output = output
        self.request = None
        self.finished.set()

    def duplicates(self, other: "Branch") -> bool:
        return other is not self and other.request is None and _identity(self.output) == _identity(other.output)


def _identity(output: Output) -> object:
    forced = [token.forced for token in output.tokens]
    given = output.extra.get("given_tokens")
    return output.id, output.prompt_ids, output.index, output.settings, output.token_ids, forced, given
