from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Literal

import typer

import decodecli
from decodecli import DecodeError, Report
from decodecli.cli import guard, live
from decodecli.cli.destination import Destination, format_by_suffix
from decodecli.cli.options.output import FileOptions
from decodecli.cli.options.report import ReportOptions
from decodecli.cli.terminal import say
from decodecli.cli.typer_app import option
from decodecli.errors import needs_extra
from decodecli.render import page, plots, report_files, report_view
from decodecli.render.report_tables import one_prompt_remark
from decodecli.study.study import Progress
from decodecli.study.winner import as_profile, depended_on, winner_note

ReportFormat = Literal["auto", "table", "json", "csv", "markdown", "latex", "html", "pdf", "svg", "png"]

_NEEDS_BEST = "--save needs --best METRIC, such as --best chrf, or --best PROFILE"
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


def report(
    files: Annotated[list[str], typer.Argument(help="Records, any JSON Lines with `text`, or - for stdin.")],
    options: ReportOptions,
    file: FileOptions,
    field: Annotated[
        list[str] | None,
        option("Input", "Read another tool's field, as in text=response. May be repeated.", metavar="NAME=SOURCE"),
    ] = None,
    seed: Annotated[int, option("Report", "The seed of the bootstrap. Default: 0.", min=0, metavar="N")] = 0,
    judge: Annotated[str | None, option("Model", "Measure coherence with this model.", metavar="MODEL")] = None,
    device: Annotated[str, option("Model", "The judge's device: auto, cpu, cuda, cuda:N or mps.")] = "auto",
    output_format: Annotated[
        ReportFormat,
        option(
            "Output",
            "table, json, csv, markdown, latex or html. Figures: pdf, svg or png.",
            "--format",
            metavar="FORMAT",
        ),
    ] = "auto",
    best: Annotated[
        str | None, option("Output", "Pick the winner by this metric, or by its name.", metavar="METRIC")
    ] = None,
    save: Annotated[Path | None, option("Output", "Save the winner as a profile.", metavar="FILE")] = None,
) -> int:
    """Grade and measure saved outputs, and say which setting is best.

    Examples:
        decode report runs.jsonl --grade number --baseline greedy
        decode report runs.jsonl --grade exact --by topic -o report.html
    """
    if save and best is None:
        best = options.sort or ("accuracy" if options.grade else None)
    if save and best is None and not options.calibrate:
        raise DecodeError(_NEEDS_BEST)
    guard.protect(*files)
    chosen = (
        format_by_suffix(file.out, _ENDINGS, "a report cannot be written as")
        if output_format == "auto"
        else output_format
    )
    if chosen in ("html", *plots.FIGURE_FORMATS):
        needs_extra("matplotlib", "metrics")

    with (
        Destination(file.out, overwrite=file.overwrite) as destination,
        Destination(save, overwrite=file.overwrite) as profile_file,
    ):
        if chosen in ("pdf", "png") and destination.is_terminal:
            raise DecodeError(f"a terminal cannot show {chosen}", f"pass --out FILE.{chosen}")
        with _judging_bar() as progress:
            found = decodecli.report(
                files,
                field=field or (),
                **vars(options),
                best=best,
                seed=seed,
                judge=judge,
                device=device,
                progress=progress,
            )
        if save and best is None:
            found = _with_evident_winner(found)
        _write(found, chosen, destination)
        for remark in one_prompt_remark(found) if chosen == "csv" else ():  # A CSV file has no place for it.
            say(remark)
        if found.winner:
            say(winner_note(found))
        if save and not save_winner(found, profile_file):
            say(f"{save} was not written; to save one of the cells anyway, name it with --best", "error")
            return 1
    return 0


def _with_evident_winner(found: Report) -> Report:
    """A calibration can be saved with no `--best`, if there is one cell, or if one is the most accurate."""
    names = [name for name, cell in found.collection.cells.items() if cell is not found.collection.reference_cell]
    if len(names) > 1 and found.grade:
        names = found.verdict.best
    if len(names) != 1:
        raise DecodeError(_NEEDS_BEST)
    return replace(found, winner=names[0])


def save_winner(found: Report, destination: Destination) -> bool:
    """Write the report's winner as a profile. Returns False if it has no winner."""
    if found.winner is None:
        return False
    cell = found.collection.cells[found.winner]
    destination.write(as_profile(cell, found))
    for condition in depended_on(cell):
        say(f"the winner's score also depended on {condition}")
    return True


def _write(found: Report, chosen: str, destination: Destination) -> None:
    if chosen == "table":
        report_view.show(destination.console(), found)
    elif chosen in plots.FIGURE_FORMATS:
        destination.write_bytes(plots.as_figure(found, chosen))
    else:
        destination.write(_WRITERS[chosen](found))


@contextmanager
def _judging_bar() -> Iterator[Progress]:
    """The bar appears with the first score, when the total is known."""
    bars: list[live.Display] = []
    with ExitStack() as stack:

        def advance(done: int, total: int) -> None:
            if not bars:
                bars.append(stack.enter_context(live.progress_bar(total, None, "judging")))
            bars[0].advance()

        yield advance
