import sys
from functools import cache, partial

from decodecli.cli.decoding import decode_prompts
from decodecli.cli.grid import GridOptions, cells_of, count_work, report_console, with_one_seed
from decodecli.cli.inputs import Prompts, read_prompts
from decodecli.cli.options.groups import with_groups
from decodecli.cli.options.inputs import InputOptions
from decodecli.cli.options.jobs import JobOptions
from decodecli.cli.options.model import ModelsOptions
from decodecli.cli.options.output import OutputOptions
from decodecli.cli.options.profiles import KeyOptions
from decodecli.cli.options.report import ReportOptions
from decodecli.cli.terminal import say
from decodecli.prompts.prompt import Prompt
from decodecli.render import report_view
from decodecli.render.report_page import SweepPage
from decodecli.study.study import Study


@with_groups
def sweep(
    inputs: InputOptions,
    model: ModelsOptions,
    grid: GridOptions,
    keys: KeyOptions,
    output: OutputOptions,
    job: JobOptions,
    reporting: ReportOptions,
) -> int:
    """Decode many prompts under a grid of settings, and end with a report.

    Examples:
        decode sweep --prompts q.jsonl -p top_p --grid top_p=0.5,0.9 -o runs.jsonl
    """
    study = Study(**vars(reporting))
    cells = cells_of(grid, keys, model, inputs)
    study.check_cells([cell.name for cell in cells])
    if grid.dry_run:
        prompts = read_prompts(inputs, cells, job.shard)
        _check_prompts(study, prompts)
        return count_work(cells, prompts)

    cells, picked_seed = with_one_seed(cells, output, job)
    if output.out is None and output.output_format == "auto" and sys.stdout.isatty():
        say("the records are not being kept; pass --out FILE.jsonl for that")
    report = cache(study.report)
    status = decode_prompts(
        cells,
        model,
        inputs,
        output,
        job,
        piped_format="jsonl",
        view=None,
        picked_seed=picked_seed,
        tap=study.add,
        check=partial(_check_prompts, study),
        page=partial(SweepPage, report),
    )
    if study.collection.cells:
        report_view.show(report_console(output, "jsonl"), report())
    return status


def _check_prompts(study: Study, prompts: Prompts) -> None:
    if isinstance(prompts, Prompt):
        study.check_prompts([prompts])
    elif prompts.total:  # A pipe's prompts are not known yet.
        study.check_prompts(prompts.preview())
