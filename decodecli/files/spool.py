"""A private copy of more values than memory should hold."""

import pickle
import tempfile
import weakref
from collections.abc import Iterator
from typing import Generic, TypeVar

from decodecli.errors import RunError

T = TypeVar("T")

_IN_MEMORY = 16 << 20  # In bytes. More goes to a temporary file that has no name.


class Spool(Generic[T]):
    """Filled once, and then read any number of times, also in turn."""

    def __init__(self, what: str) -> None:
        """`what` names the values in a message."""
        self.end = 0  # The place where the next value goes.
        self._what = what
        self._file = tempfile.SpooledTemporaryFile(_IN_MEMORY)  # noqa: SIM115 - it lives as long as the spool
        self._count = 0
        weakref.finalize(self, self._file.close)

    def add(self, value: T) -> None:
        try:
            pickle.dump(value, self._file)
            self._file.flush()
        except OSError as error:
            raise RunError(
                f"cannot keep a copy of {self._what}: {error.strerror}", "make room, or set TMPDIR"
            ) from None
        self.end = self._file.tell()
        self._count += 1

    def between(self, start: int, end: int) -> Iterator[T]:
        while start < end:
            self._file.seek(start)
            value = pickle.load(self._file)
            start = self._file.tell()
            yield value

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[T]:
        return self.between(0, self.end)
