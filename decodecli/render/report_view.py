"""A report in the terminal."""

from collections.abc import Iterator, Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text

from decodecli.render import parts
from decodecli.render.report_tables import Block, Column, Sheet, facts, further_sheets, legend, main_sheet, width_of
from decodecli.render.safe import inline
from decodecli.study.report import Report

_NARROWEST_PROMPT = 20


def show(console: Console, report: Report) -> None:
    console.print(Text(inline(report.verdict.sentence), "bold"))
    console.print(parts.facts(*facts(report)))

    leading = next(iter(main_sheet(report).blocks.values()), [])
    name_room = min(console.width // 2, console.width - width_of(leading))
    sheet = main_sheet(report, name_room=name_room)
    bands = list(_bands(sheet, console.width))
    if not report.asked:
        del bands[1:]
    for band in bands:
        console.print()
        console.print(_table(sheet.names, band))
    console.print()
    hint = [] if report.asked else ["--metrics all shows more."]
    console.print(parts.facts(" ".join([*legend(report, [column for band in bands for column in band]), *hint])))

    for further in further_sheets(report, name_room=name_room):
        console.print()
        console.print(Text(further.heading or "", "bold"))
        if further.rows:
            for number, band in enumerate(_bands(further, console.width)):
                if number:
                    console.print()
                console.print(_table(further.names, band))
        elif further.lines:
            console.print(_list(further, console.width))


def _bands(sheet: Sheet, width: int) -> Iterator[Block]:
    """As many blocks in each as fit beside the names."""
    room = width + 2 - width_of(sheet.names)
    band: Block = []
    for block in sheet.blocks.values():
        if band and width_of(band + block) > room:
            yield band
            band = []
        band = band + block
    yield band


def _table(names: Sequence[Column], others: Sequence[Column]) -> Table:
    """Where they do not fit, the names fold and the numbers stay whole."""
    columns = [*names, *others]
    table = parts.table(*(f">{column.title}" if column.numeric else column.title for column in columns))
    for drawn, column in zip(table.columns, columns, strict=True):
        drawn.no_wrap = column.numeric
        if column.quiet:
            drawn.style = drawn.header_style = "dim not bold"
    for line in zip(*(column.cells for column in columns), strict=True):
        parts.add_row(table, *line)
    return table


def _list(sheet: Sheet, width: int) -> Table:
    """A line for each prompt, with as much of the prompt as there is room for."""
    *columns, last = sheet.columns
    if last.title == "prompt":
        room = max(width - width_of(columns), _NARROWEST_PROMPT)
        cells = [cell if len(cell) <= room else f"{cell[: room - 1]}…" for cell in last.cells]
        last = Column(last.title, cells, numeric=False, quiet=True)
    return _table(columns, [last])
