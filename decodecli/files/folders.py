"""The files in a folder."""

from collections.abc import Iterator
from pathlib import Path

from decodecli.errors import DecodeError


def files_in(folder: Path) -> Iterator[Path]:
    """Every file at any depth that is not hidden, in an order that is the same on every machine."""
    try:
        for path in sorted(folder.iterdir()):
            if path.name.startswith("."):
                continue
            if not path.is_dir():
                yield path
            elif not folder.resolve().is_relative_to(path.resolve()):  # a link to a folder above would never end
                yield from files_in(path)
    except OSError as error:
        raise DecodeError(f"cannot read {folder}: {error.strerror}") from None
