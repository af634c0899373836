"""The one thread that uses the workbench, so that keys answer while the model works."""

import asyncio
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from time import monotonic
from typing import TypeVar

from decodecli import Output, Partial
from decodecli.workbench.partial import Watcher

T = TypeVar("T")

_FRAME_SECONDS = 1 / 30
_REST = 10  # Making the records of long outputs may take about one part in this many of the thread's time.


class Interrupted(Exception):
    """The work gave way to something newer."""


class Worker:
    def __init__(self) -> None:
        self.turn = asyncio.Lock()  # Held around `run`. Those who wait for it get it in order.
        self._thread = ThreadPoolExecutor(1, "decode")
        self._stop = threading.Event()

    def interrupt(self) -> None:
        """Whatever is running raises `Interrupted` after its present step."""
        self._stop.set()

    async def run(
        self, work: Callable[[Watcher], T], show: Callable[[list[Output]], None] | None = None, new_after: int = 0
    ) -> T:
        """Once a frame, `show` gets the unfinished outputs that are longer than `new_after`."""
        loop = asyncio.get_running_loop()
        stop = self._stop = threading.Event()
        due = 0.0

        def watch(partials: Iterator[Partial]) -> None:
            nonlocal due
            if stop.is_set():
                raise Interrupted
            started = monotonic()
            if show is None or started < due:
                return
            if outputs := [partial.output for partial in partials if partial.length > new_after]:
                loop.call_soon_threadsafe(show, outputs)
                due = started + max(_FRAME_SECONDS, _REST * (monotonic() - started))

        try:
            return await loop.run_in_executor(self._thread, work, watch)
        finally:
            stop.set()
