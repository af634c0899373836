"""The text of the lines in view, side by side, with the cursor on one of them."""

import math
from dataclasses import dataclass, field

from rich.cells import cell_len
from rich.text import Text
from textual import events

from decodecli import Output
from decodecli.explorer.line import Line
from decodecli.explorer.panels.panel import Panel, beyond, fitted, rule
from decodecli.explorer.session import Session
from decodecli.render import parts
from decodecli.render.rows import Row, rows_of
from decodecli.render.safe import inline

_NARROWEST_COLUMN = 24
_EASY_COLUMN = 44  # Columns are kept this wide for as long as each pane can be `_EASY_HEIGHT` high.
_EASY_HEIGHT = 10
_GAP = 3
_WHEEL_ROWS = 3


@dataclass
class _Pane:
    """One line's place on the screen, and its text as it was last broken into rows."""

    line: Line
    x: int = 0
    y: int = 0
    width: int = 0
    height: int = 0  # Of its text.
    top: int = 0
    rows: list[Row] = field(default_factory=list)
    _broken: tuple[Output, int, int | None] | None = None
    _followed: tuple[int, int, int] | None = None

    def lay_out(self, marked: int | None) -> None:
        output = self.line.output
        if self._broken is None or self._broken[0] is not output or self._broken[1:] != (self.width, marked):
            self.rows = rows_of(output.tokens, self.width, marked)
            self._broken = output, self.width, marked
        # The wheel may take the cursor out of sight, until it moves again.
        if self._followed != (self.line.step, self.width, self.height):
            self._followed = self.line.step, self.width, self.height
            margin = min(2, (self.height - 1) // 2)
            self.top = max(min(self.top, self.cursor_row - margin), self.cursor_row + margin - self.height + 1)
        self.top = max(min(self.top, len(self.rows) - self.height), 0)

    @property
    def cursor_row(self) -> int:
        reaching = (at for at, row in enumerate(self.rows) if row and row[-1].step >= self.line.step)
        return next(reaching, len(self.rows) - 1)

    def step_at(self, row: int, column: int) -> int | None:
        pieces = self.rows[min(max(row, 0), len(self.rows) - 1)]
        for piece in pieces:
            column -= cell_len(piece.text)
            if column < 0:
                return piece.step
        return pieces[-1].step if pieces else None


class Reader(Panel):
    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self.scale = "probability"
        self._panes: dict[Line, _Pane] = {}

    def draw(self, width: int, height: int) -> list[Text]:
        lines = self.session.in_view
        bands = _bands(len(lines), width, _EASY_COLUMN)
        if height // bands < _EASY_HEIGHT:
            bands = _bands(len(lines), width, _NARROWEST_COLUMN)
        columns = math.ceil(len(lines) / bands)
        band_height = max(height // bands, 2)
        skipped = max((lines.index(self.session.current) // columns + 1) * band_height - height, 0)
        self._panes = {line: self._panes.get(line) or _Pane(line) for line in lines}
        rows = [Text() for _ in range(bands * band_height)]
        for place, pane in enumerate(self._panes.values()):
            band, column = divmod(place, columns)
            pane.width = (width + _GAP) // columns - _GAP
            pane.height = band_height - 1
            pane.x = column * (pane.width + _GAP)
            pane.y = band * band_height - skipped
            pane.lay_out(self._mark(pane.line))
            for at, row in enumerate(self._drawn(pane), band * band_height):
                rows[at].append(" " * (pane.x - rows[at].cell_len))
                rows[at].append(row)
        return rows[skipped:]

    def step_rows_away(self, rows: int) -> int | None:
        pane = self._panes[self.session.current]
        return pane.step_at(pane.cursor_row + rows, 0)

    def on_click(self, event: events.Click) -> None:
        if pane := self._pane_at(event):
            if event.y > pane.y:
                pane.line.cursor = pane.step_at(pane.top + event.y - pane.y - 1, event.x - pane.x) or 1
            self.session.select(pane.line)

    def on_mouse_scroll_down(self, event: events.MouseScrollDown) -> None:
        self._roll(event, _WHEEL_ROWS)

    def on_mouse_scroll_up(self, event: events.MouseScrollUp) -> None:
        self._roll(event, -_WHEEL_ROWS)

    def _roll(self, event: events.MouseEvent, rows: int) -> None:
        if pane := self._pane_at(event):
            pane.top += rows
            self.redraw()

    def _pane_at(self, event: events.MouseEvent) -> _Pane | None:
        return next((pane for pane in reversed(self._panes.values()) if pane.x <= event.x and pane.y <= event.y), None)

    def _mark(self, line: Line) -> int | None:
        """Where it has just changed, or else where it parts from the others in view."""
        if len(self._panes) == 1 or (line is self.session.current and line.origin and line.origin not in self._panes):
            return line.first_change
        parting = parts.divergence(line.output, [other.output for other in self._panes])
        return None if parting is None else parting + 1

    def _drawn(self, pane: _Pane) -> list[Text]:
        line = pane.line
        places = range(pane.top, min(pane.top + pane.height, len(pane.rows)))
        cursor = None
        if line is self.session.current:
            # The start of a character has nothing to show, so the cursor lies on the token that completes it.
            cursor = next((piece.step for piece in pane.rows[pane.cursor_row] if piece.step >= line.step), None)
        rows = [self._row(pane.rows[at], line, cursor) for at in places if pane.rows[at]]
        if line.output.error and not line.recipe:
            rows += Text(inline(line.output.error), "red").wrap(self.app.console, pane.width)
        title = fitted(rule(self._title(line), pane.width, beyond(places, len(pane.rows))), pane.width)
        return [title, *rows[: pane.height]]

    def _row(self, row: Row, line: Line, cursor: int | None) -> Text:
        text = Text()
        for step, piece, is_text in row:
            style = parts.token_style(line.output.tokens[step - 1], self.scale) if is_text else "dim"
            if piece == "▸" and not is_text:
                style = "bold"
            elif step == cursor:
                style = "bold reverse"
            text.append(piece, style)
        return text

    def _title(self, line: Line) -> Text:
        output = line.output
        is_one_of_several = line is self.session.current and len(self._panes) > 1
        name = Text(inline(line.name), "bold reverse" if is_one_of_several else "bold")
        state = "writing…" if line.recipe else output.finish_reason
        pin = "pinned" if line in self.session.pinned else None
        cached = output.timing.cached_tokens if isinstance(output.prompt, list) else None
        reused = f"{cached} of the prompt's {len(output.prompt_ids)} reused" if cached else None
        return Text.assemble(name, " ", parts.facts(parts.counted(len(output.tokens), "token"), state, pin, reused))


def _bands(panes: int, width: int, narrowest: int) -> int:
    return math.ceil(panes / max((width + _GAP) // (narrowest + _GAP), 1))
