"""Reading a file or folder of prompts, in any supported format, as a stream of rows."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Literal

from decodecli.errors import DecodeError, InputError
from decodecli.files.frames import parse_cell
from decodecli.files.parquet import parquet_rows
from decodecli.files.rows import MAX_LINE, Row, item_rows, json_line_rows, lines, read_json, text_rows
from decodecli.files.text import STDIN, files_in, is_file, name_of, open_text, read_small_file
from decodecli.prompts.layout import Layout
from decodecli.prompts.messages import is_chat
from decodecli.prompts.tables import table_rows

InputFormat = Literal["text", "jsonl", "json", "csv", "tsv", "parquet"]

ENDINGS: dict[str, InputFormat] = {
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "json",
    ".csv": "csv",
    ".tsv": "tsv",
    ".parquet": "parquet",
}


def is_folder(location: str) -> bool:
    return location != STDIN and os.path.isdir(location)  # noqa: PTH112 - Path raises on an overlong name.


def is_plain_text(location: str, input_format: InputFormat | None) -> bool:
    return not is_folder(location) and (input_format or _format_of(location) or "text") == "text"


def read_rows(location: str, input_format: InputFormat | None, layout: Layout, columns: Sequence[str]) -> Iterator[Row]:
    """Yield an input's rows. A bad row carries its own error, and `InputError` means that no more can be read."""
    input_format = input_format or _format_of(location)
    if columns and (is_folder(location) or input_format not in ("csv", "tsv")):
        cause = f"--columns names the columns of CSV or TSV, but {name_of(location)} is not read as either"
        raise DecodeError(cause, "pass --input-format csv or tsv", "remove it")
    if is_folder(location):
        yield from _document_rows(Path(location), layout)
        return
    before = _size_and_mtime(location)
    yield from _file_rows(location, input_format, layout, columns)
    if _size_and_mtime(location) != before:
        raise InputError(f"{location} changed while it was being read", "run this again when the file is complete")


def short_names(locations: Sequence[str]) -> list[str]:
    """Each input's name without its ending, or with as much more of its path as it takes to tell the inputs apart."""
    paths = [Path(location).absolute() for location in locations]
    shared = os.path.commonpath([path.parent for path in paths])
    whole = [path.relative_to(shared).as_posix() for path in paths]
    bare = [
        re.sub(r"(?<=[^/.])\.[^/.]+(?:\.gz)?$", "", name) if is_file(path) else name
        for name, path in zip(whole, paths, strict=True)
    ]
    last = [name.rpartition("/")[2] for name in bare]
    return next((names for names in (last, bare) if len(set(names)) == len(names)), whole)


def _format_of(location: str | Path) -> InputFormat | None:
    return ENDINGS.get(Path(str(location).lower().removesuffix(".gz")).suffix)


def _size_and_mtime(location: str) -> tuple[int, int] | None:
    if not is_file(location):
        return None
    status = Path(location).stat()
    return status.st_size, status.st_mtime_ns


def _file_rows(
    location: str, input_format: InputFormat | None, layout: Layout, columns: Sequence[str]
) -> Iterator[Row]:
    name = name_of(location)
    if input_format == "parquet":
        if not is_file(location):
            raise InputError(f"cannot read {name}: Parquet cannot be piped", "save it to a file")
        yield from parquet_rows(Path(location))
        return
    with open_text(location) as file:
        match input_format:
            case "json":
                yield from item_rows(_unwrap_records(read_json(file, name), name, layout), name)
            case "jsonl":
                yield from _refuse_json_document(json_line_rows(lines(file, name), name), layout)
            case "csv" | "tsv":
                yield from table_rows(lines(file, name), name, "," if input_format == "csv" else "\t", layout, columns)
            case "text":
                yield from text_rows(lines(file, name), name)
            case None:
                yield from _note_likely_format(text_rows(lines(file, name), name), name, layout)


def _unwrap_records(value: Any, name: str, layout: Layout) -> Any:
    """The list of records in a wrapper such as `{"version": 1, "data": [...]}`. Other values are returned unchanged."""
    if not isinstance(value, dict) or layout.fits(value):
        return value
    lists = [key for key, item in value.items() if isinstance(item, list) and item and isinstance(item[0], dict)]
    if len(lists) != 1:
        return value
    layout.note(f"reading the records under {lists[0]!r} in {name}")
    return value[lists[0]]


def _refuse_json_document(source: Iterable[Row], layout: Layout) -> Iterator[Row]:
    """Refuse a JSON document that is read as JSON Lines, since a few of its lines could be mistaken for prompts."""
    for number, row in enumerate(source, 1):
        opens_json = row.error and row.value.strip() in ("[", "{")
        if number == 1 and (opens_json or _is_record_list(row.value, layout)):
            raise InputError("this is JSON, and not one record a line", "pass --input-format json").at(row.where)
        yield row


def _is_record_list(value: Any, layout: Layout) -> bool:
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, dict) and not is_chat(value) and layout.fits(first)


def _note_likely_format(source: Iterator[Row], name: str, layout: Layout) -> Iterator[Row]:
    """Add a note if the first line of an input that is read as text by default looks like another format."""
    for row in source:
        if not row.blank and (likely := _likely_format(row.value.strip(), layout)):
            fix = f"if it holds records, pass --input-format {likely}"
            layout.note(f"{name} is read as plain text, one prompt a line; {fix}")
        yield row
        if not row.blank:
            break
    yield from source


def _likely_format(line: str, layout: Layout) -> InputFormat | None:
    if line in ("[", "{") or line.startswith('[{"'):
        return "json"
    if line.startswith('{"') and isinstance(parse_cell(line), dict):
        return "jsonl"
    if "\t" in line and layout.fits(line.split("\t")):
        return "tsv"
    if "," in line and ", " not in line and layout.fits(line.split(",")):
        return "csv"
    return None


def _document_rows(folder: Path, layout: Layout) -> Iterator[Row]:
    """Each file is one prompt, and its path within the folder is the id."""
    for path in files_in(folder):
        if likely := _format_of(path):
            layout.note(f"each file in {folder} is one prompt; to read their records, pass --input-format {likely}")
        record = {"id": path.relative_to(folder).as_posix()}
        try:
            text = read_small_file(path, MAX_LINE).replace("\r\n", "\n").removesuffix("\n")
        except DecodeError as error:
            yield Row(str(folder), record, InputError(error.cause, *error.fixes))
        else:
            yield Row(str(path), record | {"prompt": text if text.strip() else None})
