"""The Textual application, which starts the background work and shows log messages."""

import logging
from collections.abc import Iterable
from typing import ClassVar

from textual.app import App
from textual.binding import Binding, BindingType

from decodecli.errors import log
from decodecli.explorer.saving import Saver
from decodecli.explorer.screen import MainScreen
from decodecli.explorer.session import Session


class Explorer(App[None]):
    """The return code is 0 only if the user chose to quit."""

    CSS_PATH = "explorer.tcss"
    ENABLE_COMMAND_PALETTE = False
    BINDINGS: ClassVar[list[BindingType]] = [Binding("ctrl+q", "confirm_quit", priority=True)]

    def __init__(self, session: Session, saver: Saver, notes: Iterable[str] = ()) -> None:
        """`notes` came before the screen opened."""
        super().__init__(ansi_color=True)
        self.theme = "ansi-dark"  # This theme uses the terminal's own colours, whether they are light or dark.
        self.session = session
        self.main = MainScreen(session, saver, notes)
        self._notes = _NoteHandler(self.main)

    def get_default_screen(self) -> MainScreen:
        return self.main

    def on_mount(self) -> None:
        log.addHandler(self._notes)
        self.run_worker(self.session.run())

    def on_unmount(self) -> None:
        log.removeHandler(self._notes)

    def exit_soon(self, status: int) -> None:
        """Any thread may call this."""
        self.call_later(self.exit, None, status)

    async def action_confirm_quit(self) -> None:
        if self.screen is self.main:
            await self.main.action_confirm_quit()


class _NoteHandler(logging.Handler):
    """Shows log messages in the status line. They may come from the engine thread, and `call_later` is thread-safe."""

    def __init__(self, screen: MainScreen) -> None:
        super().__init__()
        self._screen = screen

    def emit(self, record: logging.LogRecord) -> None:
        self._screen.call_later(self._screen.note, f"note: {record.getMessage()}")
