"""Handling of Ctrl-C and SIGTERM. A command stops promptly, and keeps the outputs that are finished."""

import signal
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from typing import TypeVar

from decodecli import Call

T = TypeVar("T")


class Terminated(KeyboardInterrupt):
    """Raised on SIGTERM. It is handled like Ctrl-C, except for the exit status."""


class _Hold:
    """While `active`, a signal is stored in `pending` instead of being raised, so that it cannot tear a write."""

    active = False
    pending: KeyboardInterrupt | None = None


def install_handlers() -> None:
    signal.signal(signal.SIGINT, _interrupt)
    signal.signal(signal.SIGTERM, _interrupt)


@contextmanager
def kept_handlers() -> Iterator[None]:
    """Restore our signal handlers after a library, such as Ray, has installed its own."""
    before = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    yield
    for number, handler in before.items():
        signal.signal(number, handler)


def _interrupt(number: int, frame: object) -> None:
    interruption = Terminated() if number == signal.SIGTERM else KeyboardInterrupt()
    if not _Hold.active or _Hold.pending:  # A second signal does not wait, in case the write is stuck.
        raise interruption
    _Hold.pending = interruption


def uninterrupted(outputs: Generator[T]) -> Generator[T]:
    """Yield the outputs, and delay any signal that arrives while the caller is writing one.

    After a signal, the outputs that had finished and were only waiting for their turn are still yielded.
    """
    try:
        while True:
            interruption = _Hold.pending
            _Hold.pending = None
            _Hold.active = False
            output = outputs.throw(interruption) if interruption else next(outputs)
            _Hold.active = True
            yield output
    except StopIteration:
        pass
    except KeyboardInterrupt:
        _Hold.active = True
        yield from outputs.poll() if isinstance(outputs, Call) else ()
        raise
    finally:
        _Hold.active = False
        _Hold.pending = None
        outputs.close()
