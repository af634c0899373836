"""Ends the explorer on a signal or when its terminal goes away, and keeps the unsaved branches."""

import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_POLL_SECONDS = 0.1
_GRACE_SECONDS = 3  # The app gets this long after a signal to restore the terminal.


class Watchdog:
    """Watches from a thread, because Textual's event loop blocks for good once it cannot write to the terminal."""

    def __init__(self, ask_to_exit: Callable[[int], object], rescue: Callable[[], Path | None]) -> None:
        """`ask_to_exit` takes an exit status, and must be thread-safe. `rescue` saves whatever is unsaved."""
        self._ask_to_exit = ask_to_exit
        self._rescue = rescue
        self._rescued: list[Path | None] = []
        self._lock = threading.Lock()
        self._signal = 0

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        before = {number: signal.signal(number, self._on_signal) for number in _SIGNALS}
        ended = threading.Event()
        threading.Thread(target=self._watch, args=[ended], daemon=True).start()
        try:
            yield
        finally:
            ended.set()
            for number, handler in before.items():
                signal.signal(number, handler)

    def rescue(self) -> Path | None:
        """Save the unsaved branches only once, whichever thread asks first. Returns their file, if there is one."""
        with self._lock:
            if not self._rescued:
                self._rescued.append(self._rescue())
            return self._rescued[0]

    def _on_signal(self, number: int, frame: object) -> None:
        self._signal = self._signal or number

    def _watch(self, ended: threading.Event) -> None:
        # A terminal that has hung up no longer counts as one. A process outside its session gets no SIGHUP for it.
        while not self._signal and os.isatty(0):
            if ended.wait(_POLL_SECONDS):
                return
        status = 128 + (self._signal or signal.SIGHUP)
        if os.isatty(0):
            with contextlib.suppress(RuntimeError):  # The app's event loop may have closed already.
                self._ask_to_exit(status)
            if ended.wait(_GRACE_SECONDS):
                return
        try:
            self.rescue()
        finally:
            os._exit(status)
