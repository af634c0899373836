from collections.abc import Callable
from typing import Annotated

from rich.console import Console

from decodecli import Usage
from decodecli.cli.branching import branch
from decodecli.cli.cells import read_cell
from decodecli.cli.compare import compare_view
from decodecli.cli.decoding import decode_prompts
from decodecli.cli.options.groups import option, with_groups
from decodecli.cli.options.inputs import InputOptions
from decodecli.cli.options.jobs import JobOptions
from decodecli.cli.options.model import ModelOptions
from decodecli.cli.options.output import OutputOptions, TreeOption
from decodecli.cli.options.profiles import KeyOptions, default_profile, profile_option
from decodecli.cli.options.record import RecordOptions
from decodecli.cli.writing import Writer
from decodecli.errors import DecodeError
from decodecli.render.run_view import RunView
from decodecli.render.sinks import Sink


@with_groups
def run(
    inputs: InputOptions,
    model: ModelOptions,
    keys: KeyOptions,
    output: OutputOptions,
    job: JobOptions,
    which: RecordOptions,
    profile: Annotated[list[str] | None, profile_option("Default: greedy.")] = None,
    tree: TreeOption = False,
    records: Annotated[
        str | None, option("Record", "Branch from a saved output; -p then picks by name.", "--from", metavar="RECORDS")
    ] = None,
    force: Annotated[
        list[str] | None,
        option("Record", r"The text to put at --step; each one given makes a branch. Reads \n.", metavar="TEXT"),
    ] = None,
) -> int:
    """Decode with one profile, and show every token's scores.

    Examples:
        decode run "Name a bird." -p top_p --seed 1 -o run.jsonl
        decode run --from run.jsonl --step 3 --force " heron" --force " owl"
        decode run --prompts questions.csv -o answers.jsonl
    """
    if profile and len(profile) > 1:
        raise DecodeError("run takes one profile", "for several, use decode compare")
    flags = keys.settings()
    if records is not None:
        if inputs != InputOptions() or job != JobOptions():
            raise DecodeError(
                "--from takes its prompt from the record", "remove other inputs and options for long jobs"
            )
        name = profile[0] if profile else None
        return branch(records, which, name, force or (), flags, model, output, tree=tree)
    if force is not None or which != RecordOptions():
        raise DecodeError("--step, --force, --id and --index need --from RECORDS", "to start an output, use --prefix")

    def view(writer: Writer, usage: Callable[[], Usage], console: Console) -> Sink:
        if tree:
            return compare_view(writer, usage, console, full=output.full, isolated=False, tree=True)
        return RunView(console, writer.expected, usage, many=writer.many, full=output.full)

    cell = read_cell(profile[0] if profile else default_profile(flags), flags, model, inputs)
    return decode_prompts([cell], model, inputs, output, job, piped_format="text", view=view, tree=tree)
