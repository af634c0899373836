"""`decode run --from`: a saved output with other text at one step."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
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
    forced: Sequence[str],
    flags: dict[str, Any],
    model: ModelOptions,
    output: OutputOptions,
    *,
    tree: bool,
) -> int:
    record = saved.pick(records, which.prompt_id, profile_name, which.index)
    step = which.required_step(record)
    token = record.token_at(step)
    if not forced:
        raise DecodeError("--force is required", f"step {step} is {token.label!r} now")
    with Destination(output.out, overwrite=output.overwrite) as destination:
        chosen = destination.choose_format(output.output_format, "text", tree=tree)
        bench = load_as_recorded(model, record)
        # The original's notes and faults were told when it was made.
        extra = {name: value for name, value in record.extra.items() if name != "cut_short"}
        original = replace(record, notes=[], error=None, extra=extra, row=1)
        forks = []
        for number, text in enumerate(forced, 1):
            fork = bench.branch(original, step, as_meant(text, token), alternatives=output.alternatives, **flags)
            if number > 1:  # Records are told apart by their profiles' names.
                fork = replace(fork, profile=f"{fork.profile}-{number}")
            forks.append(fork)
        # Programs have the original already; people want it beside the branches.
        outputs = [original, *forks] if chosen in ("table", "html") else forks
        writer = Writer(destination, chosen, {one.profile: 1 for one in outputs}, strict=output.strict)
        view = partial(BranchView, expected=len(outputs), many=False, full=output.full, tree=tree)
        return writer.write((one for one in outputs), view)
