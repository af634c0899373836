import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Annotated

import typer

from decodecli import DecodeError, Output, Report
from decodecli.cli import live, signals
from decodecli.cli.batch_run import BatchRun, Models
from decodecli.cli.options.grid import GridOptions, announce_seed, cells_of, report_console, saved_job, with_one_seed
from decodecli.cli.options.inputs import InputOptions, Prompts, read_prompts
from decodecli.cli.options.model import ModelsOptions, refuse_servers
from decodecli.cli.options.output import JobOptions, OutputOptions
from decodecli.cli.options.profiles import KeyOptions
from decodecli.cli.options.report import ReportOptions
from decodecli.cli.options.server import ServerOptions
from decodecli.cli.options.study import StudyOptions
from decodecli.cli.report_output import judging_bar
from decodecli.cli.study_outputs import StudyOutputs, dry_run
from decodecli.cli.terminal import say
from decodecli.cli.typer_app import option
from decodecli.profiles.profile import Profile
from decodecli.prompts.prompt import Prompt
from decodecli.records.saved import Saved
from decodecli.render import report_view
from decodecli.render.page import SweepPage
from decodecli.study.matching import Matching, Solution
from decodecli.study.study import Study


def sweep(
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
    match: Annotated[
        str | None,
        option("Decoding", "Tune each sampler to the same entropy first, as in entropy=2.0.", metavar="entropy=NATS"),
    ] = None,
    judge: Annotated[str | None, option("Report", "Measure coherence with this model.", metavar="MODEL")] = None,
) -> int:
    """Decode many prompts under a grid of settings, and report.

    Examples:
        decode sweep --prompts q.jsonl -p top_p --grid top_p=0.5,0.9 -o runs.jsonl
    """
    study = Study(**vars(reporting))
    refuse_servers([judge], "a judge")
    if judge is None and study.needs_judge:
        raise DecodeError("coherence is measured by a judge", "add --judge MODEL")
    cells, picked_seed = with_one_seed(cells_of(context, grid, keys, model, inputs), output, job)
    study.expect(cells)
    study.check_names([cell.name for cell in cells])
    matching = None if match is None else Matching(match, cells, study.settings.baseline)
    prompts = read_prompts(inputs, cells, job.shard, files.study)
    if isinstance(prompts, Prompt):
        study.check_prompts([prompts])
    elif prompts.total:  # A pipe's prompts are not known yet, so only a file's can be checked now.
        study.check_prompts(prompts.preview())
    elif matching and job.shard and prompts.total is None:
        raise DecodeError("every shard must match on all the prompts, which a pipe cannot give twice", "use a file")
    if grid.dry_run:
        if matching:
            say(matching.plan)
        return dry_run(context, files, output, cells, prompts, picked_seed)

    announce_seed(picked_seed, job)
    if not (output.out or files.report) and output.output_format == "auto" and sys.stdout.isatty():
        say("the records are not being kept; pass --out FILE.jsonl for that")
    report = cache(partial(_report, study, judge, model.device))
    solution = saved_job(output, job).get("matched")
    to_run = matching.cells(solution) if matching and solution else cells
    batch = BatchRun(to_run, prompts, inputs, output, job)
    with StudyOutputs(context, files, output, job) as outputs:
        with batch.open("jsonl", picked_seed=picked_seed, match=match):
            outputs.check_axes(reporting, batch.format)
            for saved in batch.saved_records():
                study.add(saved)
            models = batch.load(model, server)
            batch.record_fields = outputs.save_study(cells, picked_seed, models.runtimes)
            if matching:
                every_prompt = read_prompts(inputs, cells, None, files.study) if job.shard and not solution else prompts
                solution = solution or _solve(matching, models, every_prompt, inputs)
                to_run = matching.cells(solution)
                batch.use_matched(to_run, solution)
                study.settings = replace(study.settings, baseline=matching.baseline(solution))
            batch.start(model, server, page=partial(SweepPage, report))
            for record in batch.generate(batch.prompts_left(), to_run):
                study.add(Saved(f"prompt {record.id}", batch.write(record).to_dict()))
        if study.collection.cells:
            report_view.show(report_console(output, "jsonl"), report())
            outputs.write_reports(report())
    return batch.status


def _report(study: Study, judge: str | None, device: str) -> Report:
    with judging_bar() as progress:
        return study.report(judge, device, progress)


def _solve(matching: Matching, models: Models, prompts: Prompts, inputs: InputOptions) -> Solution:
    with live.progress_bar(None, None, "matching") as bar:

        def generate(draws: Iterable[Prompt], cells: Sequence[Profile]) -> Iterator[Output]:
            outputs = models.generate(iter(draws), cells, alternatives=0, truncate=inputs.truncate)
            for record in signals.uninterrupted(outputs):
                bar.advance()
                yield record

        return matching.solve([prompts] if isinstance(prompts, Prompt) else prompts.preview(), generate)
