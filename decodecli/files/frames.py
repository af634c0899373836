"""The rows of a DataFrame, an Arrow table or a Hugging Face data set, and their cells as JSON values."""

import contextlib
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from decodecli.errors import InputError
from decodecli.files.rows import parse_json

_MAX_DEPTH = 64
_PANDAS_BLANKS = ("NAType", "NaTType")  # Matching by name avoids importing pandas.


def frame_records(frame: Any) -> Iterator[dict[str, Any]] | None:
    """The rows of a table, or None if `frame` is not one. Libraries are recognised by method, to avoid imports."""
    kind = type(frame)
    if hasattr(kind, "itertuples"):  # The frame is from pandas.
        return _clean_records(_pandas_records(frame))
    if hasattr(kind, "iter_rows"):  # The frame is from Polars.
        return _clean_records(frame.iter_rows(named=True))
    if hasattr(kind, "to_batches"):  # The frame is an Arrow table or data set.
        return arrow_records(frame.to_batches())
    if hasattr(kind, "to_pylist") and hasattr(kind, "schema"):  # The frame is one Arrow batch.
        return arrow_records([frame])
    if hasattr(kind, "column_names"):  # The frame is a Hugging Face data set.
        if isinstance(frame, Mapping):
            raise InputError(f"this data set has the splits {', '.join(map(str, frame))}", "give one of them")
        return _clean_records(frame)
    return None


def _pandas_records(frame: Any) -> Iterator[dict[str, Any]]:
    if frame.index.name is not None and frame.index.name not in frame.columns:
        frame = frame.reset_index()  # A named index, such as `id`, is treated as a column.
    columns = list(frame.columns)
    _check_distinct(columns)
    return (dict(zip(columns, cells, strict=True)) for cells in frame.itertuples(index=False, name=None))


def arrow_records(batches: Iterable[Any]) -> Iterator[dict[str, Any]]:
    for batch in batches:
        _check_distinct(batch.schema.names)
        yield from _clean_records(batch.to_pylist())


def _clean_records(records: Iterable[Mapping[str, Any]]) -> Iterator[dict[str, Any]]:
    return ({column: _drop_null_keys(cell) for column, cell in record.items()} for record in records)


def _drop_null_keys(value: Any) -> Any:
    """Remove the null keys that Arrow adds so that all the mappings in a column have the same keys."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, dict):
        return {name: _drop_null_keys(item) for name, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_drop_null_keys(item) for item in value]
    return value


def _check_distinct(columns: Sequence[Any]) -> None:
    for column in columns:
        if columns.count(column) > 1:
            raise InputError(f"two columns are named {column}", "rename one")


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
