"""Arranges the panels, with the status line and the key hints under them."""

from collections.abc import Iterable

from rich.text import Text
from textual.app import ComposeResult
from textual.containers import Horizontal
from textual.screen import Screen
from textual.widgets import Static

from decodecli.explorer import keymap
from decodecli.explorer.dialogs import Accept, InputDialog, key_hints
from decodecli.explorer.panels.endings import EndingsPanel
from decodecli.explorer.panels.heading import Heading
from decodecli.explorer.panels.models import ModelsPanel
from decodecli.explorer.panels.panel import ListPanel
from decodecli.explorer.panels.search import SearchPanel
from decodecli.explorer.panels.settings import SettingsPanel
from decodecli.explorer.panels.step import StepPanel
from decodecli.explorer.panels.text import TextPanel
from decodecli.explorer.panels.tree import TreePanel
from decodecli.explorer.session import Session
from decodecli.render.safe import inline

_WIDE = 140  # From this many columns on, a second panel is shown beside the distribution.
_STATUS_ROWS = 3


class Layout(Screen[None]):
    def __init__(self, session: Session, notes: Iterable[str] = ()) -> None:
        super().__init__()
        self.session = session
        self.text_panel = TextPanel(session)
        self.step_panel = StepPanel(session)
        self.settings_panel = SettingsPanel(session)
        self._lower: dict[str, ListPanel] = {
            "step": self.step_panel,
            "models": ModelsPanel(session),
            "search": SearchPanel(session),
            "endings": EndingsPanel(session),
            "tree": TreePanel(session),
        }
        self.lists = self._lower | {"settings": self.settings_panel}
        self.home = "models" if session.pair else "step"  # The mode to which Escape returns.
        self.mode = self.home  # The list panel that has the arrow keys.
        self.message = Text()
        self.notes = dict.fromkeys(notes)  # Every note of the session.
        self.new_notes = list(self.notes)  # The notes that have come since the last key.
        self._heading = Heading(session)
        self._status = Static(id="status")
        self._hints = Static(id="hints")
        self._shown_status = Text()
        self._arranged_for: object = None
        self._is_stale = False

    def compose(self) -> ComposeResult:
        yield self._heading
        yield Horizontal(self.text_panel, self.settings_panel, id="upper")
        yield Horizontal(*self._lower.values(), id="lower")
        yield self._status
        yield self._hints

    def on_mount(self) -> None:
        self.session.on_change = self._redraw_soon
        self.redraw()

    def on_resize(self) -> None:
        self.redraw()

    def switch_to(self, mode: str) -> None:
        self.mode = mode
        self.redraw()

    def say(self, message: str | None, style: str = "") -> None:
        """Show a message in the status line until the next key is pressed."""
        self.message = Text(inline(message or ""), style)
        self.redraw()

    def note(self, note: str) -> None:
        """Show a note beside any message, once. The key ! lists them all."""
        if note not in self.notes:
            self.notes[note] = None
            self.new_notes.append(note)
            self._redraw_soon()

    async def ask(self, title: str, hint: str, accept: Accept, text: str = "", **options: bool) -> None:
        await self.app.push_screen(InputDialog(title, hint, accept, text, **options))

    def _redraw_soon(self) -> None:
        """Draw once for changes that arrive together, because drawing competes with the engine thread for the GIL."""
        if not self._is_stale:
            self._is_stale = True
            self.call_later(self._redraw_if_stale)

    def _redraw_if_stale(self) -> None:
        if self._is_stale:
            self.redraw()

    def redraw(self) -> None:
        for branch in self.session.in_view:
            for note in branch.output.notes:
                self.note(f"note: {note}")
        self._is_stale = False
        self._arrange()
        for panel in (self._heading, self.text_panel, *self.lists.values()):
            panel.redraw()
        status = self._status_text()
        if status != self._shown_status:
            may_wrap = max(status.cell_len, self._shown_status.cell_len) > self.size.width
            self._shown_status = status
            self._status.update(status, layout=may_wrap)

    def _arrange(self) -> None:
        """The distribution is shown unless another panel needs its room. The settings go beside the text."""
        width = self.app.size.width
        has_candidates = self.session.current.has_candidates
        if self._arranged_for == (self.mode, width, has_candidates):
            return
        self._arranged_for = self.mode, width, has_candidates
        shown = {self.mode, "step"} if width >= _WIDE or self.mode == "settings" else {self.mode}
        if width >= _WIDE and self.mode in ("step", "settings"):
            # While a setting turns, the distribution may be held after another text than the two models are given.
            has_models = self.session.pair and self.mode == "step"
            shown.add("models" if has_models else "search" if has_candidates else "tree")
        self.set_class(width >= _WIDE, "wide")
        self.text_panel.is_cramped = self.mode == "settings" and width < _WIDE
        self._status.set_class(self.mode == "settings", "tall")
        for name, panel in self.lists.items():
            panel.display = name in shown
            panel.is_active = name == self.mode
        hints = keymap.hints(self.mode, width, has_candidates=has_candidates, has_second_model=bool(self.session.pair))
        self._hints.update(key_hints(hints), layout=False)

    def _status_text(self) -> Text:
        status = Text(" · ").join(filter(None, [self.message, *(Text(inline(note)) for note in self.new_notes)]))
        if self.new_notes and status.cell_len > (room := (_STATUS_ROWS - 1) * self.size.width):
            status.truncate(max(room, 1), overflow="ellipsis")
            status.append(" Press ! to read all the notes.", "bold")
        if self.mode == "settings":
            return status or self.settings_panel.about
        return status or self.text_panel.colouring.legend(has_colour=not self.app.no_color)
