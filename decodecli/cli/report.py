import os
from pathlib import Path
from typing import Annotated, Literal

import typer

from decodecli.cli import live
from decodecli.cli.destination import Destination
from decodecli.cli.options.groups import option, with_groups
from decodecli.cli.options.output import FileOptions
from decodecli.cli.terminal import say
from decodecli.errors import DecodeError, needs_extra
from decodecli.profiles.resolve import resolve
from decodecli.profiles.schema import to_yaml
from decodecli.records import saved
from decodecli.render import report_page, report_view
from decodecli.study.collection import Collection, Group
from decodecli.study.judge import judge as judge_outputs
from decodecli.study.report import check_baseline, measure
from decodecli.workbench.workbench import Workbench


@with_groups
def report(
    files: Annotated[list[str], typer.Argument(help="Records, or any JSON Lines with `text`; - is a pipe.")],
    file: FileOptions,
    baseline: Annotated[str | None, option("Statistics", "Show paired differences from it.", metavar="NAME")] = None,
    seed: Annotated[int, option("Statistics", "Of the bootstrap. Default: 0.", min=0, metavar="N")] = 0,
    cut_references: Annotated[
        bool, option("Statistics", "Cut each reference to its outputs' median length.", "--cut-references")
    ] = False,
    judge: Annotated[str | None, option("Judge", "Add coherence under this model.", metavar="MODEL")] = None,
    device: Annotated[str, option("Judge", "auto, cpu, cuda, cuda:N or mps.")] = "auto",
    output_format: Annotated[
        Literal["auto", "table", "json", "csv", "html"],
        option("Output", "auto, table, json, csv or html.", "--format", metavar="FORMAT"),
    ] = "auto",
    best: Annotated[
        str | None, option("Output", "Name the winner by this metric; or name it yourself.", metavar="METRIC")
    ] = None,
    save: Annotated[Path | None, option("Output", "Write the winner as a profile.", metavar="FILE")] = None,
) -> int:
    """Measure saved outputs, with error bars."""
    if save and best is None:
        raise DecodeError("--save needs --best METRIC, such as --best chrf, or --best PROFILE")
    paths = [os.path.realpath(one) for one in files]
    if len(set(paths)) < len(paths) or any(one and os.path.realpath(one) in paths for one in (file.out, save)):
        raise DecodeError("a file is named twice, which would duplicate or overwrite its records; name it once")
    with (
        Destination(file.out, overwrite=file.overwrite) as destination,
        Destination(save, overwrite=file.overwrite) as winner,
    ):
        chosen, collection = destination.choose_format(output_format, "table"), Collection()
        if chosen == "html":
            needs_extra("matplotlib", "metrics")
        collection.read(*files)
        if not collection.groups:
            raise DecodeError(f"no records in {', '.join(files)}")
        if cut_references:
            collection.cut_references()
        collection.add_references()
        check_baseline(collection, baseline)
        if judge is not None:
            bench, total = (
                Workbench(judge, device=device),
                sum(len(one.every_sample()) for one in collection.groups.values()),
            )
            with live.progress_bar(total, None, "judging") as bar:
                for _ in judge_outputs(collection, bench):
                    bar.advance()

        found = measure(collection, baseline, seed)
        if best is not None:
            name = found.winner(best, [name for name, one in collection.groups.items() if "strategy" in one.settings])
            values = {row.name: row.metrics[best].value for row in found.profiles if best in row.metrics}
            ties = [other for other, value in values.items() if other != name and value == values.get(name)]
            say(f"the winner is {name}" + f", tied with {saved.listed(ties)}" * bool(ties))
            if save:
                winner.write(_as_profile(collection.groups[name]))
        if chosen == "html":
            destination.write(report_page.page(found, collection))
        elif chosen in ("json", "jsonl", "csv"):
            destination.write(report_view.as_csv(found) if chosen == "csv" else report_view.as_json(found))
        else:
            report_view.show(destination.console(), found)
    return 0


def _as_profile(group: Group) -> str:
    """Less the seed, which was the study's."""
    [profile] = resolve(group.settings | {"seed": None})
    about = {"description": f"Chosen from a study: {group.name}", "model": profile.about.model}
    return to_yaml(about | profile.changed | {"max_new_tokens": profile.common.max_new_tokens})
