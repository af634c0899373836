"""Runs a workbench on a thread of its own, so that an asyncio program stays responsive while the model works."""

import contextlib
import queue
import threading
from collections.abc import AsyncGenerator, Callable, Generator
from dataclasses import dataclass
from typing import Any, Self, TypeVar

from decodecli.errors import RunError
from decodecli.workbench.workbench import Workbench

T = TypeVar("T")

_END = object()


@dataclass(eq=False)
class _Work:
    steps: Generator[Any]
    send: Callable[[object], None]  # This passes an update, an exception or `_END` to the event loop.
    cancelled: bool = False


class EngineThread:
    """The only thread that uses its workbench. All the work that it is given shares one batch.

    Use it as a context manager, which starts the thread and stops it again.
    """

    def __init__(self, bench: Workbench) -> None:
        self.bench = bench
        self._incoming: queue.SimpleQueue[_Work | None] = queue.SimpleQueue()  # None asks the thread to stop.
        self._thread = threading.Thread(target=self._run, name="decode")
        self._is_open = False

    def __enter__(self) -> Self:
        self._is_open = True
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._is_open = False
        self._incoming.put(None)
        self._thread.join()

    async def stream(self, steps: Generator[T | None]) -> AsyncGenerator[T]:
        """Run a generator on the thread, and yield each of its values that is not None.

        The generator is resumed once for each step of the engine, so it should poll its calls and then yield.
        Its exceptions are raised here. Closing this stream, or cancelling the task that reads it, closes the generator.
        """
        import asyncio  # The commands that do not need asyncio start faster without it.

        if not self._is_open:
            raise RunError("the engine thread is not running")
        loop = asyncio.get_running_loop()
        updates: asyncio.Queue[Any] = asyncio.Queue()

        def send(update: object) -> None:
            with contextlib.suppress(RuntimeError):  # The event loop may have closed.
                loop.call_soon_threadsafe(updates.put_nowait, update)

        work = _Work(steps, send)
        self._incoming.put(work)
        try:
            while (update := await updates.get()) is not _END:
                if isinstance(update, Exception):
                    raise update
                yield update
        finally:
            work.cancelled = True

    async def call(self, function: Callable[[], T]) -> T:
        """Run a short function on the thread, between two steps of the engine, and return its result."""

        def once() -> Generator[list[T]]:
            yield [function()]

        async with contextlib.aclosing(self.stream(once())) as results:
            return (await anext(results))[0]

    def _run(self) -> None:
        active: list[_Work] = []
        while True:
            while not active or not self._incoming.empty():
                work = self._incoming.get()
                if work is None:
                    _end_all(active, RunError("the engine thread was stopped"))
                    return
                active.append(work)
            active = [work for work in active if _advance(work)]
            try:
                self.bench.step()
            except BaseException as error:  # Nobody can tell whose fault this is, and the thread must outlive it.
                _end_all(active, error)
                active = []


def _advance(work: _Work) -> bool:
    """Resume the work once. Returns whether it continues."""
    try:
        if work.cancelled:
            work.steps.close()
        update = next(work.steps, _END)
    except BaseException as error:
        _end_all([work], error)
        return False
    if update is not None:
        work.send(update)
    return update is not _END


def _end_all(active: list[_Work], error: BaseException) -> None:
    for work in active:
        with contextlib.suppress(Exception):
            work.steps.close()
        # A plug-in's SystemExit would end the whole event loop, so it is passed on as an ordinary exception.
        work.send(error if isinstance(error, Exception) else RuntimeError(f"the work raised {error!r}"))
