"""Writes a report in any format, and its winner as a profile. `report`, `sweep` and `tune` all do this."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from decodecli import Report
from decodecli.cli import live
from decodecli.cli.destination import Destination, format_by_suffix
from decodecli.cli.options.report import ReportOptions
from decodecli.cli.terminal import say
from decodecli.errors import needs_extra
from decodecli.render import page, plots, report_files, report_view
from decodecli.render.report_tables import one_prompt_remark
from decodecli.study.study import Progress
from decodecli.study.winner import as_profile, depended_on

_WRITERS: dict[str, Callable[[Report], str]] = {
    "json": report_files.as_json,
    "jsonl": report_files.as_json_line,
    "csv": report_files.as_csv,
    "markdown": report_files.as_markdown,
    "latex": report_files.as_latex,
    "html": page.report_page,
}
_ENDINGS = {
    **{f".{name}": name for name in ("json", "jsonl", "csv", "markdown", "html", *plots.FIGURE_FORMATS)},
    **{".txt": "table", ".md": "markdown", ".tex": "latex", ".htm": "html", ".ndjson": "jsonl"},
}
_WITH_FIGURES = ("html", *plots.FIGURE_FORMATS)


def report_format(path: Path | None, asked: str = "auto") -> str:
    """The format that was asked for, or else the one that the file's ending names."""
    chosen = format_by_suffix(path, _ENDINGS, "a report cannot be written as") if asked == "auto" else asked
    if chosen in _WITH_FIGURES:
        needs_extra("matplotlib", "metrics")
    return chosen


def note_unused_axes(options: ReportOptions, formats: Iterable[str], flag: str = "--out") -> None:
    if options.x and not any(chosen in _WITH_FIGURES for chosen in formats):
        say(f"--x and --y are for a figure, but none is written; add {flag} FILE.svg, .pdf, .png or .html")


def write_report(found: Report, chosen: str, destination: Destination) -> None:
    if chosen == "table":
        report_view.show(destination.console(), found)
    elif chosen in plots.FIGURE_FORMATS:
        destination.write_bytes(plots.as_figure(found, chosen))
    else:
        destination.write(_WRITERS[chosen](found))
    for remark in one_prompt_remark(found) if chosen == "csv" else ():  # A CSV file has no place for it.
        say(remark)


def save_winner(found: Report, destination: Destination) -> bool:
    """Write the report's winner as a profile. Returns False if it has no winner."""
    if found.winner is None:
        return False
    cell = found.collection.cells[found.winner]
    destination.write(as_profile(cell, found))
    for condition in depended_on(cell):
        say(f"the winner's score also depended on {condition}")
    return True


@contextmanager
def judging_bar() -> Iterator[Progress]:
    """The bar appears with the first score, when the total is known."""
    bars: list[live.Display] = []
    with ExitStack() as stack:

        def advance(done: int, total: int) -> None:
            if not bars:
                bars.append(stack.enter_context(live.progress_bar(total, None, "judging")))
            bars[0].advance()

        yield advance
