"""Saved records, for programs."""

import os
from collections.abc import Iterator
from pathlib import Path

from decodecli.errors import DecodeError
from decodecli.records import saved
from decodecli.records.output import Output


def load(path: str | os.PathLike[str]) -> Iterator[Output]:
    """The records of a JSON Lines or JSON file, read as they are asked for. `-` is standard input."""
    location = os.fspath(path)
    if location != "-" and not Path(location).exists():
        raise DecodeError(f"cannot read {location}: no such file")
    return map(saved.to_output, saved.read(location))
