"""The application: its look, its start, and the ways in which it may end."""

import asyncio
import logging
import signal
from collections.abc import Callable
from typing import ClassVar

from textual.app import App
from textual.binding import Binding, BindingType

from decodecli.explorer.changes import Changes
from decodecli.explorer.keeping import Keeper
from decodecli.explorer.screen import MainScreen
from decodecli.explorer.session import Session


class Explorer(App[None]):
    """Its return code is 0 only if the person chose to leave."""

    CSS_PATH = "explorer.tcss"
    ENABLE_COMMAND_PALETTE = False
    BINDINGS: ClassVar[list[BindingType]] = [Binding("ctrl+q", "leave", priority=True)]

    def __init__(self, session: Session, keeper: Keeper, seed: int) -> None:
        super().__init__(ansi_color=True)
        self.theme = "ansi-dark"  # It takes the terminal's own text and background, whether light or dark.
        self.session = session
        self.main = MainScreen(session, Changes(session, seed), keeper)
        self._notes = _Notes(self._say_from_any_thread)

    def get_default_screen(self) -> MainScreen:
        return self.main

    def on_mount(self) -> None:
        self._events = asyncio.get_running_loop()
        logging.getLogger("decodecli").addHandler(self._notes)
        if not self.is_headless:
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
                self._events.add_signal_handler(number, self.exit, None, 128 + number)
        self.run_worker(self.session.keep_up())

    def on_unmount(self) -> None:
        logging.getLogger("decodecli").removeHandler(self._notes)

    async def action_leave(self) -> None:
        if self.screen is self.main:
            await self.main.action_leave()

    def _say_from_any_thread(self, message: str) -> None:
        self._events.call_soon_threadsafe(self.call_later, self.main.say, f"note: {message}")


class _Notes(logging.Handler):
    def __init__(self, say: Callable[[str], None]) -> None:
        super().__init__()
        self._say = say

    def emit(self, record: logging.LogRecord) -> None:
        self._say(record.getMessage())
