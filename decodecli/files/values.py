"""Converting values from tables and Python programs to the types that JSON has."""

import contextlib
import math
from collections.abc import Mapping
from typing import Any

from decodecli.errors import InputError
from decodecli.files.rows import parse_json

_MAX_DEPTH = 64
_PANDAS_BLANKS = ("NAType", "NaTType")  # Matching by name avoids importing pandas.


def to_json_value(value: Any, depth: int = 0) -> Any:
    """Convert arrays to lists, every kind of missing value to None, and other types, such as dates, to text."""
    if depth > _MAX_DEPTH:
        raise InputError(f"the record is nested more than {_MAX_DEPTH} levels deep", "flatten it")
    if hasattr(value, "tolist"):  # Arrays, tensors and their scalars have this method.
        value = value.tolist()
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, Mapping):
        return {str(name): to_json_value(item, depth + 1) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_json_value(item, depth + 1) for item in value]
    if isinstance(value, bytes):
        try:
            return value.decode()  # Some Parquet writers store text as bytes.
        except UnicodeDecodeError:
            return {"bytes": len(value)}  # Binary data, such as an image, must not be mistaken for a prompt.
    return None if type(value).__name__ in _PANDAS_BLANKS else str(value)


def parse_cell(value: Any) -> Any:
    """The list or mapping that a cell holds as JSON text. Any other value is returned unchanged."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with contextlib.suppress(ValueError):
            return to_json_value(parse_json(value))
    return value
