"""Where results go: standard output, or a file that is never overwritten unasked."""

import contextlib
import fcntl
import io
import os
import sys
from pathlib import Path
from types import TracebackType

from rich.console import Console

from decodecli.cli.signals import check_reader
from decodecli.cli.terminal import make_console, say
from decodecli.errors import DecodeError, RunError
from decodecli.render.safe import visible

_ENDINGS = {
    ".json": "json",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".csv": "csv",
    ".txt": "text",
    ".html": "html",
    ".htm": "html",
}


class Destination:
    """Opened before the model loads, so that a bad path costs nothing; changed only by the first write."""

    def __init__(self, path: Path | None, *, overwrite: bool = False, resume: bool = False) -> None:
        self.path = None if str(path) == "-" else path
        self.is_terminal = self.path is None and sys.stdout.isatty()
        self._file: io.FileIO | None = None
        self._created = self._stale = False
        self._size = 0  # of what is whole in the file
        if self.path:
            self._open(self.path, overwrite or resume)

    def __enter__(self) -> "Destination":
        return self

    def __exit__(self, kind: object, error: object, trace: TracebackType | None) -> None:
        if self._file and self.path:
            if self._created and not self._size:
                self.path.unlink(missing_ok=True)
            self._file.close()

    def choose_format(self, asked: str, piped: str, *, tree: bool = False) -> str:
        usual = "table" if self.is_terminal or tree else piped
        chosen = asked if asked != "auto" else _ENDINGS.get(self.path.suffix.lower(), usual) if self.path else usual
        if asked == "auto" and self.path and self.path.suffix and self.path.suffix.lower() not in _ENDINGS:
            say(f"{self.path.suffix} names no format, so {self.path} gets {chosen}; see --format")
        if tree and chosen not in ("table", "text"):
            raise DecodeError(f"--tree is a drawing, which {chosen} cannot hold; remove it, or use --format table")
        return "table" if tree else chosen

    def console(self) -> Console:
        return make_console(self if self.path else sys.stdout)

    def keep(self, size: int) -> None:
        """Go on after the file's first `size` bytes."""
        assert self._file is not None
        self._file.truncate(size)
        self._size, self._stale = size, False

    def check_reader(self) -> None:
        if not self.path:
            with contextlib.suppress(io.UnsupportedOperation):
                check_reader(sys.stdout.fileno())

    def write(self, text: str) -> None:
        """Always UTF-8, whatever the locale. A write that fails leaves no torn piece in a file."""
        shown = visible(text.replace("\r\n", "\n")) if self.is_terminal else text
        self.write_bytes(shown.encode(errors="backslashreplace"))

    def write_bytes(self, data: bytes) -> None:
        try:
            if self._file is None:
                sys.stdout.buffer.write(data)
                sys.stdout.buffer.flush()
            else:
                self._append(self._file, data)
        except BrokenPipeError:
            raise
        except OSError as error:
            where = self.path or "standard output"
            raise RunError(f"cannot write to {where}: {error.strerror}; what was written before is intact") from None

    def flush(self) -> None:
        """For rich, which takes this object for a file. Writes are never buffered."""

    def _open(self, path: Path, may_exist: bool) -> None:
        try:
            self._created = not path.exists()
            file = io.FileIO(path, "a")
        except OSError as error:
            raise DecodeError(f"cannot write to {path}: {error.strerror}") from None
        with contextlib.ExitStack() as unless_refused:
            unless_refused.enter_context(file)
            if path.is_file() and not _lock(file):
                raise DecodeError(f"another process is writing to {path}; wait for it, or choose another file")
            self._stale = path.is_file() and path.stat().st_size > 0
            if self._stale and not may_exist:
                resume = ", or --resume to finish it" * (_ENDINGS.get(path.suffix) == "jsonl")
                raise DecodeError(f"{path} exists; pass --overwrite to replace it{resume}")
            unless_refused.pop_all()
        self._file = file

    def _append(self, file: io.FileIO, data: bytes) -> None:
        if self._stale:
            file.truncate(0)
            self._stale = False
        try:
            rest = memoryview(data)
            while rest:
                rest = rest[os.write(file.fileno(), rest) :]
        except OSError:
            with contextlib.suppress(OSError):
                file.truncate(self._size)
            raise
        self._size += len(data)


def _lock(file: io.FileIO) -> bool:
    """False if another process holds it. The system lets go when a process dies, however it dies."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return not isinstance(error, BlockingIOError)  # some network file systems have no locks
    return True
