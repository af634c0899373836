from collections.abc import Generator, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Annotated

from decodecli import DecodeError, Output
from decodecli.cli.decoding import Decode, decode_prompts
from decodecli.cli.destination import Destination
from decodecli.cli.grid import GridOptions, cells_of, count_work, report_console, with_one_seed
from decodecli.cli.inputs import Prompts, read_prompts
from decodecli.cli.options.groups import option, with_groups
from decodecli.cli.options.inputs import InputOptions
from decodecli.cli.options.jobs import JobOptions
from decodecli.cli.options.model import ModelsOptions
from decodecli.cli.options.output import OutputOptions
from decodecli.cli.options.profiles import KeyOptions
from decodecli.cli.options.report import ReportOptions
from decodecli.cli.report import save_winner
from decodecli.cli.terminal import say
from decodecli.profiles.profile import Profile
from decodecli.prompts.prompt import Prompt
from decodecli.render import report_view, tune_view
from decodecli.render.report_page import SweepPage
from decodecli.study.metrics.catalog import check_metric
from decodecli.study.race import HOLDOUT
from decodecli.study.study import Study
from decodecli.study.tuning import Tuning
from decodecli.study.winner import is_a_saved_winner


@with_groups
def tune(
    inputs: InputOptions,
    model: ModelsOptions,
    grid: GridOptions,
    keys: KeyOptions,
    output: OutputOptions,
    job: JobOptions,
    reporting: ReportOptions,
    metric: Annotated[
        str | None, option("Tuning", "What the best cell is best in. Default: accuracy, with --grade.", metavar="NAME")
    ] = None,
    holdout: Annotated[
        float, option("Tuning", f"The prompts set aside for the final check. Default: {HOLDOUT}.", metavar="SHARE")
    ] = HOLDOUT,
    save: Annotated[Path | None, option("Tuning", "Write the winner as a profile.", metavar="FILE")] = None,
) -> int:
    """Find the best cell of a grid without running all of it, and check its gain on prompts set aside.

    Examples:
        decode tune --prompts q.jsonl -p min_p --grid min_p=0.05:0.3:0.05 --grade number
        decode tune --prompts q.jsonl -p greedy -p beam --metric chrf --save best.yaml
    """
    study = _study(reporting, metric)
    cells = cells_of(grid, keys, model, inputs)
    picked_seed = None
    if not grid.dry_run:
        cells, picked_seed = with_one_seed(cells, output, job)
    tuning = Tuning(study, [cell.name for cell in cells], cells[0].common.seed or 0, holdout)
    if grid.dry_run:
        prompts = read_prompts(inputs, cells, job.shard)
        _enter(tuning, prompts)
        return count_work(cells, prompts)

    report = cache(tuning.report)
    piped_format = "jsonl" if output.out else "table"
    saved_before = job.resume and save is not None and is_a_saved_winner(save)
    with Destination(save, overwrite=output.overwrite or saved_before) as profile_file:
        status = decode_prompts(
            cells,
            model,
            inputs,
            output,
            job,
            piped_format=piped_format,
            view=None,
            picked_seed=picked_seed,
            tap=study.add,
            check=partial(_enter, tuning),
            schedule=partial(_schedule, tuning),
            page=partial(SweepPage, report),
        )
        console = report_console(output, piped_format)
        report_view.show(console, report())
        made = sum(len(cell.every_sample()) for cell in study.collection.cells.values())
        in_a_sweep = sum(cell.outputs for cell in cells) * sum(map(len, tuning.race.prompts))
        tune_view.show(console, tuning, made, in_a_sweep)
        if save and not save_winner(report(), profile_file):
            say(
                f"{save} was not written, because no cell won; try other values, more prompts or another metric",
                "error",
            )
            return 1
    return status


def _study(reporting: ReportOptions, metric: str | None) -> Study:
    if reporting.cut_references:
        raise DecodeError("--cut-references needs every cell's outputs, which a race does not make", "use sweep")
    if metric is not None:
        check_metric("--metric", metric, graded=reporting.grade is not None)
    if metric is not None and reporting.sort not in (None, metric):
        raise DecodeError("--metric and --sort both say what is best", "keep one")
    metric = metric or reporting.sort or ("accuracy" if reporting.grade else None)
    return Study(**vars(replace(reporting, sort=metric)))


def _enter(tuning: Tuning, prompts: Prompts) -> None:
    if isinstance(prompts, Prompt):
        raise DecodeError("one prompt cannot tell cells apart", "give tune many, with --prompts FILE")
    tuning.enter(prompts.preview())
    racing, set_aside = tuning.race.prompts
    say(f"racing {len(tuning.cells):,} cells on up to {len(racing):,} prompts, with {len(set_aside):,} set aside")
    if tuning.study.choices.baseline is None:
        say(f"the baseline is the first cell, {tuning.baseline}; --baseline names another")


def _schedule(tuning: Tuning, decode: Decode, prompts: Iterator[Prompt], cells: Sequence[Profile]) -> Generator[Output]:
    decode([], cells).close()  # A cell that cannot run is refused now, before the output file is touched.
    return _run_heats(tuning, decode, list(prompts), cells)


def _run_heats(tuning: Tuning, decode: Decode, prompts: list[Prompt], cells: Sequence[Profile]) -> Generator[Output]:
    def named(names: Iterable[str]) -> list[Profile]:
        wanted = set(names)
        return [cell for cell in cells if cell.name in wanted]

    # A prompt that could not be read is in no heat, but still gets a record that says why.
    if broken := [prompt for prompt in prompts if prompt.error]:
        yield from decode(broken, named([tuning.baseline]))
    by_id = {prompt.id: prompt for prompt in prompts if not prompt.error}
    for heat in tuning.heats():
        if tuning.race.rounds:
            say(tune_view.round_note(tuning, tuning.race.rounds[-1]))
        yield from decode([by_id[prompt_id] for prompt_id in heat.prompts], named(heat.cells))
