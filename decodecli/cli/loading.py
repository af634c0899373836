"""Which model a command means, and loading it."""

from collections.abc import Sequence
from dataclasses import replace

from decodecli import DecodeError, Output, Workbench
from decodecli.cli.options.model import ModelOptions
from decodecli.cli.terminal import say
from decodecli.profiles.profile import Profile
from decodecli.profiles.resolve import agreed
from decodecli.workbench.workbench import DEFAULT_MODEL


def with_model(options: ModelOptions, profiles: Sequence[Profile]) -> ModelOptions:
    """The flag's model, else the one that the profiles name, else the default."""
    if options.model is not None:
        return options
    return replace(options, model=agreed(profiles, "model", "choose one with --model") or DEFAULT_MODEL)


def load_workbench(options: ModelOptions) -> Workbench:
    return Workbench(**options.arguments())


def load_as_recorded(options: ModelOptions, record: Output) -> Workbench:
    """Flags win, and the device is this machine's. What cannot be had as recorded is loaded as it is today."""
    runtime = record.runtime
    if options.model not in (None, runtime["model"]):
        return load_workbench(options)
    today = replace(options, model=runtime["model"])
    recorded = replace(
        today,
        revision=options.revision or str(runtime.get("revision") or "") or None,
        dtype=runtime.get("dtype", "auto") if options.dtype == "auto" else options.dtype,
        runner=runtime.get("runner", "auto") if options.runner == "auto" else options.runner,
    )
    try:
        return load_workbench(recorded)
    except DecodeError as error:
        bench = load_workbench(today)
        say(f"cannot load the model as recorded: {error}")
        return bench
