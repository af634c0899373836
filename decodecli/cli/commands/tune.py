from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Annotated

import typer

from decodecli import DecodeError
from decodecli.cli.batch_run import BatchRun
from decodecli.cli.destination import Destination
from decodecli.cli.options.grid import GridOptions, announce_seed, cells_of, report_console, with_one_seed
from decodecli.cli.options.inputs import InputOptions, Prompts, read_prompts
from decodecli.cli.options.model import ModelsOptions
from decodecli.cli.options.output import JobOptions, OutputOptions
from decodecli.cli.options.profiles import KeyOptions
from decodecli.cli.options.report import ReportOptions
from decodecli.cli.options.server import ServerOptions
from decodecli.cli.options.study import StudyOptions
from decodecli.cli.report_output import save_winner
from decodecli.cli.study_outputs import StudyOutputs, dry_run
from decodecli.cli.terminal import say
from decodecli.cli.typer_app import option
from decodecli.prompts.prompt import Prompt
from decodecli.records.saved import Saved
from decodecli.render import report_view
from decodecli.render.page import SweepPage
from decodecli.study.race import HOLDOUT
from decodecli.study.study import Study
from decodecli.study.tuning import Tuning
from decodecli.study.winner import is_a_saved_winner


def tune(
    context: typer.Context,
    files: StudyOptions,
    inputs: InputOptions,
    model: ModelsOptions,
    grid: GridOptions,
    keys: KeyOptions,
    output: OutputOptions,
    job: JobOptions,
    server: ServerOptions,
    reporting: ReportOptions,
    metric: Annotated[
        str | None, option("Tuning", "The metric to optimise. With --grade, the default is accuracy.", metavar="NAME")
    ] = None,
    holdout: Annotated[
        float, option("Tuning", f"The share of prompts to hold out. Default: {HOLDOUT}.", metavar="SHARE")
    ] = HOLDOUT,
    save: Annotated[Path | None, option("Tuning", "Save the winner as a profile.", metavar="FILE")] = None,
) -> int:
    """Find a grid's best settings, and check them on held-out prompts.

    Examples:
        decode tune --prompts q.jsonl -p min_p --grid min_p=0.05,0.1 --grade number
        decode tune --prompts q.jsonl -p greedy -p beam --metric chrf --save a.yaml
    """
    study = _study(reporting, metric)
    cells, picked_seed = with_one_seed(cells_of(context, grid, keys, model, inputs), output, job)
    study.expect(cells)
    tuning = Tuning(study, [cell.name for cell in cells], cells[0].common.seed or 0, holdout)
    prompts = read_prompts(inputs, cells, job.shard, files.study)
    _enter_prompts(tuning, prompts)
    if grid.dry_run:
        return dry_run(context, files, output, cells, prompts, picked_seed)

    announce_seed(picked_seed, job)
    report = cache(tuning.report)
    piped_format = "jsonl" if output.out else "table"
    saved_before = job.resume and save is not None and is_a_saved_winner(save)
    with (
        Destination(save, overwrite=output.overwrite or saved_before) as profile_file,
        StudyOutputs(context, files, output, job) as outputs,
    ):
        with BatchRun(cells, prompts, inputs, output, job).open(piped_format, picked_seed=picked_seed) as batch:
            if batch.format == "text":
                raise DecodeError(
                    "text has a line for every prompt and cell, but tune skips some", "use --out FILE.jsonl"
                )
            outputs.check_axes(reporting, batch.format)
            for saved in batch.saved_records():
                study.add(saved)
            batch.record_fields = outputs.save_study(cells, picked_seed, batch.load(model, server).runtimes)
            batch.start(model, server, page=partial(SweepPage, report), all_run=False)
            for round_prompts, names in _rounds(tuning, list(batch.prompts_left())):
                for record in batch.generate(round_prompts, [cell for cell in cells if cell.name in names]):
                    study.add(Saved(f"prompt {record.id}", batch.write(record).to_dict()))

        console = report_console(output, piped_format)
        report_view.show(console, report())
        made = sum(len(cell.every_sample()) for cell in study.collection.cells.values())
        in_a_sweep = sum(cell.outputs for cell in cells) * sum(map(len, tuning.race.prompts))
        report_view.show_race(console, tuning, made, in_a_sweep)
        outputs.write_reports(report())
        if save and not save_winner(report(), profile_file):
            say(f"{save} was not written, since no cell won; try other values, more prompts or another metric", "error")
            return 1
    return batch.status


def _rounds(tuning: Tuning, prompts: list[Prompt]) -> Iterator[tuple[list[Prompt], Sequence[str]]]:
    """The prompts and the names of the cells for each round. A round is chosen from the results of those before it."""
    # A prompt that could not be read is in no round of the race, but it still gets a record that says why.
    if broken := [prompt for prompt in prompts if prompt.error]:
        yield broken, [tuning.baseline]
    by_id = {prompt.id: prompt for prompt in prompts if not prompt.error}
    for trial in tuning.trials():
        if tuning.race.rounds:
            say(report_view.round_note(tuning, tuning.race.rounds[-1]))
        yield [by_id[prompt_id] for prompt_id in trial.prompts], trial.cells


def _study(reporting: ReportOptions, metric: str | None) -> Study:
    if reporting.cut_references:
        raise DecodeError("--cut-references needs every cell's outputs, which a race does not make", "use sweep")
    if metric is not None and reporting.sort not in (None, metric):
        raise DecodeError("--metric and --sort both say what is best", "keep one")
    metric = metric or reporting.sort or ("accuracy" if reporting.grade else None)
    return Study(**vars(replace(reporting, sort=metric)))


def _enter_prompts(tuning: Tuning, prompts: Prompts) -> None:
    if isinstance(prompts, Prompt):
        raise DecodeError("one prompt cannot tell cells apart", "give tune many, with --prompts FILE")
    tuning.split_prompts(prompts.preview())
    racing, held_out = tuning.race.prompts
    say(f"racing {len(tuning.cells):,} cells on up to {len(racing):,} prompts, with {len(held_out):,} held out")
    if tuning.study.settings.baseline is None:
        say(f"the baseline is the first cell, {tuning.baseline}; --baseline names another")
