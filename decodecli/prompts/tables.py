"""CSV and TSV, as people and spreadsheets save them."""

import contextlib
import csv
import logging
import re
from collections.abc import Iterator, Sequence
from itertools import chain, islice, tee
from typing import Any, NamedTuple

from decodecli.errors import DecodeError
from decodecli.files.rows import MAX_LINE, Row, parse_json
from decodecli.prompts.prompt import BODY_FIELDS, FIELDS, normal_name

log = logging.getLogger("decodecli")

_TITLE_LINES = 20


def table_rows(source: Iterator[str], name: str, usual: str, needed: Sequence[str]) -> Iterator[Row]:
    (header, delimiter, skipped, header_line), first = _find_header(source, name, usual, needed)
    # Spaces in a prompt are kept, unless the header and the first row both show that they follow every delimiter.
    spaced = all(_is_spaced(line, delimiter) for line in (header_line, "".join(first[-1:])))
    if spaced:
        log.warning("%s has a space after each %r; such spaces are not part of a cell unless quoted", name, delimiter)
    # With one column there is nothing to separate, so an unquoted comma is part of the prompt.
    lone_column = len(header) == 1
    csv.field_size_limit(MAX_LINE)
    for_parser, as_typed = tee(chain(first, source))
    reader = csv.reader(for_parser, delimiter=delimiter, skipinitialspace=spaced, strict=True)
    while True:
        where, before = f"{name}:{skipped + reader.line_num + 1}", reader.line_num
        try:
            cells = next(reader, None)
            list(islice(as_typed, reader.line_num - before))
        except csv.Error as error:
            if delimiter != "\t" or reader.line_num > before + 1:
                cure = 'quote the whole cell and double each " in it'
                raise DecodeError(f"{where}: bad quoting ({error}); {cure}") from None
            cells = next(as_typed).rstrip("\r\n").split("\t")  # most TSV has no quoting, so its quotes are text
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


def _is_spaced(line: str, delimiter: str) -> bool:
    bare = re.sub(r'"[^"]*"', "x", line).rstrip("\r\n").removesuffix(delimiter)
    return 0 < bare.count(delimiter) == bare.count(f"{delimiter} ") and f" {delimiter}" not in bare


def _table_row(where: str, header: list[str], cells: list[str]) -> Row:
    named = ((column, cell.replace("\r\n", "\n")) for column, cell in zip(header, cells, strict=False) if column)
    record: dict[str, Any] = {column: cell if cell or column not in FIELDS else None for column, cell in named}
    if record.get("id"):
        record["id"] = record["id"].strip()
    for column in {"messages", "prompt_ids", "reference_ids"} & {column for column, cell in record.items() if cell}:
        try:
            record[column] = parse_json(record[column])
        except ValueError:
            return Row(where, problem=f"the {column} cell should hold a JSON list")
    return Row(where, record)


class _Header(NamedTuple):
    columns: list[str]
    delimiter: str
    number: int
    line: str

    @property
    def known(self) -> int:
        return len(set(self.columns) & set(FIELDS))


def _find_header(source: Iterator[str], name: str, usual: str, needed: Sequence[str]) -> tuple[_Header, list[str]]:
    """The header, and the lines that were read after it. Titles above it are passed over."""
    wanted, first = {normal_name(column) for column in needed}, ""
    header: _Header | None = None
    after: list[str] = []
    for number, line in enumerate(source, 1):
        first, found = first or line.strip(), _as_header(line, number, usual, wanted)
        if found and (not header or found.known > header.known):  # a title may have the word "prompt" in it too
            header, after = found, []
        elif header:
            after.append(line)
        if (after and line.strip(",;\t| \r\n")) or (not header and number == _TITLE_LINES):
            break
    if not header:
        columns = " and ".join(needed) or "prompt, messages or prompt_ids"
        raise DecodeError(
            f"{name}:1: no header has a column named {columns} (the file starts {first[:60]!r}); "
            "rename a column, or name it in --template '{column}'"
        )
    if twice := [column for column in {*FIELDS, *wanted} if header.columns.count(column) > 1]:
        raise DecodeError(f"{name}:{header.number}: two columns are named {twice[0]}; rename one")
    return header, after


def _as_header(line: str, number: int, usual: str, wanted: set[str]) -> _Header | None:
    for delimiter in chain(usual, ",;\t|"):
        with contextlib.suppress(csv.Error):
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            columns = list(map(normal_name, cells))
            if wanted <= set(columns) if wanted else set(columns) & set(BODY_FIELDS):
                return _Header(columns, delimiter, number, line)
    return None
