"""`decode run --from`: a saved output with other text at one step."""

from dataclasses import replace
from typing import Any

from decodecli import DecodeError
from decodecli.cli.destination import Destination
from decodecli.cli.loading import load_as_recorded
from decodecli.cli.options.model import ModelOptions
from decodecli.cli.options.output import OutputOptions
from decodecli.cli.options.record import RecordOptions, as_meant
from decodecli.cli.writing import Writer
from decodecli.records import saved
from decodecli.render.compare_view import BranchView


def branch(
    records: str,
    which: RecordOptions,
    profile_name: str | None,
    force: str | None,
    flags: dict[str, Any],
    model: ModelOptions,
    output: OutputOptions,
    *,
    tree: bool,
) -> int:
    record = saved.pick(records, which.prompt_id, profile_name, which.index)
    step = which.required_step(record)
    token = record.token_at(step)
    if force is None:
        raise DecodeError(f"--force is required; step {step} is {token.label!r} now")
    with Destination(output.out, overwrite=output.overwrite) as destination:
        chosen = destination.choose_format(output.output_format, "text", tree=tree)
        bench = load_as_recorded(model, record)
        original = replace(record, notes=[], error=None, row=1)
        fork = bench.branch(original, step, as_meant(force, token), alternatives=output.alternatives, **flags)
        # Programs have the original already; people want it beside the branch.
        outputs = [original, fork] if chosen in ("table", "html") else [fork]
        writer = Writer(destination, chosen, {one.profile: 1 for one in outputs})
        view = BranchView(writer.console, len(outputs), many=False, full=output.full, tree=tree)
        return writer.write((one for one in outputs), view)
