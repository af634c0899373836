"""One branch of the explorer's tree: an output, finished or not, and what is known about its steps."""

import asyncio
from dataclasses import dataclass, field
from functools import cached_property

from decodecli import Explanation, Output
from decodecli.explorer.recipes import Recipe, Settings
from decodecli.explorer.turning import checked, in_effect, settings_of


@dataclass(eq=False)
class Line:
    output: Output
    recipe: Recipe | None = None  # It has one until it is finished.
    origin: "Line | None" = None  # The line that it was made from.
    cursor: int = 1  # A step. It may lie ahead of what has been written so far.
    explanations: dict[int, Explanation] = field(default_factory=dict)  # By step.
    is_explained: bool = False
    trouble: str | None = None  # Why it could not be explained.
    finished: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def name(self) -> str:
        has_siblings = self.output.index or self.output.settings.get("num_return_sequences", 1) > 1
        return f"{self.output.profile} [{self.output.index}]" if has_siblings else self.output.profile

    @cached_property
    def settings(self) -> Settings:
        """Those that do something."""
        return in_effect(checked(self.recipe.settings)) if self.recipe else settings_of(self.output)

    @property
    def step(self) -> int:
        """Where the cursor is shown, or 0 while there is no token."""
        return min(self.cursor, len(self.output.tokens))

    @property
    def first_change(self) -> int | None:
        """The first step at which it differs from the line that it was made from."""
        if self.origin is None or self.origin.output.id != self.output.id:
            return None
        before = self.origin.output.token_ids
        for step, token in enumerate(self.output.token_ids, 1):
            if step > len(before):
                return None if self.origin.recipe else step
            if token != before[step - 1]:
                return step
        return None

    def grow(self, unfinished: Output) -> None:
        """A line that is taken up again is written from its start, which must not show."""
        if self.recipe and len(unfinished.tokens) >= len(self.output.tokens):
            self.output = unfinished

    def finish(self, output: Output) -> None:
        if self.recipe:  # A record spells out what the recipe left open, such as `chat: auto`.
            self.settings = in_effect(checked(self.recipe.settings))
        self.output = output
        self.recipe = None
        self.finished.set()

    def repeats(self, other: "Line") -> bool:
        return other is not self and other.recipe is None and _essence(self.output) == _essence(other.output)


def _essence(output: Output) -> object:
    forced = [token.forced for token in output.tokens]
    given = output.extra.get("given_tokens")
    return output.id, output.prompt_ids, output.index, output.settings, output.token_ids, forced, given
