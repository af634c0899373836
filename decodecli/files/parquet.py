"""The rows of a Parquet file. The file is measured first, because a few bytes of it can stand for gigabytes."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from decodecli.errors import InputError, first_line, needs_extra
from decodecli.files.expansion import PARQUET_BYTES, PARQUET_ROWS
from decodecli.files.frames import arrow_records, to_json_value
from decodecli.files.rows import MAX_LINE, Row

_BATCH_ROWS = 1024
_BATCH_BYTES = 64 << 20
_VALUE_BYTES = 32  # This is about what Python needs for the smallest value.
_FIX = "save it as JSON Lines"


def parquet_rows(path: Path) -> Iterator[Row]:
    parquet = needs_extra("pyarrow.parquet", "parquet")
    arrow = needs_extra("pyarrow", "parquet")
    try:
        # pyarrow gets an open file, because it would also try a path as the address of a remote store.
        with path.open("rb") as file:
            table = parquet.ParquetFile(file)
            compressed = path.stat().st_size
            rows = sum(table.metadata.row_group(group).num_rows for group in range(table.num_row_groups))
            PARQUET_ROWS.check(rows, compressed, str(path), _FIX)
            size = 0
            for more in _sizes(file, table.metadata):
                size += more
                PARQUET_BYTES.check(size, compressed, str(path), _FIX)
            batches = table.iter_batches(_batch_rows(size // max(rows, 1)))
            for number, record in enumerate(arrow_records(batches), 1):
                yield _checked(Row(f"{path}, row {number}", record))
    except (OSError, ValueError, arrow.ArrowException) as error:
        raise InputError(f"cannot read {path} as Parquet: {first_line(error)}") from None


def _checked(row: Row) -> Row:
    """A row may hold as much as a line of JSON Lines. Binary cells, such as images, do not count."""
    if len(json.dumps(to_json_value(row.value), ensure_ascii=False)) > MAX_LINE:
        raise InputError(f"the row is longer than the limit of {MAX_LINE:,} characters").at(row.where)
    return row


def _batch_rows(row_bytes: int) -> int:
    return min(max(_BATCH_BYTES // max(row_bytes, 1), 1), _BATCH_ROWS)


def _sizes(file: BinaryIO, metadata: Any) -> Iterator[int]:
    """The parts of the file's size in memory. Those that the footer states come first, since they need no reading."""
    chunks = [
        (group, column, metadata.row_group(group).column(column))
        for group in range(metadata.num_row_groups)
        for column in range(metadata.num_columns)
    ]
    for _, column, chunk in chunks:
        yield chunk.total_uncompressed_size
        yield chunk.num_values * max(_VALUE_BYTES, metadata.schema.column(column).length)

    # Two encodings store repeated text only once, and the footer does not say how much text there is in all.
    parquet = needs_extra("pyarrow.parquet", "parquet")
    plain = parquet.ParquetFile(file, metadata=metadata)
    encoded = parquet.ParquetFile(file, metadata=metadata, read_dictionary=range(metadata.num_columns))
    for group, column, chunk in chunks:
        if chunk.physical_type != "BYTE_ARRAY":
            continue
        if "DELTA_BYTE_ARRAY" in chunk.encodings or metadata.schema.column(column).logical_type.type == "JSON":
            # pyarrow cannot keep these encoded, so few are read at a time. No value is longer than its whole chunk.
            source, rows = plain, _batch_rows(chunk.total_uncompressed_size)
        elif any("DICTIONARY" in encoding for encoding in chunk.encodings):
            source, rows = encoded, _BATCH_ROWS
        else:
            continue
        for batch in source.iter_batches(rows, [group], [chunk.path_in_schema]):
            yield from map(_text_bytes, batch.columns)


def _text_bytes(array: Any) -> int:
    """The length of all the text in a column that has one leaf. A dictionary's values are counted without a copy."""
    arrow = needs_extra("pyarrow", "parquet")
    compute = needs_extra("pyarrow.compute", "parquet")
    if isinstance(array, arrow.ExtensionArray):
        return _text_bytes(array.storage)
    if isinstance(array, arrow.StructArray):
        return sum(map(_text_bytes, array.flatten()))
    if isinstance(array, arrow.DictionaryArray):
        return int(compute.sum(compute.binary_length(array.dictionary).take(array.indices), min_count=0).as_py())
    return _text_bytes(array.values) if arrow.types.is_nested(array.type) else int(array.nbytes)
