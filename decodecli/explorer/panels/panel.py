"""The base classes of the panels, and helpers for drawing them."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Generic, TypeVar

from rich.text import Text
from textual import events
from textual.strip import Strip
from textual.widget import Widget

from decodecli import DecodeError
from decodecli.explorer.session import Session
from decodecli.explorer.settings import error_text
from decodecli.render import parts
from decodecli.render.outcomes_view import share
from decodecli.render.safe import inline, token_label

T = TypeVar("T")

PERCENT_WIDTH = 7  # A percentage and the space after it.


class Panel(Widget):
    ALLOW_SELECT = False

    def __init__(self, session: Session) -> None:
        super().__init__()
        self.session = session
        self.rows: list[Text] = []

    def draw(self, width: int, height: int) -> list[Text]:
        raise NotImplementedError

    def redraw(self) -> None:
        if self.display and self.size.area:
            rows = self.draw(*self.size)
            if rows != self.rows:
                self.rows = rows
                self.refresh()

    def on_resize(self) -> None:
        self.redraw()

    def render_line(self, y: int) -> Strip:
        row = fit_width(self.rows[y] if y < len(self.rows) else Text(), self.size.width)
        return Strip(row.render(self.app.console)).apply_style(self.rich_style)


class ListPanel(Panel):
    """A list in which an item is selected with the arrow keys, the wheel or a click."""

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self.is_active = False  # Whether the panel has the arrow keys.
        self.shown: dict[int, int] = {}  # From a row of the panel to the index of the item in it.
        self._top = 0

    @property
    def selected_style(self) -> str:
        return "bold reverse" if self.is_active else ""

    def move(self, by: int) -> None:
        raise NotImplementedError

    def pick(self, index: int) -> None:
        raise NotImplementedError

    def visible_range(self, items: int, selected: int, first_row: int, height: int) -> range:
        """The indices of the items that fit. The list scrolls only far enough to keep the selected one in sight."""
        height = max(height, 1)
        self._top = max(min(self._top, selected, items - height), selected - height + 1, 0)
        visible = range(self._top, min(self._top + height, items))
        self.shown = dict(enumerate(visible, first_row))
        return visible

    def on_click(self, event: events.Click) -> None:
        if event.y in self.shown:
            self.pick(self.shown[event.y])

    def on_mouse_scroll_down(self) -> None:
        self.move(1)

    def on_mouse_scroll_up(self) -> None:
        self.move(-1)


class StepList(ListPanel, Generic[T]):
    """A list about the cursor's step. Its selection starts anew at each step."""

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._selection: tuple[object, T] | None = None  # A branch with a step, and the item that was selected there.

    def items(self) -> list[T]:
        raise NotImplementedError

    async def enter(self) -> None:
        """Make a branch from the selected item."""
        raise NotImplementedError

    def first_selected(self) -> T | None:
        return None

    @property
    def picked(self) -> T | None:
        """The item that the user selected at this step."""
        if self._selection and self._selection[0] != (self.session.current, self.session.current.step):
            self._selection = None
        return self._selection[1] if self._selection else None

    def selected_index(self, items: list[T]) -> int:
        return next((items.index(one) for one in (self.picked, self.first_selected()) if one in items), 0)

    def selected(self) -> T:
        if not (items := self.items()):
            raise DecodeError("there is nothing to branch on yet")
        return items[self.selected_index(items)]

    def select(self, item: T) -> None:
        self._selection = (self.session.current, self.session.current.step), item
        self.redraw()

    def move(self, by: int) -> None:
        if items := self.items():
            self.select(items[(self.selected_index(items) + by) % len(items)])

    def pick(self, index: int) -> None:
        for item in self.items()[index : index + 1]:
            self.select(item)

    def head_range(self, items: int, selected: int, first_row: int, height: int) -> list[int]:
        """The indices to show. Until the user selects, the first items stay in sight, and `selected` comes last."""
        visible = list(self.visible_range(items, 0 if self.picked is None else selected, first_row, height))
        if selected not in visible:
            visible[-1] = selected
        self.shown = dict(enumerate(visible, first_row))
        return visible

    def remark(self, text: str, width: int, style: str = "dim italic") -> list[Text]:
        return list(Text(inline(text), style).wrap(self.app.console, max(width, 1)))


class Fetch(Generic[T]):
    """A result that a panel computes in the background. Asking for another one cancels the work on the last."""

    def __init__(self, panel: Panel) -> None:
        self.error: str | None = None
        self._panel = panel
        self._key: object = None
        self._result: T | None = None

    def get(self, key: object, compute: Callable[[], Awaitable[T]], delay: float = 0) -> T | None:
        """The result for `key`, or None until it is ready. The panel is then drawn again."""
        if key != self._key:
            self.put(key, None)
            self._panel.run_worker(partial(self._run, compute, delay))  # type: ignore[arg-type]
        return self._result

    def put(self, key: object, result: T | None) -> None:
        if self._key is not None:
            self._panel.workers.cancel_node(self._panel)
        self._key, self._result, self.error = key, result, None

    def cancel(self) -> None:
        self.put(None, None)

    async def _run(self, compute: Callable[[], Awaitable[T]], delay: float) -> None:
        await asyncio.sleep(delay)
        try:
            self._result = await compute()
        except DecodeError as error:
            self.error = error_text(error)
        self._panel.redraw()


def token_cell(text: str, token_id: int, mark: str, width: int, style: str) -> Text:
    name = Text(f"{mark} {token_label(text)}")
    if "\ufffd" in text:  # Partial characters all look alike, so the id tells them apart.
        name.append(f" id {token_id}", "dim")
    name.stylize(style)
    return fit_width(name, width - 1) + " "


def bar_scale(largest: float) -> float:
    """The probability at which a bar fills its cell. The bars of a flat distribution would otherwise hardly show."""
    return next((scale for scale in (0.1, 0.25, 0.5) if largest <= scale), 1.0)


def bar_cell(probability: float, scale: float, width: int, style: str) -> Text:
    room = max(width - PERCENT_WIDTH - 1, 0)
    bar = parts.blocks(min(probability / scale, 1), room) + ("▶" if room and probability > scale * 1.001 else "")
    return fit_width(Text.assemble(f"{share(probability):>6} ", (bar, style)), width)


def title_bar(title: Text, width: int, right: Text | None = None) -> Text:
    """A panel's first row. The text on the right is dropped if there is no room for it."""
    left = Text.assemble(("─ ", "dim"), title, " ")
    if not right or left.cell_len + right.cell_len + 2 > width:
        right = Text()
    right = Text.assemble(" ", right) if right else right
    return Text.assemble(left, ("─" * (width - left.cell_len - right.cell_len), "dim"), right)


def fit_width(text: Text, width: int) -> Text:
    """The text, cut or padded to exactly `width` cells."""
    text = Text.assemble(text)
    text.truncate(max(width, 1), overflow="ellipsis", pad=True)
    return text


def scroll_counts(visible: range, items: int) -> Text:
    """The number of items that are out of sight above and below."""
    sides = {"↑": visible.start, "↓": items - visible.stop}
    return Text(" ".join(f"{arrow}{count}" for arrow, count in sides.items() if count > 0), "dim")
