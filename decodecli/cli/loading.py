"""Loading one model: the one that the flags name, or the one that wrote a record."""

from dataclasses import replace

from decodecli import DecodeError, Output, Workbench
from decodecli.cli.options.model import ModelOptions
from decodecli.cli.terminal import say
from decodecli.profiles.common import DEFAULT_MODEL
from decodecli.records.identity import Runtime, is_named, recorded_adapter, recorded_model


def load_workbench(options: ModelOptions) -> Workbench:
    return Workbench(options.model or options.adapter or DEFAULT_MODEL, **options.arguments())


def load_as_recorded(options: ModelOptions, record: Output) -> Workbench:
    """Flags win, and the device is this machine's. What cannot be had as recorded is loaded as it is today."""
    runtime = record.runtime
    if options.model is None:
        today = _with_recorded_model(options, runtime)
    elif is_named(runtime, options.model):
        today = options
    else:
        return load_workbench(options)
    try:
        return load_workbench(_run_as_recorded(today, runtime))
    except DecodeError as error:
        bench = load_workbench(today)
        say(f"cannot load the model as recorded: {error}")
        return bench


def _with_recorded_model(options: ModelOptions, runtime: Runtime) -> ModelOptions:
    model = recorded_model(runtime)
    adapter = options.adapter or recorded_adapter(runtime)
    if runtime.get("in_memory"):
        say(f"the record's model was in memory, so {model}, which it began as, stands in; name another with --model")
    return replace(options, model=model, adapter=adapter)


def _run_as_recorded(options: ModelOptions, runtime: Runtime) -> ModelOptions:
    if options.revision is None and runtime.get("revision") and options.model == runtime["model"]:
        options = replace(options, revision=str(runtime["revision"]))
    if options.dtype == "auto":
        options = replace(options, dtype=runtime.get("dtype", "auto"))
    if options.runner == "auto":
        options = replace(options, runner=runtime.get("runner", "auto"))
    return options
