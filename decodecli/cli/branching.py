"""`decode run --from`: a saved output with another token at one step."""

from dataclasses import replace

from decodecli.cli.delivery import Delivery
from decodecli.cli.destination import Destination
from decodecli.cli.options.model import ModelOptions
from decodecli.cli.options.output import OutputOptions
from decodecli.cli.replaying import RecordOptions, as_meant, load_as_recorded
from decodecli.cli.terminal import say
from decodecli.errors import DecodeError
from decodecli.profiles.files import Settings
from decodecli.records import saved
from decodecli.render.compare_view import BranchView
from decodecli.workbench.replay import Replay, profile_of, runtime_differences


def branch(
    records: str,
    which: RecordOptions,
    name: str | None,
    text: str | None,
    flags: Settings,
    model: ModelOptions,
    output: OutputOptions,
    *,
    tree: bool,
) -> int:
    if fixed := flags.keys() & {"chat", "system", "prefix", "num_return_sequences", "select", "keep"}:
        raise DecodeError(f"{flags[fixed.pop()].origin} cannot change a branch, which is one output that has begun")
    record = saved.pick(records, which.prompt_id, name, which.index)
    step, profile = which.required_step(record), profile_of(record, flags)
    if text is None:
        raise DecodeError(f"--force is required; step {step} is {record.tokens[step - 1].label!r} now")
    with Destination(output.out, overwrite=output.overwrite) as destination:
        chosen = destination.choose_format(output.output_format, "text", tree=tree)
        bench = load_as_recorded(model, record)
        if changes := runtime_differences(record.runtime, bench._model.runtime):
            say(f"the branch may differ for other reasons too: {'; '.join(changes)}")
        fork = Replay.of(record, profile, bench._model, bench._engine(), output.alternatives).fork(
            step, as_meant(text, record, step)
        )
        # Programs have the original already; people want it beside the branch.
        outputs = (
            [replace(record, notes=[], error=None, _row=fork._row), fork] if chosen in ("table", "html") else [fork]
        )
        delivery = Delivery(destination, chosen, None, {one.profile: 1 for one in outputs})
        view = BranchView(delivery.console, len(outputs), many=False, full=output.full, tree=tree)
        return delivery.deliver((one for one in outputs), view)
