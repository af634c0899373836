"""The tree of all lines, for each prompt, with the model's probability at each fork."""

import operator
from collections.abc import Iterator
from typing import NamedTuple

from rich.text import Text

from decodecli import Output
from decodecli.explorer.keeping import by_prompt
from decodecli.explorer.line import Line
from decodecli.explorer.panels.panel import Menu, beyond, fitted, rule
from decodecli.explorer.session import Session
from decodecli.render import parts
from decodecli.render.safe import inline
from decodecli.render.tree_view import Run, run_text, runs


class _Item(NamedTuple):
    guide: str
    run: Run | None = None  # Its text stands in the row.
    line: Line | None = None  # It ends in the row.
    step: int = 1  # Of the last fork on its way.
    prompt: str | None = None


class BranchPanel(Menu):
    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._trees: dict[Line, tuple[list[Output], list[_Item]]] = {}  # By first line: its outputs, and its rows.

    def move(self, by: int) -> None:
        places = [place for place, item in enumerate(self._items()) if item.line]
        self.pick(places[(places.index(self._place(self._items())) + by) % len(places)])

    def pick(self, place: int) -> None:
        item = next(item for item in self._items()[place:] if item.line)
        assert item.line is not None
        item.line.cursor = item.step
        self.session.select(item.line)

    def draw(self, width: int, height: int) -> list[Text]:
        items = self._items()
        places = self.window(len(items), self._place(items), first_row=1, height=height - 1)
        title = Text.assemble(("branches", "bold"), " ", parts.facts("@step and probability at each fork"))
        return [rule(title, width, beyond(places, len(items))), *(self._row(items[at], width) for at in places)]

    def _place(self, items: list[_Item]) -> int:
        return next(place for place, item in enumerate(items) if item.line is self.session.current)

    def _items(self) -> list[_Item]:
        trees = {}
        for lines in by_prompt(self.session.lines):
            outputs = [line.output for line in lines]
            known, items = self._trees.get(lines[0], ([], []))
            if len(known) != len(outputs) or any(map(operator.is_not, known, outputs)):
                items = list(_tree(lines))
            trees[lines[0]] = outputs, items
        self._trees = trees
        rows = [item for _, items in trees.values() for item in items]
        return rows if len(trees) > 1 else rows[1:]

    def _row(self, item: _Item, width: int) -> Text:
        if item.prompt is not None:
            return Text(inline(item.prompt[:width]), "bold")
        name = Text()
        if item.line:
            is_current = item.line is self.session.current
            name.append(inline(f"● {item.line.name}"), "bold reverse" if is_current else "bold")
            name.append(" unfinished" if item.line.recipe else "", "dim")
            name.append(" pinned" if item.line in self.session.pinned else "", "dim")
            name.truncate(width * 2 // 3, overflow="ellipsis")
        text = Text.assemble((item.guide[-width // 3 :], "dim"))
        if item.run is None:
            return text + name
        text += run_text(item.run, full=False, numbered=True)
        return fitted(text, min(text.cell_len, width - name.cell_len - 1)) + " " + name


def _tree(lines: list[Line]) -> Iterator[_Item]:
    first = lines[0].output
    last_said = first.prompt[-1:] if isinstance(first.prompt, list) else parts.prompt_of(first)
    yield _Item("", prompt=f"prompt {first.id}: {parts.prompt_as_text(last_said)}")
    for run in runs([line.output for line in lines]):
        ended = [lines[end.place] for end in run.ends if end.dead is None]
        step = max(run.step, 1)
        if run.tokens:
            yield _Item(run.guide, run, ended.pop(0) if ended else None, step)
        yield from (_Item(run.further_guide, None, line, step) for line in ended)
