"""Finding users' files, and opening files and pipes as text whatever their encoding."""

import gzip
import io
import math
import os
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from decodecli.errors import InputError, log
from decodecli.files.expansion import GZIP_BYTES, GZIP_LINES

STDIN = "-"
MAX_GUESSED = 64 << 20  # Guessing an encoding loads the whole file, so a file of more bytes is treated like a pipe.

_BOM_ENCODINGS = ("utf_32", "utf_16")
_ENCODINGS = (*_BOM_ENCODINGS, "utf_8", "cp1252")  # Earlier encodings are preferred.
_GZIP = b"\x1f\x8b"
_CHUNK = 1 << 16  # The limits on expansion are checked after this many bytes.

_listeners: list[Callable[[str | Path], None]] = []


def name_of(location: str | Path) -> str:
    return "standard input" if location == STDIN else str(location)


def is_file(location: str | Path) -> bool:
    """Whether the location is a regular file, rather than a pipe or a folder."""
    return location != STDIN and os.path.isfile(location)  # noqa: PTH113 - Path raises on an overlong name.


def files_in(folder: Path) -> Iterator[Path]:
    """Every file at any depth that is not hidden, in an order that is the same on every machine."""
    try:
        for path in sorted(folder.iterdir()):
            if path.name.startswith("."):
                continue
            if not path.is_dir():
                yield path
            elif not folder.resolve().is_relative_to(path.resolve()):  # A link to an ancestor would recurse forever.
                yield from files_in(path)
    except OSError as error:
        raise InputError(f"cannot read {folder}: {error.strerror}") from None


@contextmanager
def reporting_reads(listener: Callable[[str | Path], None]) -> Iterator[None]:
    """Call `listener` with each file before it is opened. The listener can refuse a file by raising."""
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)


@contextmanager
def open_text(location: str | Path, *, guess: bool = True) -> Iterator[TextIO]:
    """Open a file or pipe, decompressing gzip. Line endings are left as they are, because the csv module needs them.

    In a pipe, or when `guess` is false, the text is taken as UTF-8 unless it has a byte-order mark.
    """
    for listener in _listeners:
        listener(location)
    name = name_of(location)
    try:
        guessed = _file_encoding(location) if guess and is_file(location) else None
        with _open_bytes(location) as raw:
            encoding = guessed or _stream_encoding(raw)
            codec = "utf_8_sig" if encoding == "utf_8" else encoding
            # Invalid bytes become lone surrogates, so that only the prompt that contains them fails.
            with io.TextIOWrapper(raw, codec, errors="surrogateescape", newline="") as file:
                yield file
    except (gzip.BadGzipFile, zlib.error, EOFError) as error:
        raise InputError(f"{name} is a damaged or incomplete gzip file ({error})", "get a new copy") from None
    except OSError as error:
        raise InputError(f"cannot read {name}: {error.strerror}") from None
    except UnicodeError as error:
        raise InputError(f"cannot read {name}: {error}") from None


def read_small_file(path: Path, limit: int) -> str:
    if not is_file(path):
        raise InputError(f"cannot read {path}: no such file")
    if path.stat().st_size <= limit:
        with open_text(path) as file:
            text = file.read(limit + 1)
        if len(text) <= limit:
            return text
    raise InputError(f"{path} is larger than the limit of {limit:,} bytes")


def _open_bytes(location: str | Path) -> "io.BufferedReader[Any]":
    # Python aborts at exit if a thread is still reading `sys.stdin`, so the descriptor is opened directly.
    raw = io.BufferedReader(_CountingFile(0, closefd=False) if location == STDIN else _CountingFile(location))
    return io.BufferedReader(_Gunzipped(raw, name_of(location))) if raw.peek(2).startswith(_GZIP) else raw


class _CountingFile(io.FileIO):
    """Counts the bytes that are read, since a pipe has no position."""

    count = 0

    def readinto(self, buffer: Any) -> int:
        size = super().readinto(buffer) or 0
        self.count += size
        return size


class _Gunzipped(io.RawIOBase):
    """Decompresses a stream, and refuses it as soon as it has expanded past a limit."""

    def __init__(self, source: "io.BufferedReader[_CountingFile]", name: str) -> None:
        self._source = source
        self._name = name
        self._gzip = gzip.GzipFile(fileobj=source)
        self._bytes = 0
        self._lines = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._gzip.read1(min(len(buffer), _CHUNK))
        self._bytes += len(data)
        self._lines += max(data.count(b"\n"), data.count(b"\r"))
        for limit, amount in ((GZIP_BYTES, self._bytes), (GZIP_LINES, self._lines)):
            limit.check(amount, self._source.raw.count, self._name, "decompress it first")
        buffer[: len(data)] = data
        return len(data)

    def close(self) -> None:
        self._source.close()
        super().close()


def _file_encoding(path: str | Path) -> str | None:
    """The file's encoding, or None if the file is too large for a guess."""
    name = name_of(path)
    with _open_bytes(path) as raw:
        content = raw.read(MAX_GUESSED + 1)
    if len(content) > MAX_GUESSED:
        return None
    encoding = _detect_encoding(content, _ENCODINGS)
    has_zeros = b"\0" in content and encoding not in _BOM_ENCODINGS
    if encoding is None or has_zeros:
        reason = ", since it holds NUL bytes" if has_zeros else ""
        fixes = "save it as UTF-8 (a spreadsheet as CSV)", "unpack it if it is an archive other than gzip"
        raise InputError(f"{name} is not text in a known encoding{reason}", *fixes)
    if encoding == "cp1252":
        log.warning("%s is not UTF-8; reading it as Windows-1252", name)
    return encoding


def _stream_encoding(raw: io.BufferedReader) -> str:
    return _detect_encoding(raw.peek(4)[:4], _BOM_ENCODINGS) or "utf_8"


def _detect_encoding(content: bytes, allowed: Sequence[str]) -> str | None:
    """The first allowed encoding that fits. The library's ranking is not used, since a prompt may look like noise."""
    from charset_normalizer import from_bytes

    matches = from_bytes(content, cp_isolation=list(allowed), threshold=math.inf, preemptive_behaviour=False)
    fitting = {encoding for match in matches for encoding in match.could_be_from_charset}
    return next((encoding for encoding in allowed if encoding in fitting), None)
