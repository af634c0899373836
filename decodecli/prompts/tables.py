"""CSV and TSV, as people and spreadsheets save them."""

import contextlib
import csv
import re
from collections.abc import Iterator, Sequence
from itertools import chain, islice, tee
from typing import NamedTuple

from decodecli.errors import DecodeError, InputError, log
from decodecli.files.rows import FENCE, MAX_LINE, Row
from decodecli.prompts.layout import SHAPES, Cells, Layout
from decodecli.prompts.paths import head, normal_name, starts_in

_MAX_TITLE_LINES = 20
_MAX_ROW_LINES = 1000  # The first row of a table with no header is looked for in this many lines.
_DELIMITERS = ",;\t|"
_SHAPE_COLUMNS = {head(path) for shape in SHAPES for path in (shape.source, *shape.optional)}
_QUOTING = 'quote the whole cell and double each " in it'
_NAME_COLUMNS = "if it has no header, name its columns with --columns A,B,..."
_DATA_CELL = re.compile(r"[-+]?[0-9.]+|.* .*[.?!]")  # A number or a sentence is seldom a column's name.


class _Header(NamedTuple):
    columns: list[str]  # The names as they are written, without surrounding spaces.
    delimiter: str
    line_number: int
    line: str
    score: tuple[int, int]  # The counts of known fields and of shapes' columns. A title may contain "prompt" too.
    fenced: bool = False  # Whether the table was pasted with a Markdown code fence around it.


def table_rows(
    source: Iterator[str], name: str, default_delimiter: str, layout: Layout, columns: Sequence[str] = ()
) -> Iterator[Row]:
    """`columns` are the names for a table that has no header."""
    csv.field_size_limit(MAX_LINE)
    if columns:
        header, read_ahead = _given_header(source, name, default_delimiter, layout, columns)
    else:
        header, read_ahead = _find_header(source, name, default_delimiter, layout)
    delimiter = header.delimiter
    # Spaces in a prompt are kept, unless the header and the first row both show that they follow every delimiter.
    first_row = read_ahead[-1] if read_ahead else ""
    spaced = _is_spaced(header.line, delimiter) and _is_spaced(first_row, delimiter)
    if spaced:
        log.warning("%s has a space after each %r; such spaces are not part of a cell unless quoted", name, delimiter)
    elif _is_spaced(header.line, delimiter) and f"{delimiter} " in first_row:
        log.warning("%s has a space after only some %r; such spaces are kept as part of their cells", name, delimiter)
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
                raise InputError(f"bad quoting ({error})", _QUOTING).at(where) from None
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
    read: list[str] = []
    for number, line in enumerate(source, 1):
        read.append(line)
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
        fix = "name a column in --field prompt=COLUMN or --template '{column}'"
        raise InputError(cause, fix, _NAME_COLUMNS).at(f"{name}:1")
    if _may_be_data(header, read[: header.line_number - 1]):
        layout.note(f"the rows of {name} start after line {header.line_number}, which is its header; {_NAME_COLUMNS}")
    names = [normal_name(column) for column in header.columns]
    has_prompt = layout.template is not None or "prompt" in (*names, *layout.sources)
    shape_columns = [] if has_prompt else sorted(_SHAPE_COLUMNS)
    for column in (*layout.field_names, *map(normal_name, layout.required_paths), *shape_columns):
        if names.count(column) > 1:
            raise InputError(f"two columns are named {column}", "rename one").at(f"{name}:{header.line_number}")
    return header._replace(columns=_number_duplicates(header.columns), fenced=first_line.startswith(FENCE)), after


def _may_be_data(header: _Header, above: Sequence[str]) -> bool:
    """Whether a row may have been taken for the header, because one of its cells happens to be a field's name."""
    widths = (sum(bool(cell.strip()) for cell in line.split(header.delimiter)) for line in above)
    has_row_above = any(width >= max(len(header.columns), 2) for width in widths)
    return has_row_above or any(map(_DATA_CELL.fullmatch, header.columns))


def _given_header(
    source: Iterator[str], name: str, default_delimiter: str, layout: Layout, columns: Sequence[str]
) -> tuple[_Header, list[str]]:
    """The header of `--columns`, with the delimiter under which the first row fits it, and the lines that were read."""
    if not layout.fits(columns):
        wanted = " and ".join(path for path in layout.required_paths if not starts_in(dict.fromkeys(columns), path))
        fixes = "add it", "name another with --field prompt=COLUMN" if not wanted else ""
        raise DecodeError(f"--columns has no column named {wanted or 'prompt'}", *fixes)
    read: list[str] = []
    for line in source:
        read.append(line)
        if line.strip(f"{_DELIMITERS} \r\n") and not line.startswith(FENCE):
            break
    else:
        raise InputError(f"{name} holds no prompts")
    start = len(read) - 1

    def lines_from_start() -> Iterator[str]:
        """A quoted cell may span lines. The parser asks for no more of them than the row has."""
        yield from read[start:]
        for line in islice(source, _MAX_ROW_LINES):
            read.append(line)
            yield line

    def first_row(delimiter: str) -> list[str]:
        try:
            cells = next(csv.reader(lines_from_start(), delimiter=delimiter, skipinitialspace=True))
        except csv.Error as error:
            raise InputError(f"bad quoting ({error})", _QUOTING).at(f"{name}:{start + 1}") from None
        while len(cells) > len(columns) and not cells[-1].strip():
            cells.pop()
        return cells

    fitting = (one for one in default_delimiter + _DELIMITERS if len(first_row(one)) == len(columns))
    delimiter = default_delimiter if len(columns) == 1 else next(fitting, None)
    if delimiter is None:
        count = max(len(first_row(one)) for one in _DELIMITERS)
        cause = f"--columns names {len(columns)} columns, but the first row has {count}"
        raise InputError(cause, "name each one, and remove any title above the table").at(f"{name}:{start + 1}")
    cells = map(normal_name, first_row(delimiter))
    same = [cell == normal_name(column) for cell, column in zip(cells, columns, strict=False)]
    if all(same):
        layout.note(f"the first row of {name} repeats --columns, so it is skipped as a header")
        start += 1
    elif any(is_same and len(column) > 1 for is_same, column in zip(same, columns, strict=False)):
        layout.note(f"the first row of {name} is read as a prompt; if it is a header, remove --columns")
    is_fenced = any(line.startswith(FENCE) for line in read[:start])
    line = read[-1] if len(columns) > 1 else ""  # The commas in a lone column are not delimiters, spaced or not.
    return _Header(list(columns), delimiter, start, line, (0, 0), is_fenced), read[start:]


def parse_columns(typed: str | None) -> list[str]:
    """The names in the value of `--columns`. An empty name leaves its column out."""
    columns = [column.strip() for column in typed.split(",")] if typed is not None else []
    names = [normal_name(column) for column in columns if column]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise DecodeError(f"--columns names {repeated[0]} twice", "rename one")
    return columns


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
