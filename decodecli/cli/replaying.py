"""What `explain` and `run --from` share: picking a record, and loading the model that made it."""

from dataclasses import dataclass, replace
from typing import Annotated

from decodecli.cli.delivery import load_workbench
from decodecli.cli.options.groups import option
from decodecli.cli.options.model import ModelOptions
from decodecli.cli.options.profiles import unescape
from decodecli.cli.terminal import say
from decodecli.errors import DecodeError
from decodecli.records.output import Output
from decodecli.workbench.workbench import Workbench


@dataclass
class RecordOptions:
    step: Annotated[int | None, option("Record", "The step, counted from 1.", metavar="N")] = None
    prompt_id: Annotated[str | None, option("Record", "The prompt's id, if there are several.", "--id")] = None
    index: Annotated[int | None, option("Record", "The output's number, counted from 0.", metavar="N")] = None

    def required_step(self, record: Output) -> int:
        if self.step is None:
            raise DecodeError(f"--step is required; this record has {len(record.tokens)} steps")
        if not 1 <= self.step <= len(record.tokens):
            steps = f"steps 1 to {len(record.tokens)}" if record.tokens else f"none ({record.error or 'it is empty'})"
            raise DecodeError(f"there is no step {self.step}; this record has {steps}")
        return self.step


def as_meant(text: str, record: Output, step: int) -> str:
    """Tables show a newline as an escape, so that is how people type it. The record's own text is taken as it is."""
    return text if text in (record.tokens[step - 1].text, record.tokens[step - 1].label) else unescape(text)


def load_as_recorded(options: ModelOptions, record: Output) -> Workbench:
    """Flags win, and the device is this machine's. What cannot be had as recorded is loaded as it is today."""
    runtime = record.runtime
    if options.model is not None and options.model != runtime["model"]:
        return load_workbench(options, options.model)
    recorded = replace(
        options,
        revision=options.revision or str(runtime.get("revision") or "") or None,
        dtype=runtime.get("dtype", "auto") if options.dtype == "auto" else options.dtype,
        runner=runtime.get("runner", "auto") if options.runner == "auto" else options.runner,
    )
    try:
        return load_workbench(recorded, runtime["model"])
    except DecodeError as error:
        bench = load_workbench(options, runtime["model"])
        say(f"cannot load the model as recorded: {error}")
        return bench
