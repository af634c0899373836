"""Where the panels stand, and the two rows under them."""

from rich.text import Text
from textual.app import ComposeResult
from textual.containers import Container, Vertical
from textual.screen import Screen
from textual.widgets import Static

from decodecli.explorer import keymap
from decodecli.explorer.dialogs import key_line
from decodecli.explorer.panels.branches import BranchPanel
from decodecli.explorer.panels.heading import Heading
from decodecli.explorer.panels.keys import KeyPanel
from decodecli.explorer.panels.panel import Menu, Panel
from decodecli.explorer.panels.reader import Reader
from decodecli.explorer.panels.step import StepPanel
from decodecli.explorer.session import Session
from decodecli.render import parts
from decodecli.render.safe import inline

_WIDE = 140  # From this many columns on, the menus stand beside the text, two at a time.


class Layout(Screen[None]):
    def __init__(self, session: Session) -> None:
        super().__init__()
        self.session = session
        self.reader = Reader(session)
        self.step = StepPanel(session)
        self.keys = KeyPanel(session)
        self.menus: dict[str, Menu] = {"step": self.step, "branches": BranchPanel(session), "keys": self.keys}
        self.mode = "step"  # The menu that has the arrow keys.
        self.message = Text()
        self._status = Static(id="status")
        self._shown_status = Text()
        self._hints = Static(id="hints")
        self._said_notes: set[str] = set()
        self._is_stale = False

    def compose(self) -> ComposeResult:
        yield Heading(self.session)
        with Container(id="body"):
            yield self.reader
            yield Vertical(*self.menus.values(), id="menus")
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
        shown = {"step", "keys" if mode == "keys" else "branches"} if is_wide else {mode}
        for name, menu in self.menus.items():
            menu.display = name in shown
        self._hints.update(key_line(keymap.HINTS[mode] | keymap.ALWAYS), layout=False)
        self.redraw()

    def say(self, message: str | None, style: str = "") -> None:
        """It stays until the next key."""
        self.message = Text(inline(message or ""), style)
        self.redraw()

    def _redraw_soon(self) -> None:
        """Drawing takes time from the model's thread, so changes that come together are drawn once."""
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
        unsaid = [note for note in self.session.current.output.notes if note not in self._said_notes]
        if unsaid and not self.message:
            self._said_notes.add(unsaid[0])
            self.message = Text(inline(f"note: {unsaid[0]}"))
        status = self.message or self._legend()
        if status != self._shown_status:
            has_other_height = max(status.cell_len, self._shown_status.cell_len) > self.size.width
            self._shown_status = status
            self._status.update(status, layout=has_other_height)

    def _legend(self) -> Text:
        if self.app.no_color:
            return parts.facts(f"underlined: {self.reader.scale} {parts.SCALES[self.reader.scale].band_names[-1]}")
        return parts.colour_key(self.reader.scale)
