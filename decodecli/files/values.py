"""Values from tables and programs, as JSON can hold them."""

import contextlib
import math
from collections.abc import Mapping
from typing import Any

from decodecli.errors import DecodeError
from decodecli.files.rows import parse_json

_MAX_DEPTH = 64
_PANDAS_BLANKS = ("NAType", "NaTType")  # known by name, so that pandas is never imported


def plain(value: Any, depth: int = 0) -> Any:
    """Arrays become lists, every kind of missing value None, and what JSON lacks, such as a date, text."""
    if depth > _MAX_DEPTH:
        raise DecodeError(f"is nested more than {_MAX_DEPTH} levels deep", "flatten it")
    if hasattr(value, "tolist"):  # an array, a tensor, or one of their numbers
        value = value.tolist()
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, Mapping):
        return {str(name): plain(item, depth + 1) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item, depth + 1) for item in value]
    if type(value).__name__ in _PANDAS_BLANKS:
        return None
    if isinstance(value, bytes):
        return _bytes_as_text(value)
    return str(value)


def without_padding(value: Any) -> Any:
    """Arrow gives each mapping in a column the keys of all the others, as nulls. This removes them again."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, dict):
        return {name: without_padding(item) for name, item in value.items() if item is not None}
    if isinstance(value, list):
        return [without_padding(item) for item in value]
    return value


def unpacked(value: Any) -> Any:
    """The list or mapping that a cell holds as JSON text. Any other value is returned as it is."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with contextlib.suppress(ValueError):
            return plain(parse_json(value))
    return value


def _bytes_as_text(value: bytes) -> Any:
    """Some Parquet writers store text as bytes. Other bytes, such as an image, must never pass for a prompt."""
    try:
        return value.decode()
    except UnicodeDecodeError:
        return {"bytes": len(value)}
