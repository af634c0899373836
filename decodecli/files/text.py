"""Opening the files and pipes that users hand us as text, however they were saved."""

import gzip
import io
import logging
import math
import os
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, TextIO

from decodecli.errors import DecodeError

log = logging.getLogger("decodecli")

STDIN = "-"
MAX_GUESSED = 64 << 20  # bytes; a larger file is read as a pipe is, so that it need not fit in memory

_MARKED = ("utf_32", "utf_16")
_PROMISED = (*_MARKED, "utf_8", "cp1252")  # in order of preference
_GZIP = b"\x1f\x8b"

_listeners: list[Callable[[str | Path], None]] = []


def name_of(location: str | Path) -> str:
    return "standard input" if location == STDIN else str(location)


def is_file(location: str | Path) -> bool:
    """Whether it is a regular file, as against a pipe. `Path.is_file` would raise on an overlong name."""
    return location != STDIN and os.path.isfile(location)  # noqa: PTH113


@contextmanager
def reporting_reads(listener: Callable[[str | Path], None]) -> Iterator[None]:
    """`listener` is told of each file before it is opened, and may refuse it by raising."""
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)


@contextmanager
def open_text(location: str | Path, *, guess: bool = True) -> Iterator[TextIO]:
    """Gzip is unpacked. Line endings stay as they are, as the csv module needs. Failures become `DecodeError`.

    Without `guess`, and in a pipe, the text is UTF-8 unless it has a byte-order mark.
    """
    for listener in _listeners:
        listener(location)
    name = name_of(location)
    try:
        with ExitStack() as stack:
            # This avoids `sys.stdin`, because Python aborts at exit if another thread is still reading that.
            source = io.FileIO(0, closefd=False) if location == STDIN else io.FileIO(location)
            raw: Any = stack.enter_context(io.BufferedReader(source))
            if raw.peek(2).startswith(_GZIP):
                raw = stack.enter_context(gzip.GzipFile(fileobj=raw))
            encoding = _file_encoding(raw, name) if guess and is_file(location) else _stream_encoding(raw)
            # Bad bytes become lone surrogates, which fail their own prompt and no other.
            codec = "utf_8_sig" if encoding == "utf_8" else encoding
            yield stack.enter_context(io.TextIOWrapper(raw, codec, errors="surrogateescape", newline=""))
    except (gzip.BadGzipFile, zlib.error, EOFError) as error:
        raise DecodeError(f"{name} is a damaged or incomplete gzip file ({error})", "fetch or pack it again") from None
    except OSError as error:
        raise DecodeError(f"cannot read {name}: {error.strerror}") from None
    except UnicodeError as error:
        raise DecodeError(f"cannot read {name}: {error}") from None


def read_small_file(path: Path, limit: int) -> str:
    if not is_file(path):
        raise DecodeError(f"cannot read {path}: no such file")
    if path.stat().st_size <= limit:
        with open_text(path) as file:
            text = file.read(limit + 1)
        if len(text) <= limit:
            return text
    raise DecodeError(f"{path} is larger than the limit of {limit:,} bytes")


def _file_encoding(raw: io.BufferedReader, name: str) -> str:
    content = raw.read(MAX_GUESSED + 1)
    raw.seek(0)
    if len(content) > MAX_GUESSED:
        return _stream_encoding(raw)
    encoding = _encoding(content, _PROMISED)
    has_zeros = b"\0" in content and encoding not in _MARKED
    if encoding is None or has_zeros:
        cause = ", since it holds NUL bytes" if has_zeros else ""
        cure = "save it as UTF-8 (a spreadsheet as CSV), or unpack it if it is an archive other than gzip"
        raise DecodeError(f"{name} is not text in a known encoding{cause}", cure)
    if encoding == "cp1252":
        log.warning("%s is not UTF-8; reading it as Windows-1252", name)
    return encoding


def _stream_encoding(raw: io.BufferedReader) -> str:
    return _encoding(raw.peek(4)[:4], _MARKED) or "utf_8"


def _encoding(content: bytes, allowed: Sequence[str]) -> str | None:
    """The first allowed encoding that fits. The library's ranking is not used, since a prompt may look like noise."""
    from charset_normalizer import from_bytes

    matches = from_bytes(content, cp_isolation=list(allowed), threshold=math.inf, preemptive_behaviour=False)
    fitting = {encoding for match in matches for encoding in match.could_be_from_charset}
    return next((encoding for encoding in allowed if encoding in fitting), None)
