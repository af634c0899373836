import secrets
import sys
from collections.abc import Sequence
from typing import Annotated

import typer

from decodecli.cli.cells import read_cells
from decodecli.cli.decoding import decode_prompts
from decodecli.cli.inputs import Prompts, read_prompts
from decodecli.cli.options.groups import with_groups
from decodecli.cli.options.inputs import InputOptions
from decodecli.cli.options.jobs import JobOptions
from decodecli.cli.options.model import ModelsOptions
from decodecli.cli.options.output import OutputOptions
from decodecli.cli.options.profiles import KeyOptions, profile_option
from decodecli.cli.options.report import ReportOptions
from decodecli.cli.terminal import make_console, say
from decodecli.jobs.resume import saved_seed
from decodecli.profiles.files import MAIN_FILES, Setting
from decodecli.profiles.profile import Profile, build
from decodecli.profiles.resolve import ProfileSpec
from decodecli.prompts.prompt import Prompt
from decodecli.render import parts, report_view
from decodecli.study.study import Study


@with_groups
def sweep(
    inputs: InputOptions,
    model: ModelsOptions,
    keys: KeyOptions,
    output: OutputOptions,
    job: JobOptions,
    reporting: ReportOptions,
    profile: Annotated[list[str] | None, profile_option("May be repeated. Default: the six main strategies.")] = None,
    grid: Annotated[
        list[str] | None,
        typer.Option(
            metavar="KEY=VALUES", help="top_p=0.5,0.9 or temperature=0.7:1.3:0.3 or a YAML file; may be repeated."
        ),
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Check every cell and count the work; load no model.")
    ] = False,
) -> int:
    """Decode many prompts under a grid of settings, and end with a report.

    Examples:
        decode sweep --prompts q.jsonl -p top_p --grid top_p=0.5,0.9 -o runs.jsonl
    """
    study = Study(**vars(reporting))
    flags = keys.settings()
    specs: Sequence[ProfileSpec] = profile or ([{"extends": "sample"}] if "strategy" in flags else MAIN_FILES)
    cells = read_cells(specs, flags, model, inputs, grid or ())
    if dry_run:
        return _count(cells, read_prompts(inputs, cells, job.shard))

    seed = None
    if any(cell.common.seed is None for cell in cells):
        seed = saved_seed(output.out) if job.resume else None
        seed = secrets.randbits(32) if seed is None else seed
        say(f"seed {seed}; give every shard the same --seed" if job.shard else f"seed {seed}")
        cells = [build(cell.name, {"seed": Setting(seed, "the sweep")} | cell.given) for cell in cells]
    if output.out is None and output.output_format == "auto" and sys.stdout.isatty():
        say("the records are not being kept; pass --out FILE.jsonl for that")

    status = decode_prompts(
        cells, model, inputs, output, job, piped_format="jsonl", view=None, picked_seed=seed, tap=study.add
    )
    if study.collection.cells:
        only_report = output.output_format == "table" or (output.output_format == "auto" and sys.stdout.isatty())
        records_on_stdout = output.out is None and not only_report
        report_view.show(make_console(sys.stderr if records_on_stdout else sys.stdout), study.report())
    return status


def _count(cells: Sequence[Profile], prompts: Prompts) -> int:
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
