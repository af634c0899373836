from dataclasses import replace
from pathlib import Path
from typing import Annotated, Literal

import typer

import decodecli
from decodecli import DecodeError, Report
from decodecli.cli import guard
from decodecli.cli.destination import Destination
from decodecli.cli.options.output import FileOptions
from decodecli.cli.options.report import ReportOptions
from decodecli.cli.report_output import judging_bar, note_unused_axes, report_format, save_winner, write_report
from decodecli.cli.terminal import say
from decodecli.cli.typer_app import option
from decodecli.study.winner import winner_note

ReportFormat = Literal["auto", "table", "json", "csv", "markdown", "latex", "html", "pdf", "svg", "png"]

_NEEDS_BEST = "--save needs --best METRIC, such as --best chrf, or --best PROFILE"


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
    chosen = report_format(file.out, output_format)
    note_unused_axes(options, [chosen])

    with (
        Destination(file.out, overwrite=file.overwrite) as destination,
        Destination(save, overwrite=file.overwrite) as profile_file,
    ):
        if chosen in ("pdf", "png") and destination.is_terminal:
            raise DecodeError(f"a terminal cannot show {chosen}", f"pass --out FILE.{chosen}")
        with judging_bar() as progress:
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
        write_report(found, chosen, destination)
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
