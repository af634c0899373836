"""The options that `sweep` and `tune` share: the grid, the one seed of its cells, and `--dry-run`."""

import secrets
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any

import typer
from rich.console import Console

from decodecli.cli.options.cells import read_cells
from decodecli.cli.options.inputs import InputOptions, Prompts
from decodecli.cli.options.model import ModelsOptions
from decodecli.cli.options.output import JobOptions, OutputOptions
from decodecli.cli.options.profiles import KeyOptions, profile_option
from decodecli.cli.study_file.reading import study_file_of
from decodecli.cli.terminal import make_console, say
from decodecli.cli.typer_app import option
from decodecli.jobs.resume import whole_records
from decodecli.profiles.files import MAIN_FILES, Setting
from decodecli.profiles.profile import Profile, build
from decodecli.profiles.resolve import ProfileSpec
from decodecli.prompts.prompt import Prompt
from decodecli.render.parts import counted
from decodecli.render.report_tables import settings_column
from decodecli.render.tables import TableColumn, draw_table, text_column
from decodecli.study.cells import Cell


@dataclass
class GridOptions:
    profile: Annotated[
        list[str] | None, profile_option("A profile to try. May be repeated. Default: the main six.")
    ] = None
    grid: Annotated[
        list[str] | None,
        option(
            "Decoding",
            "Values to try, as in top_p=0.5,0.9. Also START:STOP:STEP, or a YAML file. May be repeated.",
            metavar="KEY=VALUES",
        ),
    ] = None
    template_name: Annotated[
        list[str] | None,
        option("Input", "A short name for a --template. Give one for each, in the same order.", metavar="NAME"),
    ] = None
    dry_run: Annotated[bool, option("Other", "Check and count the work, without a model.", "--dry-run")] = False


def cells_of(
    context: typer.Context, options: GridOptions, keys: KeyOptions, models: ModelsOptions, inputs: InputOptions
) -> list[Profile]:
    flags = keys.settings()
    specs: Sequence[ProfileSpec] = options.profile or ([{"extends": "sample"}] if "strategy" in flags else MAIN_FILES)
    cells = read_cells(specs, flags, models, inputs, options.grid or (), options.template_name or ())
    source = study_file_of(context)
    return [replace(cell, name=source.as_written(cell.name)) for cell in cells] if source else cells


def saved_job(output: OutputOptions, job: JobOptions) -> dict[str, Any]:
    """The field `job` of the run that is being resumed, which holds what that run picked or solved for."""
    match next(whole_records(output.out), None) if job.resume and output.out and output.out.is_file() else None:
        case (_, {"job": dict(saved)}), _:
            return saved
    return {}


def with_one_seed(cells: list[Profile], output: OutputOptions, job: JobOptions) -> tuple[list[Profile], int | None]:
    """Give the cells one seed, so that they use the same random numbers. Also returns the seed if it was picked."""
    if all(cell.common.seed is not None for cell in cells):
        return cells, None
    seed = saved_job(output, job).get("seed")
    if type(seed) is not int:
        seed = secrets.randbits(32)
    return [build(cell.name, {"seed": Setting(seed, "the sweep")} | cell.given) for cell in cells], seed


def announce_seed(picked: int | None, job: JobOptions) -> None:
    if picked is not None:
        say(f"seed {picked}; give every shard the same --seed" if job.shard else f"seed {picked}")


def report_console(output: OutputOptions, piped_format: str) -> Console:
    """The console for the report: standard output, or standard error if the records go to standard output."""
    chosen: str = output.output_format
    if chosen == "auto":
        chosen = "table" if sys.stdout.isatty() else piped_format
    in_a_file = output.out is not None and str(output.out) != "-"
    return make_console(sys.stdout if in_a_file or chosen == "table" else sys.stderr)


def count_work(cells: Sequence[Profile], prompts: Prompts) -> int:
    """Print the table of `--dry-run`, and return the exit status."""
    listed = [prompts] if isinstance(prompts, Prompt) else prompts
    total = failed = 0
    for prompt in listed:
        total += 1
        if prompt.error:
            failed += 1
            say(str(prompt.error), "error")
    for cell in cells:
        cell.selection.check_installed()
    outputs = [cell.outputs * total for cell in cells]
    tokens = [cell.common.num_return_sequences * cell.common.max_new_tokens * total for cell in cells]
    columns = [
        text_column("cell", [cell.name for cell in cells]),
        TableColumn("outputs", [f"{count:,}" for count in outputs]),
        TableColumn("most new tokens", [f"{count:,}" for count in tokens]),
        *settings_column([Cell(one.name, settings=one.settings | {"template": one.about.template}) for one in cells]),
    ]
    console = make_console()
    console.print(draw_table(columns))
    sizes = f"{counted(len(cells), 'cell')} on {counted(total, 'prompt')}"
    console.print(f"\n{sizes}: {counted(sum(outputs), 'record')}, at most {counted(sum(tokens), 'new token')}")
    return int(bool(failed))
