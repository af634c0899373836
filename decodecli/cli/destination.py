"""The destination of a command's results: standard output, or a file, which is overwritten only on request."""

import contextlib
import fcntl
import io
import os
import select
import sys
from collections.abc import Mapping
from pathlib import Path

from rich.console import Console

from decodecli.cli import guard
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

# What to tell the user about a file of each format after a write has failed.
_LEFT_AFTER_FAILURE = {
    "jsonl": "it ends with its last whole record",
    "json": "it is not valid JSON until a closing ] is added; the records in it are whole",
    "csv": "it ends with its last whole row",
    "text": "it ends with its last whole line",
}


def format_by_suffix(path: Path | None, formats: Mapping[str, str], refusal: str) -> str:
    """The format that the file's suffix names, or a table if it has none. `refusal` starts the error for any other."""
    if path is None or not path.suffix:
        return "table"
    if path.suffix.lower() not in formats:
        raise DecodeError(f"{refusal} {path.suffix}", f"use {', '.join(formats)}", "pass --format")
    return formats[path.suffix.lower()]


class Destination:
    """A file is opened before the model loads, so that a bad path fails early. The first write changes it."""

    def __init__(self, path: Path | None, *, overwrite: bool = False, resume: bool | None = None) -> None:
        """`resume` is None for a command that has no such option."""
        self._can_resume = resume is not None
        self.path = None if str(path) == "-" else path
        self.is_terminal = self.path is None and sys.stdout.isatty()
        self._file: io.FileIO | None = None
        self._format = ""
        self._created = False
        self._holds_old_content = False
        self._size = 0  # The bytes written by the writes that succeeded.
        if self.path:
            guard.claim(self.path)
            self._open(self.path, may_exist=overwrite or bool(resume))
        else:
            with contextlib.suppress(io.UnsupportedOperation):
                guard.check_redirection(sys.stdout.fileno())

    def __enter__(self) -> "Destination":
        return self

    def __exit__(self, *_: object) -> None:
        if self._file and self.path:
            if self._created and not self._size:
                self.path.unlink(missing_ok=True)
            self._file.close()
            guard.release(self.path)

    def choose_format(self, asked: str, piped: str, *, tree: bool = False) -> str:
        """The format asked for, or else the one that the file's ending names. Otherwise a table, or `piped`."""
        chosen = asked
        if asked == "auto":
            chosen = self._format_by_ending("table" if self.is_terminal or tree else piped)
        if tree and chosen not in ("table", "text"):
            raise DecodeError(f"--tree is a drawing, which {chosen} cannot hold", "remove it, or use --format table")
        self._format = "table" if tree else chosen
        return self._format

    def console(self) -> Console:
        return make_console(self if self.path else sys.stdout)

    def keep(self, size: int) -> None:
        """Keep the file's first `size` bytes, and write after them, starting on a new line."""
        assert self._file is not None and self.path is not None
        self._file.truncate(size)
        self._size = size
        self._holds_old_content = False
        with self.path.open("rb") as kept:
            kept.seek(max(size - 1, 0))
            if kept.read(1) not in (b"", b"\n"):
                self.write_bytes(b"\n")

    def check_reader(self) -> None:
        """Raise `BrokenPipeError` if the pipe's reader has gone. The next write might be minutes away."""
        if self.path or not hasattr(select, "poll"):
            return
        with contextlib.suppress(io.UnsupportedOperation):
            poller = select.poll()
            poller.register(sys.stdout.fileno(), 0)
            if any(events & (select.POLLERR | select.POLLHUP) for _, events in poller.poll(0)):
                raise BrokenPipeError

    def write(self, text: str) -> None:
        """Write text as UTF-8, whatever the locale."""
        if self.is_terminal:
            text = visible(text.replace("\r\n", "\n"))
        self.write_bytes(text.encode(errors="backslashreplace"))

    def write_bytes(self, data: bytes) -> None:
        """If the write fails, no part of `data` is left in a file."""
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
            raise RunError(f"cannot write to {where}: {error.strerror}; {self._what_is_left()}") from None

    def flush(self) -> None:
        """rich needs this method on a file. It does nothing, since writes are never buffered."""

    def _format_by_ending(self, usual: str) -> str:
        if self.path is None or not self.path.suffix:
            return usual
        if named := _ENDINGS.get(self.path.suffix.lower()):
            return named
        say(f"{self.path.suffix} names no format, so {self.path} gets {usual}; see --format")
        return usual

    def _what_is_left(self) -> str:
        if self.path is None or not self.path.is_file():
            return "the output is incomplete, and may end within a line"
        if not self._size:
            return "nothing was saved"
        return _LEFT_AFTER_FAILURE.get(self._format, "the file is incomplete")

    def _open(self, path: Path, *, may_exist: bool) -> None:
        try:
            self._created = not path.exists()
            file = io.FileIO(path, "a")
        except OSError as error:
            raise DecodeError(f"cannot write to {path}: {error.strerror}") from None
        with contextlib.ExitStack() as unless_refused:
            unless_refused.enter_context(file)
            if path.is_file() and not _lock(file):
                raise DecodeError(f"another process is writing to {path}", "wait for it, or choose another file")
            self._holds_old_content = path.is_file() and path.stat().st_size > 0
            if self._holds_old_content and not may_exist:
                fix = "pass --overwrite to replace it"
                if self._can_resume and _ENDINGS.get(path.suffix) == "jsonl":
                    fix += ", or --resume to finish it"
                raise DecodeError(f"{path} exists", fix)
            unless_refused.pop_all()
        self._file = file

    def _append(self, file: io.FileIO, data: bytes) -> None:
        if self._holds_old_content:
            file.truncate(0)
            self._holds_old_content = False
        try:
            rest = memoryview(data)
            while rest:
                written = os.write(file.fileno(), rest)
                rest = rest[written:]
        except OSError:
            with contextlib.suppress(OSError):
                file.truncate(self._size)
            raise
        self._size += len(data)


def _lock(file: io.FileIO) -> bool:
    """Lock the file, or return False if another process has. The system releases the lock when a process dies."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return not isinstance(error, BlockingIOError)  # Some network file systems have no locks.
    return True
