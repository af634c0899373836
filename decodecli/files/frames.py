"""The rows of a DataFrame, an Arrow table, a Hugging Face data set or a Parquet file."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from decodecli.errors import DecodeError, first_line, needs_extra
from decodecli.files.rows import Row
from decodecli.files.values import without_padding

_ROWS_AT_ONCE = 1024


def frame_records(frame: Any) -> Iterator[dict[str, Any]] | None:
    """None if it is not a table. Each library is known by its methods, so that none of them is imported."""
    kind = type(frame)
    if hasattr(kind, "itertuples"):  # pandas
        return _unpadded(_pandas_records(frame))
    if hasattr(kind, "iter_rows"):  # Polars
        return _unpadded(frame.iter_rows(named=True))
    if hasattr(kind, "to_batches"):  # an Arrow table or data set
        return _arrow_records(frame.to_batches())
    if hasattr(kind, "to_pylist") and hasattr(kind, "schema"):  # one Arrow batch
        return _arrow_records([frame])
    if hasattr(kind, "column_names"):  # Hugging Face
        if isinstance(frame, Mapping):
            raise DecodeError(f"this data set has the splits {', '.join(map(str, frame))}", "give one of them")
        return _unpadded(frame)
    return None


def parquet_rows(path: Path) -> Iterator[Row]:
    parquet = needs_extra("pyarrow.parquet", "parquet")
    arrow = needs_extra("pyarrow", "parquet")
    try:
        # Given a name, pyarrow would also try it as the address of a remote store.
        with path.open("rb") as file:
            batches = parquet.ParquetFile(file).iter_batches(_ROWS_AT_ONCE)
            for number, record in enumerate(_arrow_records(batches), 1):
                yield Row(f"{path}, row {number}", record)
    except (OSError, ValueError, arrow.ArrowException) as error:
        raise DecodeError(f"cannot read {path} as Parquet: {first_line(error)}") from None


def _pandas_records(frame: Any) -> Iterator[dict[str, Any]]:
    if frame.index.name is not None and frame.index.name not in frame.columns:
        frame = frame.reset_index()  # a named index, such as `id`, was a column once
    columns = list(frame.columns)
    _check_distinct(columns)
    return (dict(zip(columns, cells, strict=True)) for cells in frame.itertuples(index=False, name=None))


def _arrow_records(batches: Iterable[Any]) -> Iterator[dict[str, Any]]:
    for batch in batches:
        _check_distinct(batch.schema.names)
        yield from _unpadded(batch.to_pylist())


def _unpadded(records: Iterable[Mapping[str, Any]]) -> Iterator[dict[str, Any]]:
    for record in records:
        yield {column: without_padding(cell) for column, cell in record.items()}


def _check_distinct(columns: Sequence[Any]) -> None:
    for column in columns:
        if columns.count(column) > 1:
            raise DecodeError(f"two columns are named {column}", "rename one")
