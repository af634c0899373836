"""The explorer's lines, which of them are in view, and the work that keeps those up to date."""

import asyncio
import contextlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from itertools import count
from typing import TypeVar

from decodecli import DecodeError, Output
from decodecli.explorer.line import Line
from decodecli.explorer.recipes import Fork, Maker, Recipe, go_together, labelled
from decodecli.explorer.worker import Interrupted, Worker

T = TypeVar("T")

EXPLAINED = 16  # The likeliest tokens that are listed at each step.


class Session:
    """No output is ever lost. A line that goes out of view unfinished waits, and goes on when it is wanted again."""

    def __init__(self, maker: Maker, lines: Sequence[Line], current: Line, pinned: Sequence[Line] = ()) -> None:
        self.maker = maker
        self.lines = list(lines)
        self.current = current
        self.pinned = list(pinned)
        self.kept = set(lines)  # Those that are in a file, or that the command line would make again.
        self.on_change: Callable[[], None] = lambda: None
        self.at_rest = asyncio.Event()
        self._worker = Worker()
        self._awaited: list[Line] = []
        self._has_news = asyncio.Event()

    @property
    def in_view(self) -> list[Line]:
        return list(dict.fromkeys([*self.pinned, self.current]))

    @property
    def unsaved(self) -> list[Line]:
        return [line for line in self.lines if line not in self.kept]

    def select(self, line: Line) -> None:
        self.current = line
        self.replan()

    def replan(self) -> None:
        """Give up the work in hand, and see what is wanted now."""
        self.at_rest.clear()
        self._worker.interrupt()
        self._has_news.set()
        self.on_change()

    async def add(self, recipes: Sequence[Recipe], cursor: int) -> list[Line]:
        """New lines, the first of which becomes current. If one cannot be made, nothing changes."""
        names = [line.output.profile for line in self.lines if line.output.id == _prompt_id(recipes[0])]
        named = []
        for recipe in recipes:
            names.append(unused(recipe.name, names))
            named.append(replace(recipe, name=names[-1]))
        outputs = await self.at_once(lambda: list(map(self.maker.try_out, named)))
        lines = []
        for recipe, output in zip(named, outputs, strict=True):
            if isinstance(recipe, Fork):
                output = replace(output, tokens=recipe.base.tokens[: recipe.step - 1])
            lines.append(Line(output, recipe, self.current, cursor))
        self.lines += lines
        self.select(lines[0])
        return lines

    async def at_once(self, work: Callable[[], T]) -> T:
        """Use the workbench ahead of the work in hand."""
        self.replan()
        async with self._worker.turn:
            return await self._worker.run(lambda watch: work())

    async def finish(self, lines: Iterable[Line]) -> None:
        unfinished = [line for line in lines if line.recipe]
        self._awaited += unfinished
        try:
            if unfinished:
                self.replan()
            for line in unfinished:
                await line.finished.wait()
        finally:
            for line in unfinished:
                self._awaited.remove(line)

    @property
    def being_written(self) -> list[Line]:
        return [line for line in dict.fromkeys([self.current, *self.pinned, *self._awaited]) if line.recipe]

    async def keep_up(self) -> None:
        """It runs for as long as the explorer does."""
        while True:
            async with self._worker.turn:
                self._has_news.clear()
                with contextlib.suppress(Interrupted):
                    await self._do_next()
            self.on_change()
            if not self._has_news.is_set() and not self.being_written and self.current.is_explained:
                self.at_rest.set()
                await self._has_news.wait()

    async def _do_next(self) -> None:
        if self.being_written:
            await self._write(self.being_written)
        elif not self.current.is_explained:
            await self._explain(self.current)

    async def _write(self, lines: Sequence[Line]) -> None:
        wanted = {line: line.recipe for line in lines if line.recipe}
        batch = {line: recipe for line, recipe in wanted.items() if go_together(wanted[lines[0]], recipe)}
        recipes = list(batch.values())
        by_name = {recipe.name: line for line, recipe in batch.items()}

        def show(unfinished: list[Output]) -> None:
            for output in unfinished:
                output = labelled(output, recipes)
                if output.index == by_name[output.profile].output.index:
                    by_name[output.profile].grow(output)
            self.on_change()

        # A fork's forced token is not worth a frame of its own, which would hold up the first new one.
        shown = min(len(line.output.tokens) + isinstance(line.recipe, Fork) for line in batch)
        try:
            outputs = await self._worker.run(partial(self.maker.make, recipes), show, new_after=shown)
        except DecodeError as error:
            outputs = [replace(line.output, error=str(error)) for line in batch]
        for line, recipe in batch.items():
            if line.recipe is recipe:  # Otherwise it was cut short in the meantime.
                self._conclude(line, [output for output in outputs if output.profile == recipe.name])

    def _conclude(self, line: Line, outputs: Sequence[Output]) -> None:
        """A profile may give several outputs, and each becomes a line."""
        line.finish(outputs[0])
        siblings = [Line(output, None, line.origin, line.cursor) for output in outputs[1:]]
        self.lines += siblings
        for one in (line, *siblings):
            if line.origin and line is self.current and one.output.index == line.origin.output.index:
                self.current = one
            if twin := next(filter(one.repeats, self.lines), None):
                self._merge(one, twin)
        if line in self.kept:
            self.kept.update(siblings)

    def _merge(self, line: Line, twin: Line) -> None:
        """Turning a setting back leads to a line that is there already."""
        self.lines.remove(line)
        self.pinned = list(dict.fromkeys(twin if one is line else one for one in self.pinned))
        if self.current is line:
            self.current = twin
            twin.cursor = line.cursor
            if line.origin is not twin:
                twin.origin = line.origin
        for other in self.lines:
            if other.origin is line:
                other.origin = twin

    async def _explain(self, line: Line) -> None:
        explain = partial(self.maker.bench.explain_all, line.output, alternatives=EXPLAINED)
        try:
            found = await self._worker.run(lambda watch: explain(watch=watch))
            line.explanations = {one.step: one for one in found} | line.explanations
        except DecodeError as error:
            line.trouble = str(error)
        line.is_explained = True


def unused(name: str, taken: Sequence[str]) -> str:
    """Records are told apart by their profiles' names."""
    numbered = (f"{name}-{number}" for number in count(2))
    return name if name not in taken else next(one for one in numbered if one not in taken)


def _prompt_id(recipe: Recipe) -> str:
    return recipe.base.id if isinstance(recipe, Fork) else recipe.question.id
