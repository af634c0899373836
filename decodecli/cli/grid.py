"""What `sweep` and `tune` share: the cells of a grid, their one seed, and the count of their work."""

import secrets
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

import typer
from rich.console import Console

from decodecli.cli.cells import read_cells
from decodecli.cli.inputs import Prompts
from decodecli.cli.options.inputs import InputOptions
from decodecli.cli.options.jobs import JobOptions
from decodecli.cli.options.model import ModelsOptions
from decodecli.cli.options.output import OutputOptions
from decodecli.cli.options.profiles import KeyOptions, profile_option
from decodecli.cli.terminal import make_console, say
from decodecli.jobs.resume import saved_seed
from decodecli.profiles.files import MAIN_FILES, Setting
from decodecli.profiles.profile import Profile, build
from decodecli.profiles.resolve import ProfileSpec
from decodecli.prompts.prompt import Prompt
from decodecli.render import parts


@dataclass
class GridOptions:
    profile: Annotated[list[str] | None, profile_option("May be repeated. Default: the six main strategies.")] = None
    grid: Annotated[
        list[str] | None,
        typer.Option(
            metavar="KEY=VALUES", help="top_p=0.5,0.9 or temperature=0.7:1.3:0.3 or a YAML file; may be repeated."
        ),
    ] = None
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Check every cell and count the work; load no model.")] = (
        False
    )


def cells_of(options: GridOptions, keys: KeyOptions, models: ModelsOptions, inputs: InputOptions) -> list[Profile]:
    flags = keys.settings()
    specs: Sequence[ProfileSpec] = options.profile or ([{"extends": "sample"}] if "strategy" in flags else MAIN_FILES)
    return read_cells(specs, flags, models, inputs, options.grid or ())


def with_one_seed(cells: list[Profile], output: OutputOptions, job: JobOptions) -> tuple[list[Profile], int | None]:
    """The cells, under common noise, and the seed if one had to be picked."""
    if all(cell.common.seed is not None for cell in cells):
        return cells, None
    seed = saved_seed(output.out) if job.resume else None
    if seed is None:
        seed = secrets.randbits(32)
    say(f"seed {seed}; give every shard the same --seed" if job.shard else f"seed {seed}")
    return [build(cell.name, {"seed": Setting(seed, "the sweep")} | cell.given) for cell in cells], seed


def report_console(output: OutputOptions, piped_format: str) -> Console:
    """Standard output, unless the records have taken that."""
    chosen: str = output.output_format
    if chosen == "auto":
        chosen = "table" if sys.stdout.isatty() else piped_format
    in_a_file = output.out is not None and str(output.out) != "-"
    return make_console(sys.stdout if in_a_file or chosen == "table" else sys.stderr)


def count_work(cells: Sequence[Profile], prompts: Prompts) -> int:
    listed = [prompts] if isinstance(prompts, Prompt) else prompts
    total = failed = 0
    for prompt in listed:
        total += 1
        if prompt.error:
            failed += 1
            say(prompt.error, "error")
    table = parts.table("cell", ">outputs", ">most new tokens")
    work = [
        (cell.outputs * total, cell.common.num_return_sequences * cell.common.max_new_tokens * total) for cell in cells
    ]
    for cell, (outputs, tokens) in zip(cells, work, strict=True):
        cell.selection.check_installed()
        parts.add_row(table, cell.name, f"{outputs:,}", f"{tokens:,}")
    outputs, tokens = map(sum, zip(*work, strict=True))
    console = make_console()
    console.print(table)
    sizes = f"{parts.counted(len(cells), 'cell')} on {parts.counted(total, 'prompt')}"
    console.print(f"\n{sizes}: {parts.counted(outputs, 'record')}, at most {parts.counted(tokens, 'new token')}")
    return int(bool(failed))
