"""Ctrl-C, SIGTERM and a closed pipe: stop soon, and keep what is finished."""

import select
import signal
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from typing import TypeVar

T = TypeVar("T")


class Terminated(KeyboardInterrupt):
    """SIGTERM. It unwinds as Ctrl-C does, and differs only in its exit status."""


class _Hold:
    """While a write is under way, a signal waits here."""

    active = False
    pending: KeyboardInterrupt | None = None


def install_handlers() -> None:
    signal.signal(signal.SIGINT, _interrupt)
    signal.signal(signal.SIGTERM, _interrupt)


@contextmanager
def kept_handlers() -> Iterator[None]:
    """For a library that installs its own."""
    before = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    yield
    for number, handler in before.items():
        signal.signal(number, handler)


def _interrupt(number: int, frame: object) -> None:
    interruption = Terminated() if number == signal.SIGTERM else KeyboardInterrupt()
    if not _Hold.active or _Hold.pending:  # A second signal does not wait, in case the write is stuck.
        raise interruption
    _Hold.pending = interruption


def pump(items: Generator[T], write: Callable[[T], None]) -> None:
    """Write every item. A signal never tears a write: it is handed to the generator, which may still yield."""
    try:
        while True:
            interruption = _Hold.pending
            _Hold.pending = None
            _Hold.active = False
            item = items.throw(interruption) if interruption else next(items)
            _Hold.active = True
            write(item)
    except StopIteration:
        pass
    finally:
        _Hold.active = False
        _Hold.pending = None
        items.close()


def check_reader(descriptor: int) -> None:
    """Notice a closed pipe now, not at the next write, which may be minutes away."""
    if hasattr(select, "poll"):
        poller = select.poll()
        poller.register(descriptor, 0)
        if any(events & (select.POLLERR | select.POLLHUP) for _, events in poller.poll(0)):
            raise BrokenPipeError
