"""The five formats of a prompt file, each as a stream of rows."""

import csv
import json
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import Any, Literal, NamedTuple, TextIO

from decodecli.errors import DecodeError
from decodecli.prompts.prompt import BODY_FIELDS, FIELDS, normal_name

InputFormat = Literal["text", "jsonl", "json", "csv", "tsv"]

MAX_LINE = 4 << 20  # characters
MAX_JSON = 256 << 20
_TITLE_LINES = 20

ENDINGS: dict[str, InputFormat] = {".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "json", ".csv": "csv", ".tsv": "tsv"}


class Row(NamedTuple):
    where: str
    value: Any = None
    problem: str | None = None
    blank: bool = False


def rows(file: TextIO, name: str, input_format: InputFormat, needed: Sequence[str] = ()) -> Iterator[Row]:
    """`needed` is the columns that a template uses. Raises `DecodeError` when nothing further can be read."""
    if input_format == "json":
        return _json_rows(file, name)
    if input_format in ("csv", "tsv"):
        return _table_rows(lines(file, name), name, "\t" if input_format == "tsv" else ",", needed)
    return line_rows(lines(file, name), name, as_json=input_format == "jsonl")


def lines(file: TextIO, name: str, limit: int = MAX_LINE) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(limit + 1), ""), 1):
        if len(line) > limit:
            raise DecodeError(f"{name}:{number}: the line is longer than the limit of {limit:,} characters")
        yield line


def parse_json(text: str) -> Any:
    """Raises `ValueError` for every kind of bad text."""
    try:
        return json.loads(text)
    except RecursionError:
        raise ValueError("nested too deeply") from None


def line_rows(source: Iterable[str], name: str, *, as_json: bool) -> Iterator[Row]:
    for number, line in enumerate(source, 1):
        where, text = f"{name}:{number}", line.removesuffix("\n").removesuffix("\r")
        if not text.strip():
            yield Row(where, blank=True)
            continue
        try:
            yield Row(where, parse_json(text) if as_json else text)
        except ValueError as error:
            yield Row(where, problem=f"not a line of JSON ({getattr(error, 'msg', error)})")


def _json_rows(file: TextIO, name: str) -> Iterator[Row]:
    text = file.read(MAX_JSON + 1)
    if len(text) > MAX_JSON:
        raise DecodeError(f"{name} is longer than the limit of {MAX_JSON:,} characters; use JSON Lines")
    try:
        found = parse_json(text) if text.strip() else []
    except ValueError as error:
        advice = "; for one record a line, use --input-format jsonl" if "Extra data" in str(error) else ""
        raise DecodeError(f"{name} is not valid JSON: {error}{advice}") from None
    for number, item in enumerate(found if isinstance(found, list) else [found], 1):
        yield Row(f"{name}, item {number}", item)


def _table_rows(source: Iterator[str], name: str, usual: str, needed: Sequence[str]) -> Iterator[Row]:
    header, delimiter, skipped = _find_header(source, name, usual, needed)
    # With one column there is nothing to separate, so an unquoted comma is part of the prompt.
    lone_column = len(header) == 1
    csv.field_size_limit(MAX_LINE)
    reader = csv.reader(source, delimiter=delimiter, strict=True)
    while True:
        where = f"{name}:{skipped + reader.line_num + 1}"
        try:
            cells = next(reader, None)
        except csv.Error as error:
            raise DecodeError(f'{where}: bad quoting ({error}); quote the whole cell and double each " in it') from None
        if cells is None:
            return
        if not any(cell.strip() for cell in cells):
            yield Row(where, blank=True)
        elif lone_column:
            yield _table_row(where, header, [delimiter.join(cells)])
        elif any(cell.strip() for cell in cells[len(header) :]):
            yield Row(
                where, problem=f"{len(cells)} cells under {len(header)} columns; quote cells holding {delimiter!r}"
            )
        else:
            yield _table_row(where, header, cells)


def _table_row(where: str, header: list[str], cells: list[str]) -> Row:
    named = ((column, cell.replace("\r\n", "\n")) for column, cell in zip(header, cells, strict=False) if column)
    record: dict[str, Any] = {column: cell for column, cell in named if cell or column not in FIELDS}
    if "id" in record:
        record["id"] = record["id"].strip()
    for column in {"messages", "prompt_ids", "reference_ids"} & set(record):
        try:
            record[column] = parse_json(record[column])
        except ValueError:
            return Row(where, problem=f"the {column} cell should hold a JSON list")
    return Row(where, record)


def _find_header(source: Iterator[str], name: str, usual: str, needed: Sequence[str]) -> tuple[list[str], str, int]:
    """The columns, their delimiter and the line that they stand on. Titles above them are passed over."""
    wanted, first = {normal_name(column) for column in needed}, ""
    for number, line in zip(range(1, _TITLE_LINES + 1), source, strict=False):
        first = first or line.strip()
        for delimiter in chain(usual, ",;\t|"):
            try:
                header = [
                    normal_name(cell)
                    for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
                ]
            except csv.Error:
                continue
            if wanted <= set(header) if wanted else set(header) & set(BODY_FIELDS):
                if twice := [column for column in {*FIELDS, *wanted} if header.count(column) > 1]:
                    raise DecodeError(f"{name}:{number}: two columns are named {twice[0]}; rename one")
                return header, delimiter, number
    columns = " and ".join(needed) or "prompt, messages or prompt_ids"
    raise DecodeError(
        f"{name}:1: no header has a column named {columns} (the file starts {first[:60]!r}); "
        "rename a column, or name it in --template '{column}'"
    )
