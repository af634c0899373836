"""Arranges the panels, with the status line and the key hints under them."""

from rich.text import Text
from textual.app import ComposeResult
from textual.containers import Container, Vertical
from textual.screen import Screen
from textual.widgets import Static

from decodecli.explorer import keymap
from decodecli.explorer.dialogs import key_hints
from decodecli.explorer.panels.heading import Heading
from decodecli.explorer.panels.panel import Panel
from decodecli.explorer.panels.settings import SettingsPanel
from decodecli.explorer.panels.step import StepPanel
from decodecli.explorer.panels.text import TextPanel
from decodecli.explorer.panels.tree import TreePanel
from decodecli.explorer.session import Session
from decodecli.render import parts
from decodecli.render.safe import inline

_WIDE = 140  # From this many columns on, two list panels are shown beside the text.


class Layout(Screen[None]):
    def __init__(self, session: Session) -> None:
        super().__init__()
        self.session = session
        self.text_panel = TextPanel(session)
        self.step_panel = StepPanel(session)
        self.settings_panel = SettingsPanel(session)
        self.lists = {"step": self.step_panel, "tree": TreePanel(session), "settings": self.settings_panel}
        self.mode = "step"  # The list panel that has the arrow keys.
        self.message = Text()
        self._status = Static(id="status")
        self._shown_status = Text()
        self._hints = Static(id="hints")
        self._shown_notes: set[str] = set()
        self._is_stale = False

    def compose(self) -> ComposeResult:
        yield Heading(self.session)
        with Container(id="body"):
            yield self.text_panel
            yield Vertical(*self.lists.values(), id="lists")
        yield self._status
        yield self._hints

    def on_mount(self) -> None:
        self.session.on_change = self._redraw_soon
        self.switch_to(self.mode)

    def on_resize(self) -> None:
        self.switch_to(self.mode)

    def switch_to(self, mode: str) -> None:
        self.mode = mode
        is_wide = self.app.size.width >= _WIDE
        self.set_class(is_wide, "wide")
        shown = {"step", "settings" if mode == "settings" else "tree"} if is_wide else {mode}
        for name, panel in self.lists.items():
            panel.display = name in shown
        self._hints.update(key_hints(keymap.HINTS[mode] | keymap.COMMON_HINTS), layout=False)
        self.redraw()

    def say(self, message: str | None, style: str = "") -> None:
        """Show a message in the status line until the next key is pressed."""
        self.message = Text(inline(message or ""), style)
        self.redraw()

    def _redraw_soon(self) -> None:
        """Draw once for changes that arrive together, because drawing competes with the engine thread for the GIL."""
        if not self._is_stale:
            self._is_stale = True
            self.call_later(self._redraw_if_stale)

    def _redraw_if_stale(self) -> None:
        if self._is_stale:
            self.redraw()

    def redraw(self) -> None:
        self._is_stale = False
        for panel in self.query(Panel):
            panel.redraw()
        new_notes = [note for note in self.session.current.output.notes if note not in self._shown_notes]
        if new_notes and not self.message:
            self._shown_notes.add(new_notes[0])
            self.message = Text(inline(f"note: {new_notes[0]}"))
        status = self.message or self._legend()
        if status != self._shown_status:
            may_wrap = max(status.cell_len, self._shown_status.cell_len) > self.size.width
            self._shown_status = status
            self._status.update(status, layout=may_wrap)

    def _legend(self) -> Text:
        scale = self.text_panel.scale
        if self.app.no_color:
            return parts.facts(f"underlined: {scale} {parts.SCALES[scale].band_names[-1]}")
        return parts.colour_key(scale)
