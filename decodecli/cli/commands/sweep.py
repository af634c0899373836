import sys
from functools import cache, partial

from decodecli.cli.batch_run import BatchRun
from decodecli.cli.options.grid import GridOptions, cells_of, count_work, report_console, with_one_seed
from decodecli.cli.options.inputs import InputOptions, read_prompts
from decodecli.cli.options.model import ModelsOptions
from decodecli.cli.options.output import JobOptions, OutputOptions
from decodecli.cli.options.profiles import KeyOptions
from decodecli.cli.options.report import ReportOptions
from decodecli.cli.options.server import ServerOptions
from decodecli.cli.terminal import say
from decodecli.prompts.prompt import Prompt
from decodecli.records.saved import Saved
from decodecli.render import report_view
from decodecli.render.page import SweepPage
from decodecli.study.study import Study


def sweep(
    inputs: InputOptions,
    model: ModelsOptions,
    grid: GridOptions,
    keys: KeyOptions,
    output: OutputOptions,
    job: JobOptions,
    server: ServerOptions,
    reporting: ReportOptions,
) -> int:
    """Decode many prompts under a grid of settings, and report.

    Examples:
        decode sweep --prompts q.jsonl -p top_p --grid top_p=0.5,0.9 -o runs.jsonl
    """
    study = Study(**vars(reporting))
    cells = cells_of(grid, keys, model, inputs)
    study.check_names([cell.name for cell in cells])
    prompts = read_prompts(inputs, cells, job.shard)
    if isinstance(prompts, Prompt):
        study.check_prompts([prompts])
    elif prompts.total:  # A pipe's prompts are not known yet, so only a file's can be checked now.
        study.check_prompts(prompts.preview())
    if grid.dry_run:
        return count_work(cells, prompts)

    cells, picked_seed = with_one_seed(cells, output, job)
    if output.out is None and output.output_format == "auto" and sys.stdout.isatty():
        say("the records are not being kept; pass --out FILE.jsonl for that")
    report = cache(study.report)
    with BatchRun(cells, prompts, inputs, output, job).open("jsonl", picked_seed=picked_seed) as batch:
        for saved in batch.saved_records():
            study.add(saved)
        batch.start(model, server, page=partial(SweepPage, report))
        for record in batch.generate(batch.prompts_left(), cells):
            study.add(Saved(f"prompt {record.id}", batch.write(record).to_dict()))
    if study.collection.cells:
        report_view.show(report_console(output, "jsonl"), report())
    return batch.status
