from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Annotated, Any

from decodecli import DecodeError, Output
from decodecli.cli.batch_run import BatchRun
from decodecli.cli.destination import Destination
from decodecli.cli.options.cells import read_cell
from decodecli.cli.options.inputs import InputOptions, read_prompts
from decodecli.cli.options.model import ModelOptions, load_as_recorded, refuse_replay
from decodecli.cli.options.output import JobOptions, OutputOptions, TreeOption
from decodecli.cli.options.profiles import KeyOptions, default_profile, profile_option
from decodecli.cli.options.record import RecordOptions, token_text
from decodecli.cli.options.server import ServerOptions
from decodecli.cli.signals import uninterrupted
from decodecli.cli.terminal import say
from decodecli.cli.typer_app import option
from decodecli.cli.writer import Writer
from decodecli.profiles.files import Settings
from decodecli.records import saved
from decodecli.render.compare_view import BranchView, CompareView
from decodecli.render.run_view import RunView


def run(
    inputs: InputOptions,
    model: ModelOptions,
    keys: KeyOptions,
    output: OutputOptions,
    job: JobOptions,
    server: ServerOptions,
    which: RecordOptions,
    profile: Annotated[
        list[str] | None, profile_option("How to decode: top_p, beam, my.yaml and so on. Default: greedy.")
    ] = None,
    tree: TreeOption = False,
    records: Annotated[
        str | None,
        option("Record", "Branch from a saved output. -p then picks the record.", "--from", metavar="RECORDS"),
    ] = None,
    force: Annotated[
        list[str] | None,
        option(
            "Record",
            r"Text to force at --step, if any. Repeat it for more branches. \n means a newline.",
            metavar="TEXT",
        ),
    ] = None,
) -> int:
    """Decode with one profile, and show every token's scores.

    Examples:
        decode run "Name a bird." -p top_p --seed 1 -o run.jsonl
        decode run --prompts questions.csv -o answers.jsonl
        decode run --from run.jsonl --step 3 --force " heron"
        decode run --from run.jsonl --step 3 -n 4
    """
    if profile and len(profile) > 1:
        raise DecodeError("run takes one profile", "for several, use decode compare")
    flags = keys.settings()
    if records is not None:
        if inputs != InputOptions() or job != JobOptions() or server != ServerOptions():
            raise DecodeError(
                "--from takes its prompt from the record", "remove other inputs, and options for long jobs or servers"
            )
        record = saved.pick(records, which.prompt_id, profile[0] if profile else None, which.index, which.last)
        refuse_replay(model, record, "run --from")
        return _branch(record, which.required_step(record), force or (), flags, model, output, tree)
    if force is not None or which != RecordOptions():
        cause = "--step, --force, --id, --index and --last need --from RECORDS"
        raise DecodeError(cause, "to start an output, use --prefix")

    cells = [read_cell(profile[0] if profile else default_profile(flags), flags, model, inputs)]
    prompts = read_prompts(inputs, cells, job.shard)
    with BatchRun(cells, prompts, inputs, output, job).open("text", tree=tree) as batch:
        batch.start(model, server, partial(CompareView, isolated=False, tree=True) if tree else RunView)
        for record in batch.generate(batch.prompts_left(), cells):
            batch.write(record)
    return batch.status


def _branch(
    record: Output,
    step: int,
    forced: Sequence[str],
    flags: Settings,
    model: ModelOptions,
    output: OutputOptions,
    tree: bool,
) -> int:
    """`run --from`: decode branches of the saved output for each forced text, or with nothing forced."""
    token = record.token_at(step)
    if not forced and not flags and not record.extra.get("perplexity"):
        say("with the same settings and random numbers the branch repeats the record; add --force, --seed or -n")
    with Destination(output.out, overwrite=output.overwrite) as destination:
        chosen = destination.choose_format(output.output_format, "text", tree=tree)
        bench = load_as_recorded(model, record)
        # The original's notes and errors were reported when it was made, so they are not repeated.
        extra = {name: value for name, value in record.extra.items() if name != "cut_short"}
        original = replace(record, notes=[], error=None, extra=extra, row=1)
        outputs = [original] if chosen in ("table", "html") else []  # Only people want the original shown again.
        options: dict[str, Any] = {"alternatives": output.alternatives, **flags}
        texts: Sequence[str | None] = [token_text(text, token) for text in forced] or [None]
        for number, text in enumerate(texts, 1):
            for branch in bench.start_branch(original, step, text, **options):
                # Records are told apart by their profiles' names, so later branches are numbered.
                outputs.append(branch if number == 1 else replace(branch, profile=f"{branch.profile}-{number}"))
        counts = Counter(one.profile for one in outputs)
        writer = Writer(destination, chosen, counts, strict=output.strict, full=output.full)
        with writer.writing(partial(BranchView, full=output.full, tree=tree)):
            for one in uninterrupted(one for one in outputs):
                writer.write(one)
    return writer.notes.status
