"""`decode explore`. The explorer is imported inside the functions, because Textual is slow to import."""

import os
import sys
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from decodecli import DecodeError, Output, load
from decodecli.cli.destination import Destination
from decodecli.cli.options.cells import read_cells
from decodecli.cli.options.inputs import InputOptions, read_prompts
from decodecli.cli.options.model import (
    ModelOptions,
    ModelsOptions,
    load_as_recorded,
    load_workbench,
    refuse_replay,
    refuse_servers,
)
from decodecli.cli.options.profiles import KeyOptions, default_profile, profile_option
from decodecli.cli.options.record import RecordOptions
from decodecli.cli.terminal import say
from decodecli.cli.typer_app import option
from decodecli.profiles.resolve import agreed
from decodecli.prompts.prompt import Prompt, Truncation
from decodecli.records import saved
from decodecli.records.identity import model_key, model_label
from decodecli.records.output import EXPLAINED_ALTERNATIVES, MAX_ALTERNATIVES
from decodecli.render.parts import counted

if TYPE_CHECKING:
    from decodecli.explorer.session import Session


def explore(
    model: ModelOptions,
    keys: KeyOptions,
    which: RecordOptions,
    argument: Annotated[str | None, typer.Argument(metavar="PROMPT", help="Default: the profile's own.")] = None,
    prompt: Annotated[str | None, option("Input", "The same as the argument.")] = None,
    truncate: Annotated[Truncation | None, option("Input", "Cut a prompt that is too long for the model.")] = None,
    profile: Annotated[
        list[str] | None, profile_option("How to decode. Several are shown together. Default: greedy.")
    ] = None,
    records: Annotated[
        str | None, option("Record", "Open saved outputs. -p then picks the record.", "--from", metavar="RECORDS")
    ] = None,
    out: Annotated[
        Path | None, option("Output", "The file that the key s saves to.", "--out", "-o", metavar="FILE")
    ] = None,
    overwrite: Annotated[bool, option("Output", "Replace the --out file if it exists.", "--overwrite")] = False,
    alternatives: Annotated[
        int,
        option("Output", "Record the N likeliest tokens. Default: 8.", min=0, max=MAX_ALTERNATIVES, metavar="N"),
    ] = EXPLAINED_ALTERNATIVES,
) -> int:
    """Inspect tokens, branch and change settings interactively.

    Examples:
        decode explore "Name a bird." -p top_p -o branches.jsonl
        decode explore --from run.jsonl --step 12
    """
    refuse_servers([model.model], "explore")
    if not all(stream.isatty() for stream in (sys.stdin, sys.stdout, sys.stderr)) or os.environ.get("TERM") == "dumb":
        raise DecodeError("explore needs a terminal", "in a pipe or a script, use decode run, explain or show")
    from decodecli.explorer.session import Session
    from decodecli.explorer.settings import new_seed

    inputs = InputOptions(argument=argument, prompt=prompt)
    flags = keys.settings()
    if records is not None:
        if inputs != InputOptions() or flags or len(profile or ()) > 1:
            cause = "--from takes the prompt and settings from the records"
            raise DecodeError(cause, "change them inside the explorer, with the keys e and t")
        outputs, first = _read_records(records, which, profile[0] if profile else None)
        refuse_replay(model, first, "explore")
        _check_out(out, overwrite=overwrite)
        seed = new_seed() if first.seed is None else first.seed
        session = Session(load_as_recorded(model, first), seed, alternatives=alternatives, truncate=truncate)
        session.open_records(outputs, first, which.step or 1)
        return _run_app(session, out)

    if which != RecordOptions():
        raise DecodeError("--step, --id and --index need --from RECORDS")
    models = ModelsOptions(model=None if model.model is None else [model.model], adapter=model.adapter)
    profiles = read_cells(profile or [default_profile(flags)], flags, models, inputs)
    model = replace(model, model=agreed(profiles, "model", "use decode compare for several models"))
    if len({one.about.template for one in profiles}) > 1:
        raise DecodeError("the profiles have different templates, and explore takes one prompt", "use decode compare")
    given = read_prompts(inputs, profiles)
    assert isinstance(given, Prompt)
    _check_out(out, overwrite=overwrite)
    seed = next((one.common.seed for one in profiles if one.common.seed is not None), new_seed())
    session = Session(load_workbench(model), seed, alternatives=alternatives, truncate=truncate)
    session.open_prompt(given.text or "", profiles)
    return _run_app(session, out)


def _read_records(location: str, which: RecordOptions, profile: str | None) -> tuple[list[Output], Output]:
    """The records to load, which are all of one model, and the record to show first."""
    outputs = list(load(location))
    choice = saved.RecordFilter(which.prompt_id, profile, which.index)
    first = next((output for output in outputs if choice.admits(vars(output))), None)
    if first is None:
        raise choice.no_match_error(location)
    if which.step is not None:
        first.token_at(which.step)
    own = [output for output in outputs if model_key(output.runtime) == model_key(first.runtime)]
    if left_out := len(outputs) - len(own):
        say(f"leaving out {counted(left_out, 'record')} of models other than {model_label(first.runtime)}", "warning")
    return own, first


def _check_out(path: Path | None, *, overwrite: bool) -> None:
    """Refuse a bad --out before the model loads, and not when there is work to save."""
    from decodecli.explorer.saving import RECORD_SUFFIXES

    if path is None:
        return
    if str(path) == "-" or path.suffix.lower() not in RECORD_SUFFIXES or (path.exists() and not path.is_file()):
        fixes = "name a .jsonl file", "press h in the explorer to export a page"
        raise DecodeError(f"--out takes a file of records, not {path}", *fixes)
    with Destination(path, overwrite=overwrite):
        pass


def _run_app(session: "Session", out: Path | None) -> int:
    from decodecli.explorer.app import Explorer
    from decodecli.explorer.saving import Saver
    from decodecli.explorer.watchdog import Watchdog

    saver = Saver(session, out)
    app = Explorer(session, saver)
    status = 1
    watchdog = Watchdog(app.exit_soon, saver.write_recovery_file)
    with watchdog.watching(), session.engine:
        try:
            app.run()
            status = 1 if app.return_code is None else app.return_code
        finally:  # The recovery file does not wait for the engine thread, whose last step may be slow.
            if status and (path := watchdog.rescue()):
                say(f"the explorer was stopped; its branches are in {path}", "warning")
    return status
