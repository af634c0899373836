"""What the panels share."""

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
        row = Text.assemble(self.rows[y]) if y < len(self.rows) else Text()
        row.truncate(self.size.width, overflow="ellipsis", pad=True)
        return Strip(row.render(self.app.console)).apply_style(self.rich_style)


class Menu(Panel):
    """A panel whose rows are gone through with the arrow keys, the wheel or a click."""

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._top = 0
        self._shown: dict[int, int] = {}  # The place of the item in each row of the panel.

    def move(self, by: int) -> None:
        raise NotImplementedError

    def pick(self, place: int) -> None:
        raise NotImplementedError

    def window(self, items: int, marked: int, first_row: int, height: int) -> range:
        """The places of the items that fit. It moves only as far as keeps the marked one in sight."""
        height = max(height, 1)
        self._top = max(min(self._top, marked, items - height), marked - height + 1, 0)
        places = range(self._top, min(self._top + height, items))
        self._shown = dict(enumerate(places, first_row))
        return places

    def on_click(self, event: events.Click) -> None:
        if event.y in self._shown:
            self.pick(self._shown[event.y])

    def on_mouse_scroll_down(self) -> None:
        self.move(1)

    def on_mouse_scroll_up(self) -> None:
        self.move(-1)


def rule(title: Text, width: int, right: Text | None = None) -> Text:
    """A panel's first row. What stands on the right goes if there is no room for it."""
    left = Text.assemble(("─ ", "dim"), title, " ")
    if not right or left.cell_len + right.cell_len + 2 > width:
        right = Text()
    right = Text.assemble(" ", right) if right else right
    return Text.assemble(left, ("─" * (width - left.cell_len - right.cell_len), "dim"), right)


def fitted(text: Text, width: int) -> Text:
    """Cut or padded to exactly that many cells."""
    text = Text.assemble(text)
    text.truncate(max(width, 1), overflow="ellipsis", pad=True)
    return text


def beyond(places: range, items: int) -> Text:
    """Says how many items are out of sight."""
    sides = {"↑": places.start, "↓": items - places.stop}
    return Text(" ".join(f"{arrow}{count}" for arrow, count in sides.items() if count > 0), "dim")
