"""The base classes of the panels, and helpers for drawing them."""

from rich.text import Text
from textual import events
from textual.strip import Strip
from textual.widget import Widget

from decodecli.explorer.session import Session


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
        self._top = 0
        self._shown: dict[int, int] = {}  # From a row of the panel to the index of the item in it.

    def move(self, by: int) -> None:
        raise NotImplementedError

    def pick(self, index: int) -> None:
        raise NotImplementedError

    def visible_range(self, items: int, selected: int, first_row: int, height: int) -> range:
        """The indices of the items that fit. The list scrolls only far enough to keep the selected one in sight."""
        height = max(height, 1)
        self._top = max(min(self._top, selected, items - height), selected - height + 1, 0)
        visible = range(self._top, min(self._top + height, items))
        self._shown = dict(enumerate(visible, first_row))
        return visible

    def on_click(self, event: events.Click) -> None:
        if event.y in self._shown:
            self.pick(self._shown[event.y])

    def on_mouse_scroll_down(self) -> None:
        self.move(1)

    def on_mouse_scroll_up(self) -> None:
        self.move(-1)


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
