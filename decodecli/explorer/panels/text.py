"""The text of the branches in view, side by side, with the cursor on one of them."""

import math
from dataclasses import dataclass, field
from itertools import accumulate

from rich.cells import cell_len
from rich.text import Text
from textual import events

from decodecli import Output
from decodecli.explorer.branch import Branch
from decodecli.explorer.colours import Colouring
from decodecli.explorer.panels.panel import Panel, fit_width, scroll_counts, title_bar
from decodecli.explorer.session import Session
from decodecli.render import parts
from decodecli.render.rows import Row, continued_prompt, rows_of
from decodecli.render.safe import inline
from decodecli.render.settings import differences
from decodecli.render.thought import UNFINISHED, Thought, thought_of

_MIN_WIDTH = 24
_PREFERRED_WIDTH = 44  # Panes stay this wide as long as each can also have the preferred height.
_PREFERRED_HEIGHT = 10
_GAP = 3
_WHEEL_ROWS = 3
_PROMPT_SHARE = 3  # The end of a base model's prompt may take a third of a pane.


@dataclass
class _Pane:
    """A branch's position on the screen, and its text wrapped into rows."""

    branch: Branch
    x: int = 0
    y: int = 0
    width: int = 0
    height: int = 0  # This excludes the title bar and the settings.
    top: int = 0
    settings: list[Text] = field(default_factory=list)  # Those in which the branch differs from the others in view.
    rows: list[Row] = field(default_factory=list)
    thought: Thought = field(default_factory=Thought)
    _wrapped_for: tuple[Output, int, int | None, str] | None = None
    _scrolled_for: tuple[int, int, int] | None = None

    def lay_out(self, marked: int | None, prompt: str) -> None:
        output = self.branch.output
        prompt = _end_of(prompt, max(self.height // _PROMPT_SHARE, 1), self.width)
        wrapped = self._wrapped_for
        if wrapped is None or wrapped[0] is not output or wrapped[1:] != (self.width, marked, prompt):
            self.thought = thought_of(output)
            self.rows = rows_of(output.tokens, self.width, marked, self.thought.steps, prompt)
            self._wrapped_for = output, self.width, marked, prompt
        # The pane scrolls only when the cursor moves, so that the mouse wheel can take the cursor out of sight.
        if self._scrolled_for != (self.branch.step, self.width, self.height):
            self._scrolled_for = self.branch.step, self.width, self.height
            margin = min(2, (self.height - 1) // 2)
            self.top = max(min(self.top, self.cursor_row - margin), self.cursor_row + margin - self.height + 1)
        self.top = max(min(self.top, len(self.rows) - self.height), 0)

    @property
    def cursor_row(self) -> int:
        reaching = (at for at, row in enumerate(self.rows) if row and row[-1].step >= self.branch.step)
        return next(reaching, len(self.rows) - 1)

    def step_at(self, row: int, column: int) -> int | None:
        pieces = self.rows[min(max(row, 0), len(self.rows) - 1)]
        for piece in pieces:
            column -= cell_len(piece.text)
            if column < 0:
                return piece.step
        return pieces[-1].step if pieces else None


class TextPanel(Panel):
    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self.colouring = Colouring(has_second_model=session.pair is not None)
        self.is_cramped = False  # Whether there is room only for the current branch and one other.
        self._panes: dict[Branch, _Pane] = {}

    def draw(self, width: int, height: int) -> list[Text]:
        current = self.session.current
        branches = self.session.in_view
        if self.is_cramped:
            kept = current, next((one for one in branches if one is not current), current)
            branches = [one for one in branches if one in kept]
        bands = _bands(len(branches), width, _PREFERRED_WIDTH)
        if height // bands < _PREFERRED_HEIGHT:
            bands = _bands(len(branches), width, _MIN_WIDTH)
        columns = math.ceil(len(branches) / bands)
        pane_width = (width + _GAP) // columns - _GAP
        settings = self._settings_rows(branches, pane_width, height - 2)
        grid = [branches[start : start + columns] for start in range(0, len(branches), columns)]
        tallest = [max(len(settings[branch]) for branch in band) for band in grid]
        text_height = max((height - sum(tallest)) // len(grid) - 1, 1)
        tops = list(accumulate((1 + rows + text_height for rows in tallest), initial=0))
        skipped = max(tops[branches.index(current) // columns + 1] - height, 0)
        self._panes = {branch: self._panes.get(branch) or _Pane(branch) for branch in branches}
        rows = [Text() for _ in range(tops[-1])]
        for index, pane in enumerate(self._panes.values()):
            band, column = divmod(index, columns)
            pane.width = pane_width
            pane.height = text_height
            pane.settings = settings[pane.branch] + [Text()] * (tallest[band] - len(settings[pane.branch]))
            pane.x = column * (pane.width + _GAP)
            pane.y = tops[band] - skipped
            pane.lay_out(self._marked_step(pane.branch), joined_prompt(self.session, pane.branch.output))
            for at, row in enumerate(self._draw_pane(pane), tops[band]):
                rows[at].append(" " * (pane.x - rows[at].cell_len))
                rows[at].append(row)
        if not skipped and len(rows) > height and height not in tops:
            rows[height - 1] = Text("… Tab goes to the panes below", "dim italic")
        return rows[skipped:]

    def step_rows_away(self, rows: int) -> int | None:
        pane = self._panes.get(self.session.current)  # The pane may not have been drawn yet.
        return pane.step_at(pane.cursor_row + rows, 0) if pane else self.session.current.step

    def on_click(self, event: events.Click) -> None:
        if (pane := self._pane_at(event)) and pane.branch in self.session.in_view:
            if (row := event.y - pane.y - 1 - len(pane.settings)) >= 0:
                pane.branch.cursor = pane.step_at(pane.top + row, event.x - pane.x) or 1
            self.session.select(pane.branch)

    def on_mouse_scroll_down(self, event: events.MouseScrollDown) -> None:
        self._scroll_pane(event, _WHEEL_ROWS)

    def on_mouse_scroll_up(self, event: events.MouseScrollUp) -> None:
        self._scroll_pane(event, -_WHEEL_ROWS)

    def _scroll_pane(self, event: events.MouseEvent, rows: int) -> None:
        if pane := self._pane_at(event):
            pane.top += rows
            self.redraw()

    def _pane_at(self, event: events.MouseEvent) -> _Pane | None:
        return next((pane for pane in reversed(self._panes.values()) if pane.x <= event.x and pane.y <= event.y), None)

    def _settings_rows(self, branches: list[Branch], width: int, most: int) -> dict[Branch, list[Text]]:
        found = {}
        for branch, line in differences({branch: branch.output for branch in branches}, full=False).items():
            rows = list(parts.facts(line).wrap(self.app.console, max(width, 1), overflow="fold")) if line else []
            if len(rows) > max(most, 1):
                rows[max(most, 1) - 1 :] = [Text("… t shows the rest", "dim italic")]
            found[branch] = [fit_width(row, width) for row in rows]
        return found

    def _marked_step(self, branch: Branch) -> int | None:
        """The step to mark: where the branch differs from its parent, or else from the other branches in view."""
        is_parent_hidden = branch.parent is not None and branch.parent not in self._panes
        if len(self._panes) == 1 or (branch is self.session.current and is_parent_hidden):
            return branch.first_change
        shared = parts.divergence(
            branch.output, [one.output for one in self._panes if one.output.id == branch.output.id]
        )
        return None if shared is None else shared + 1

    def _draw_pane(self, pane: _Pane) -> list[Text]:
        branch = pane.branch
        visible = range(pane.top, min(pane.top + pane.height, len(pane.rows)))
        cursor = None
        if branch is self.session.current:
            # A token that only starts a character has no text, so the cursor goes on the token that completes it.
            cursor = next(
                (piece.step for piece in pane.rows[pane.cursor_row] if piece.step >= (branch.step or 1)), None
            )
        rows = [self._row(pane.rows[at], pane, cursor) for at in visible if pane.rows[at]]
        if branch.output.error and not (branch.request or branch.was_stopped):
            rows += Text(inline(branch.output.error), "red").wrap(self.app.console, pane.width)
        title = title_bar(self._title(branch, pane.thought), pane.width, scroll_counts(visible, len(pane.rows)))
        return [fit_width(title, pane.width), *pane.settings, *rows[: pane.height]]

    def _row(self, row: Row, pane: _Pane, cursor: int | None) -> Text:
        text = Text()
        for step, piece, is_text in row:
            style = "dim"
            if is_text:
                style = self.colouring.style(pane.branch, step, pane.thought) if step else "bold"
            if piece == "▸" and not is_text:
                style = "bold"
            elif step == cursor:
                style = "bold reverse"
            text.append(piece, style)
        return text

    def _title(self, branch: Branch, thought: Thought) -> Text:
        output = branch.output
        is_one_of_several = branch is self.session.current and len(self._panes) > 1
        name = Text(inline(branch.name), "bold reverse" if is_one_of_several else "bold")
        ending = "stopped" if branch.was_stopped else output.finish_reason
        if branch.request:
            state = ["generating…" if thought.finished else "thinking…"]
        elif thought.finished:
            state = [ending, thought.label if thought else ""]
        else:
            state = [UNFINISHED, ending]
        pin = "pinned" if branch in self.session.pinned else None
        cached = output.timing.cached_tokens if isinstance(output.prompt, list) else None
        cache_hits = f"{cached} of {len(output.prompt_ids)} prompt tokens cached" if cached else None
        return Text.assemble(
            name, " ", parts.facts(parts.counted(len(output.tokens), "token"), *state, pin, cache_hits)
        )


def joined_prompt(session: Session, output: Output) -> str:
    """The prompt if the output continues it. It is then shown in the pane, and not in the heading."""
    return "" if session.bench.is_encoder_decoder else continued_prompt(output)


def _end_of(text: str, rows: int, width: int) -> str:
    """About as much of the text's end as fits in these rows."""
    end = "\n".join(text[-max(rows * width, 1) :].split("\n")[-rows - 1 :])
    return text if end == text else f"…{end}"


def _bands(panes: int, width: int, min_width: int) -> int:
    """The number of rows of panes that are needed for each pane to be `min_width` wide."""
    return math.ceil(panes / max((width + _GAP) // (min_width + _GAP), 1))
