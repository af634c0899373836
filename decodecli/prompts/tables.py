"""CSV and TSV, as people and spreadsheets save them."""

import contextlib
import csv
import logging
import re
from collections.abc import Iterator
from itertools import chain, islice, tee
from typing import NamedTuple

from decodecli.errors import DecodeError
from decodecli.files.rows import FENCE, MAX_LINE, Row
from decodecli.prompts.layout import FIELDS, Cells, Layout
from decodecli.prompts.paths import head, normal_name
from decodecli.prompts.shapes import SHAPES

log = logging.getLogger("decodecli")

_TITLE_LINES = 20
_DELIMITERS = ",;\t|"
_SHAPE_COLUMNS = {head(path) for shape in SHAPES for path in (shape.source, *shape.optional)}


class _Header(NamedTuple):
    columns: list[str]  # as they are written, less outer spaces
    delimiter: str
    number: int
    line: str
    fenced: bool = False  # the table was pasted with Markdown's code fence around it

    @property
    def names(self) -> list[str]:
        return [normal_name(column) for column in self.columns]

    @property
    def likeness(self) -> tuple[int, int]:
        """How much it looks like a header. A title may have the word "prompt" in it too."""
        names = set(self.names)
        return len(names & set(FIELDS)), len(names & _SHAPE_COLUMNS)


def table_rows(source: Iterator[str], name: str, usual_delimiter: str, layout: Layout) -> Iterator[Row]:
    header, read_ahead = _find_header(source, name, usual_delimiter, layout)
    delimiter = header.delimiter
    # Spaces in a prompt are kept, unless the header and the first row both show that they follow every delimiter.
    first_row = read_ahead[-1] if read_ahead else ""
    spaced = _is_spaced(header.line, delimiter) and _is_spaced(first_row, delimiter)
    if spaced:
        log.warning("%s has a space after each %r; such spaces are not part of a cell unless quoted", name, delimiter)
    elif _is_spaced(header.line, delimiter) and f"{delimiter} " in first_row:
        log.warning("%s has a space after only some %r; such spaces are kept as part of their cells", name, delimiter)
    csv.field_size_limit(MAX_LINE)
    for_parser, as_typed = tee(chain(read_ahead, source))
    reader = csv.reader(for_parser, delimiter=delimiter, skipinitialspace=spaced, strict=True)
    while True:
        before = reader.line_num
        where = f"{name}:{header.number + before + 1}"
        try:
            cells = next(reader, None)
            list(islice(as_typed, reader.line_num - before))
        except csv.Error as error:
            if delimiter != "\t" or reader.line_num > before + 1:
                cure = 'quote the whole cell and double each " in it'
                raise DecodeError(f"{where}: bad quoting ({error})", cure) from None
            cells = next(as_typed).rstrip("\r\n").split("\t")  # most TSV has no quoting, so its quotes are text
        if cells is None:
            return
        yield _row(where, header, cells)


def _row(where: str, header: _Header, cells: list[str]) -> Row:
    width = len(header.columns)
    if not any(cell.strip() for cell in cells) or (header.fenced and cells == [FENCE]):
        return Row(where, blank=True)
    if width == 1:  # there is nothing to separate, so an unquoted comma is part of the prompt
        cells = [header.delimiter.join(cells)]
    if any(cell.strip() for cell in cells[width:]):
        return Row(where, problem=f"{len(cells)} cells under {width} columns; quote cells holding {header.delimiter!r}")
    named = zip(header.columns, cells, strict=False)
    return Row(where, Cells((column, cell.replace("\r\n", "\n")) for column, cell in named if column))


def _is_spaced(line: str, delimiter: str) -> bool:
    bare = re.sub(r'"[^"]*"', "x", line).rstrip("\r\n").removesuffix(delimiter)
    return 0 < bare.count(delimiter) == bare.count(f"{delimiter} ") and f" {delimiter}" not in bare


def _find_header(source: Iterator[str], name: str, usual_delimiter: str, layout: Layout) -> tuple[_Header, list[str]]:
    """The header, and the lines that were read after it. Titles above it are passed over."""
    first_line = ""
    header: _Header | None = None
    after: list[str] = []
    for number, line in enumerate(source, 1):
        first_line = first_line or line.strip()
        found = _as_header(line, number, usual_delimiter, layout)
        if found and (not header or found.likeness > header.likeness):
            header = found
            after = []
        elif header:
            after.append(line)
            if line.strip(f"{_DELIMITERS} \r\n"):
                break
        elif number == _TITLE_LINES:
            break
    if not first_line:
        raise DecodeError(f"{name} holds no prompts")
    if not header:
        columns = " and ".join(layout.needed) or "prompt, messages or prompt_ids"
        raise DecodeError(
            f"{name}:1: no header has a column named {columns} (the file starts {first_line[:60]!r})",
            "name a column in --field prompt=COLUMN or --template '{column}'",
        )
    for column in (*FIELDS, *map(normal_name, layout.needed), *_shape_columns_in_use(header, layout)):
        if header.names.count(column) > 1:
            raise DecodeError(f"{name}:{header.number}: two columns are named {column}", "rename one")
    return header._replace(columns=_told_apart(header.columns), fenced=first_line.startswith(FENCE)), after


def _shape_columns_in_use(header: _Header, layout: Layout) -> list[str]:
    has_prompt = layout.template is not None or "prompt" in (*header.names, *layout.sources)
    return [] if has_prompt else sorted(_SHAPE_COLUMNS)


def _told_apart(columns: list[str]) -> list[str]:
    """A second `note` becomes `note (2)`, so that both reach the records."""
    distinct = []
    for place, column in enumerate(columns):
        earlier = columns[:place].count(column)
        distinct.append(f"{column} ({earlier + 1})" if column and earlier else column)
    return distinct


def _as_header(line: str, number: int, usual_delimiter: str, layout: Layout) -> _Header | None:
    for delimiter in usual_delimiter + _DELIMITERS:
        with contextlib.suppress(csv.Error):
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            columns = [cell.strip() for cell in cells]
            if layout.fits(columns):
                return _Header(columns, delimiter, number, line)
    return None
