"""CSV and TSV, as people and spreadsheets save them."""

import contextlib
import csv
import re
from collections.abc import Iterator
from itertools import chain, islice, tee
from typing import NamedTuple

from decodecli.errors import InputError, log
from decodecli.files.rows import FENCE, MAX_LINE, Row
from decodecli.prompts.layout import SHAPES, Cells, Layout
from decodecli.prompts.paths import head, normal_name

_MAX_TITLE_LINES = 20
_DELIMITERS = ",;\t|"
_SHAPE_COLUMNS = {head(path) for shape in SHAPES for path in (shape.source, *shape.optional)}


class _Header(NamedTuple):
    columns: list[str]  # The names as they are written, without surrounding spaces.
    delimiter: str
    line_number: int
    line: str
    score: tuple[int, int]  # The counts of known fields and of shapes' columns. A title may contain "prompt" too.
    fenced: bool = False  # Whether the table was pasted with a Markdown code fence around it.


def table_rows(source: Iterator[str], name: str, default_delimiter: str, layout: Layout) -> Iterator[Row]:
    header, read_ahead = _find_header(source, name, default_delimiter, layout)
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
        where = f"{name}:{header.line_number + before + 1}"
        try:
            cells = next(reader, None)
            list(islice(as_typed, reader.line_num - before))  # Keep the raw lines in step with the parser.
        except csv.Error as error:
            if delimiter != "\t" or reader.line_num > before + 1:
                fix = 'quote the whole cell and double each " in it'
                raise InputError(f"bad quoting ({error})", fix).at(where) from None
            cells = next(as_typed).rstrip("\r\n").split("\t")  # Most TSV has no quoting, so its quotes are text.
        if cells is None:
            return
        yield _row(where, header, cells)


def _row(where: str, header: _Header, cells: list[str]) -> Row:
    width = len(header.columns)
    if not any(cell.strip() for cell in cells) or (header.fenced and cells == [FENCE]):
        return Row(where, blank=True)
    if width == 1:  # With only one column, an unquoted comma is part of the prompt.
        cells = [header.delimiter.join(cells)]
    if any(cell.strip() for cell in cells[width:]):
        fix = f"quote cells holding {header.delimiter!r}"
        return Row(where, error=InputError(f"{len(cells)} cells under {width} columns", fix))
    named = zip(header.columns, cells, strict=False)
    return Row(where, Cells((column, cell.replace("\r\n", "\n")) for column, cell in named if column))


def _is_spaced(line: str, delimiter: str) -> bool:
    """Whether every unquoted delimiter in the line has a space after it, and none before it."""
    bare = re.sub(r'"[^"]*"', "x", line).rstrip("\r\n").removesuffix(delimiter)
    return 0 < bare.count(delimiter) == bare.count(f"{delimiter} ") and f" {delimiter}" not in bare


def _find_header(source: Iterator[str], name: str, default_delimiter: str, layout: Layout) -> tuple[_Header, list[str]]:
    """The header, and the lines that were read after it. Title lines above the header are skipped."""
    first_line = ""
    header: _Header | None = None
    after: list[str] = []
    for number, line in enumerate(source, 1):
        first_line = first_line or line.strip()
        found = _parse_header(line, number, default_delimiter, layout)
        if found and (not header or found.score > header.score):
            header = found
            after = []
        elif header:
            after.append(line)
            if line.strip(f"{_DELIMITERS} \r\n"):
                break
        elif number == _MAX_TITLE_LINES:
            break
    if not first_line:
        raise InputError(f"{name} holds no prompts")
    if not header:
        absent = [path for path in layout.required_paths if normal_name(head(path)) not in first_line.lower()]
        columns = " and ".join(absent or layout.required_paths) or "prompt, messages or prompt_ids"
        cause = f"no header has a column named {columns} (the file starts {first_line[:60]!r})"
        raise InputError(cause, "name a column in --field prompt=COLUMN or --template '{column}'").at(f"{name}:1")
    names = [normal_name(column) for column in header.columns]
    has_prompt = layout.template is not None or "prompt" in (*names, *layout.sources)
    shape_columns = [] if has_prompt else sorted(_SHAPE_COLUMNS)
    for column in (*layout.field_names, *map(normal_name, layout.required_paths), *shape_columns):
        if names.count(column) > 1:
            raise InputError(f"two columns are named {column}", "rename one").at(f"{name}:{header.line_number}")
    return header._replace(columns=_number_duplicates(header.columns), fenced=first_line.startswith(FENCE)), after


def _number_duplicates(columns: list[str]) -> list[str]:
    """Rename a second column called `note` to `note (2)`, so that both reach the records."""
    distinct = []
    for place, column in enumerate(columns):
        earlier = columns[:place].count(column)
        distinct.append(f"{column} ({earlier + 1})" if column and earlier else column)
    return distinct


def _parse_header(line: str, number: int, default_delimiter: str, layout: Layout) -> _Header | None:
    for delimiter in default_delimiter + _DELIMITERS:
        with contextlib.suppress(csv.Error):
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            columns = [cell.strip() for cell in cells]
            if layout.fits(columns):
                names = set(map(normal_name, columns))
                score = len(names.intersection(layout.field_names)), len(names & _SHAPE_COLUMNS)
                return _Header(columns, delimiter, number, line, score)
    return None
