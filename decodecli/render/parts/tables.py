"""Tables in one style."""

from collections.abc import Mapping

from rich import box
from rich.table import Table
from rich.text import Text

from decodecli.render.safe import inline


def table(*columns: str) -> Table:
    """A column whose title starts with > is right-aligned. Long words fold; nothing is cut."""
    built = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True, header_style="bold")
    for title in columns:
        if title.startswith(">"):
            built.add_column(Text(title[1:]), justify="right", overflow="fold")
        else:
            built.add_column(Text(title), overflow="fold")
    return built


def add_row(target: Table, *cells: str | Text) -> None:
    target.add_row(*map(_as_text, cells))


def table_of(first: str, rows: Mapping[str, Mapping[str, str]]) -> Table:
    """A row for each name, from its cells by title. `first` is the title above the names. Cells may be missing."""
    titles = max((list(cells) for cells in rows.values()), key=len)
    built = table(first, *titles)
    for name, cells in rows.items():
        add_row(built, name, *(cells.get(title, "") for title in titles))
    return built


def _as_text(cell: str | Text) -> Text:
    return cell if isinstance(cell, Text) else Text(inline(cell))
