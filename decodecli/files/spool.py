"""A list of values that spills to a temporary file when it grows large."""

import pickle
import tempfile
import weakref
from collections.abc import Iterator
from typing import Generic, TypeVar

from decodecli.errors import RunError

T = TypeVar("T")

_IN_MEMORY = 16 << 20  # A spool of more bytes moves to disk.


class Spool(Generic[T]):
    """Add all the values first. Any number of iterators can then read them, even at the same time."""

    def __init__(self, what: str) -> None:
        """`what` names the values in error messages."""
        self.end = 0  # The byte offset of the next value.
        self._what = what
        self._file = tempfile.SpooledTemporaryFile(_IN_MEMORY)  # noqa: SIM115 - The file closes with the spool.
        self._count = 0
        weakref.finalize(self, self._file.close)

    def add(self, value: T) -> None:
        try:
            pickle.dump(value, self._file)
            self._file.flush()
        except OSError as error:
            cause = f"cannot keep a copy of {self._what}: {error.strerror}"
            raise RunError(cause, "free some disk space", "set TMPDIR") from None
        self.end = self._file.tell()
        self._count += 1

    def between(self, start: int, end: int) -> Iterator[T]:
        """The values between two byte offsets, which are earlier values of `self.end`."""
        while start < end:
            self._file.seek(start)
            value = pickle.load(self._file)
            start = self._file.tell()
            yield value

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[T]:
        return self.between(0, self.end)
