"""Tables in one style, each with a legend that explains its column names."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.table import Table
from rich.text import Text

from decodecli.render.safe import inline

GAP = 2  # The spaces between two columns.


@dataclass
class TableColumn:
    title: str
    cells: Sequence[str | Text]
    meaning: str = ""  # A few words for the legend. An obvious column has none.
    numeric: bool = True
    dim: bool = False

    def __post_init__(self) -> None:
        self.title = inline(self.title)
        self.cells = [inline(cell) if isinstance(cell, str) else cell for cell in self.cells]


def text_column(title: str, cells: Sequence[str | Text], meaning: str = "") -> TableColumn:
    return TableColumn(title, cells, meaning, numeric=False)


def non_empty(columns: Iterable[TableColumn]) -> list[TableColumn]:
    return [column for column in columns if any(column.cells)]


def width_of(columns: Iterable[TableColumn]) -> int:
    """The width of some columns, including a gap for each."""
    return sum(GAP + max(cell_len(str(cell)) for cell in (column.title, *column.cells)) for column in columns)


def split_to_fit(groups: Iterable[list[TableColumn]], room: int) -> Iterator[list[TableColumn]]:
    """Spread groups of columns over as many tables as they need. A group is never split."""
    columns: list[TableColumn] = []
    for group in groups:
        if columns and width_of(columns + group) > room + GAP:
            yield columns
            columns = []
        columns = columns + group
    yield columns


def draw_table(columns: Sequence[TableColumn], caption: str = "", *, fold_numbers: bool = True) -> Table:
    """Long words fold onto further lines, so that nothing is cut off."""
    drawn = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True, header_style="bold")
    for column in columns:
        style = "dim not bold" if column.dim else ""
        drawn.add_column(Text(column.title), header_style=style, style=style, overflow="fold")
        if column.numeric:
            drawn.columns[-1].justify = "right"
            drawn.columns[-1].no_wrap = not fold_numbers
    for cells in zip(*(column.cells for column in columns), strict=True):
        drawn.add_row(*(cell if isinstance(cell, Text) else Text(cell) for cell in cells))
    if caption:
        drawn.caption = Text(caption, "dim italic")
        drawn.caption_justify = "left"
    return drawn


def legend_of(columns: Iterable[TableColumn]) -> str:
    return inline(" · ".join(dict.fromkeys(f"{one.title}: {one.meaning}" for one in columns if one.meaning)))


class TablePrinter:
    """Prints a command's tables, and explains each column only under the first table that has it."""

    def __init__(self, console: Console) -> None:
        self._console = console
        self._explained: set[tuple[str, str]] = set()

    def print(
        self, columns: Sequence[TableColumn], caption: str = "", *, fold_numbers: bool = True, dim_rows: int = 0
    ) -> None:
        """The first `dim_rows` rows are dimmed."""
        table = draw_table(columns, caption, fold_numbers=fold_numbers)
        for row in table.rows[:dim_rows]:
            row.style = "dim"
        self._console.print(table)
        self.explain(columns)

    def explain(self, columns: Sequence[TableColumn]) -> None:
        if legend := legend_of(one for one in columns if (one.title, one.meaning) not in self._explained):
            self._console.print(Text(legend, "dim"))
        self._explained.update((column.title, column.meaning) for column in columns)
