"""The tree of all branches for each prompt, with the model's probability at each fork."""

import operator
from collections.abc import Iterator
from typing import NamedTuple

from rich.text import Text

from decodecli import Output
from decodecli.explorer.branch import Branch
from decodecli.explorer.panels.panel import ListPanel, fit_width, scroll_counts, title_bar
from decodecli.explorer.saving import group_by_prompt
from decodecli.explorer.session import Session
from decodecli.render import parts
from decodecli.render.safe import inline
from decodecli.render.thought import UNFINISHED, thought_of
from decodecli.render.tree_view import Run, run_text, runs


class _Item(NamedTuple):
    """A row of the panel: a prompt's heading, a run of tokens, or the end of a branch."""

    guide: str
    run: Run | None = None
    branch: Branch | None = None  # The branch that ends in this row.
    step: int = 1  # The step of the last fork before this row.
    prompt: str | None = None


class TreePanel(ListPanel):
    def __init__(self, session: Session) -> None:
        super().__init__(session)
        # Each prompt's rows are cached under its first branch, together with the outputs that they show.
        self._trees: dict[Branch, tuple[list[Output], list[_Item]]] = {}

    def move(self, by: int) -> None:
        ends = [index for index, item in enumerate(self._items()) if item.branch]
        self.pick(ends[(ends.index(self._current_index(self._items())) + by) % len(ends)])

    def pick(self, index: int) -> None:
        item = next((item for item in self._items()[index:] if item.branch), None)
        if item and item.branch:
            item.branch.cursor = item.step
            self.session.select(item.branch)

    def draw(self, width: int, height: int) -> list[Text]:
        items = self._items()
        visible = self.visible_range(len(items), self._current_index(items), first_row=1, height=height - 1)
        title = Text.assemble(("branches", "bold"), " ", parts.facts("@step and probability at each fork"))
        rows = [self._row(items[index], width) for index in visible]
        return [title_bar(title, width, scroll_counts(visible, len(items))), *rows]

    def _current_index(self, items: list[_Item]) -> int:
        return next(index for index, item in enumerate(items) if item.branch is self.session.current)

    def _items(self) -> list[_Item]:
        trees = {}
        for branches in group_by_prompt(self.session.branches):
            outputs = [branch.output for branch in branches]
            known, items = self._trees.get(branches[0], ([], []))
            if len(known) != len(outputs) or any(map(operator.is_not, known, outputs)):
                items = list(_tree(branches))
            trees[branches[0]] = outputs, items
        self._trees = trees
        rows = [item for _, items in trees.values() for item in items]
        return rows if len(trees) > 1 else rows[1:]

    def _row(self, item: _Item, width: int) -> Text:
        if item.prompt is not None:
            return Text(inline(item.prompt[:width]), "bold")
        name = Text()
        if item.branch:
            is_current = item.branch is self.session.current
            name.append(inline(f"● {item.branch.name}"), "bold reverse" if is_current else "bold")
            if item.branch.request:
                name.append(" unfinished", "dim")
            elif not thought_of(item.branch.output).finished:
                name.append(f" {UNFINISHED}", "dim")
            name.append(" pinned" if item.branch in self.session.pinned else "", "dim")
            name.truncate(width * 2 // 3, overflow="ellipsis")
        text = Text.assemble((item.guide[-width // 3 :], "dim"))
        if item.run is None:
            return text + name
        text += run_text(item.run, full=False, numbered=True)
        return fit_width(text, min(text.cell_len, width - name.cell_len - 1)) + " " + name


def _tree(branches: list[Branch]) -> Iterator[_Item]:
    first = branches[0].output
    prompt = first.prompt[-1:] if isinstance(first.prompt, list) else parts.prompt_of(first)
    yield _Item("", prompt=f"prompt {first.id}: {parts.prompt_as_text(prompt)}")
    for run in runs([branch.output for branch in branches]):
        ended = [branches[end.place] for end in run.ends if end.dead is None]
        step = max(run.step, 1)
        if run.tokens:
            yield _Item(run.guide, run, ended.pop(0) if ended else None, step)
        yield from (_Item(run.further_guide, None, branch, step) for branch in ended)
