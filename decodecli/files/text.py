"""Reading the text files that users hand us, however their editor or spreadsheet saved them."""

import codecs
import logging
import os
from pathlib import Path
from typing import BinaryIO, TextIO

from decodecli.errors import DecodeError

log = logging.getLogger("decodecli")

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
_CHUNK = 1 << 20


def marked_encoding(start: bytes) -> str | None:
    return next((encoding for mark, encoding in _MARKS.items() if start.startswith(mark)), None)


def encoding_of(path: Path) -> str:
    """A byte-order mark's encoding, else UTF-8, else Windows-1252 with a warning."""
    try:
        with path.open("rb") as file:
            marked = marked_encoding(file.read(4))
            for encoding in [marked] if marked else ["utf-8", "cp1252"]:
                if _is_text(file, encoding):
                    if encoding == "cp1252":
                        log.warning("%s is not UTF-8; reading it as Windows-1252", path)
                    return encoding
    except OSError as error:
        raise DecodeError(f"cannot read {path}: {error.strerror}") from None
    raise DecodeError(f"{path} is not text in a known encoding; save it as UTF-8")


def open_text(path: Path, encoding: str | None = None) -> TextIO:
    """Line endings are left as they are, as the csv module needs."""
    return path.open(encoding=encoding or encoding_of(path), newline="")


def read_small_file(path: Path, limit: int) -> str:
    if not os.path.isfile(path):  # noqa: PTH113 - Path raises on overlong names
        raise DecodeError(f"cannot read {path}: no such file")
    if path.stat().st_size > limit:
        raise DecodeError(f"{path} is larger than the limit of {limit:,} bytes")
    with open_text(path) as file:
        return file.read()


def _is_text(file: BinaryIO, encoding: str) -> bool:
    file.seek(0)
    try:
        return not any("\0" in text for text in codecs.iterdecode(iter(lambda: file.read(_CHUNK), b""), encoding))
    except UnicodeError:
        return False
