"""`decode explore`. The explorer is imported inside the functions, because Textual is slow to import."""

import io
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.console import Console

from decodecli import DecodeError, Output, Workbench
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
from decodecli.cli.terminal import notes_above, say
from decodecli.cli.typer_app import option
from decodecli.errors import as_flag
from decodecli.files.text import is_file
from decodecli.jobs.model_pair import ModelPair
from decodecli.profiles.files import Settings
from decodecli.profiles.resolve import agreed
from decodecli.prompts.prompt import Prompt, Truncation
from decodecli.records import saved
from decodecli.records.identity import model_key, model_label
from decodecli.records.output import EXPLAINED_ALTERNATIVES, MAX_ALTERNATIVES
from decodecli.render.parts import counted
from decodecli.study.fields import is_logged

if TYPE_CHECKING:
    from decodecli.explorer.saving import Saver
    from decodecli.explorer.session import Session


def explore(
    models: ModelsOptions,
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
        Path | None,
        option("Output", "The file that the key s saves to. Default: the --from file.", "--out", "-o", metavar="FILE"),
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
        decode explore "Name a bird." -m my-model -m Q4_K_M.gguf
    """
    names = models.model or []
    refuse_servers(names, "explore")
    if len(names) > 2:
        raise DecodeError(f"explore compares two models, but --model names {len(names)}", "use decode compare")
    if argument is not None and _holds_records(argument):
        fixes = f"open it with --from {argument}", "use --prompt if its name is the prompt"
        raise DecodeError(f"{argument} is a file of records, not a prompt", *fixes)
    _require_terminal()
    inputs = InputOptions(argument=argument, prompt=prompt)
    flags = keys.settings()
    first, *second = models.each()
    start = _Start(
        model=first,
        second=second[0] if second else None,
        out=out,
        overwrite=overwrite,
        generate_options={"alternatives": alternatives, "truncate": truncate},
    )
    if records is None and which != RecordOptions():
        raise DecodeError("--step, --id, --index and --last need --from RECORDS")
    if records is not None and (inputs != InputOptions() or flags or len(profile or ()) > 1):
        cause = "--from takes the prompt and settings from the records"
        raise DecodeError(cause, "change them inside the explorer, with the keys e and t")
    with _collecting_notes() as notes:
        if records is None:
            session, saver = _open_prompt(start, inputs, profile, flags)
        else:
            session, saver = _open_records(start, records, which, profile[0] if profile else None)
    return _run_app(session, saver, notes)


@dataclass
class _Start:
    """The options that apply whether the explorer opens a prompt or records."""

    model: ModelOptions
    second: ModelOptions | None
    out: Path | None
    overwrite: bool
    generate_options: dict[str, Any]


def _require_terminal() -> None:
    if not all(stream.isatty() for stream in (sys.stdin, sys.stdout, sys.stderr)) or os.environ.get("TERM") == "dumb":
        raise DecodeError("explore needs a terminal", "in a pipe or a script, use decode run, explain or show")


def _holds_records(location: str) -> bool:
    try:
        return is_file(location) and any(
            {"schema", "tokens"} <= one.fields.keys() for one in islice(saved.read(location), 1)
        )
    except DecodeError:
        return False


@contextmanager
def _collecting_notes() -> Iterator[list[str]]:
    """Keep notes for the screen, which would hide them. If it never opens, they are printed after all."""
    notes: list[str] = []
    collected = io.StringIO()
    try:
        with notes_above(Console(file=collected, color_system=None)):
            yield notes
    except BaseException:
        sys.stderr.write(collected.getvalue())
        raise
    notes += collected.getvalue().splitlines()


def _open_prompt(
    start: _Start, inputs: InputOptions, specs: list[str] | None, flags: Settings
) -> tuple["Session", "Saver"]:
    from decodecli.explorer.saving import Saver
    from decodecli.explorer.session import Session
    from decodecli.explorer.settings import new_seed

    model = start.model
    models = ModelsOptions(model=None if model.model is None else [model.model], adapter=model.adapter)
    profiles = read_cells(specs or [default_profile(flags)], flags, models, inputs)
    model = replace(model, model=agreed(profiles, "model", "give --model twice to compare two models"))
    if len({one.about.template for one in profiles}) > 1:
        raise DecodeError("the profiles have different templates, and explore takes one prompt", "use decode compare")
    given = read_prompts(inputs, profiles)
    assert isinstance(given, Prompt)
    _check_out(start)
    seed = next((one.common.seed for one in profiles if one.common.seed is not None), new_seed())
    bench = load_workbench(model)
    session = Session(bench, seed, load_workbench(start.second) if start.second else None, **start.generate_options)
    session.flags = flags
    session.open_prompt(given.text or "", profiles)
    return session, Saver(session, start.out)


def _open_records(start: _Start, location: str, which: RecordOptions, profile: str | None) -> tuple["Session", "Saver"]:
    from decodecli.explorer.record_file import RecordFile
    from decodecli.explorer.saving import RECORD_SUFFIXES, Saver
    from decodecli.explorer.session import Session
    from decodecli.explorer.settings import new_seed
    from decodecli.explorer.view_state import FIELD

    every = [(saved.to_output(one), one.fields) for one in saved.read(location)]
    records, first = _choose_records(every, location, which, profile)
    refuse_replay(start.model, first, "explore")
    # A server's log is never changed, since a report on it would count the branches as traffic.
    is_a_log = any(is_logged(fields) for _, fields in every) and not any(FIELD in fields for _, fields in every)
    is_writable = is_file(location) and Path(location).suffix.lower() in RECORD_SUFFIXES and not is_a_log
    if not (is_writable and start.out and os.path.realpath(start.out) == os.path.realpath(location)):
        _check_out(start)
    outputs = [output for output, _ in records]
    bench = load_as_recorded(start.model, first)
    second = load_workbench(start.second) if start.second else _saved_second_model(start.model, bench, outputs)
    session = Session(bench, new_seed() if first.seed is None else first.seed, second, **start.generate_options)
    session.other_ids = {output.id for output, _ in every} - {output.id for output in outputs}
    session.open_records(outputs, first, which.step)
    opened = {branch: fields for branch, (_, fields) in zip(session.branches, records, strict=True)}
    return session, Saver(session, start.out, RecordFile(Path(location), opened) if is_writable else None)


def _choose_records(
    records: Sequence[tuple[Output, dict[str, Any]]], location: str, which: RecordOptions, profile: str | None
) -> tuple[list[tuple[Output, dict[str, Any]]], Output]:
    """The records to load, which are all of one model, each with its JSON, and the record to show first."""
    from decodecli.explorer.view_state import read_state

    admitted = list(which.filter(profile).outputs((output for output, _ in records), location))
    first = next((output for output in admitted if read_state(output).current), admitted[0])
    if which.step is not None:
        first.token_at(which.step)
    own = [(output, fields) for output, fields in records if model_key(output.runtime) == model_key(first.runtime)]
    if left_out := len(records) - len(own):
        say(f"leaving out {counted(left_out, 'record')} of models other than {model_label(first.runtime)}", "warning")
    return own, first


def _saved_second_model(options: ModelOptions, bench: Workbench, outputs: Sequence[Output]) -> Workbench | None:
    """The model that the records were being compared with when they were saved, if that can still be done."""
    from decodecli.explorer.view_state import read_state

    runtime = next(filter(None, (read_state(output).second_model for output in outputs)), None)
    if not runtime or not isinstance(runtime.get("model"), str):
        return None
    try:
        second = load_as_recorded(replace(options, model=None, adapter=None), replace(outputs[0], runtime=runtime))
        ModelPair(bench, second)
    except DecodeError as error:
        say(f"going on without the second model: {error.describe(as_flag)}", "warning")
        return None
    return second


def _check_out(start: _Start) -> None:
    """Refuse a bad --out before the model loads, and not when there is work to save."""
    from decodecli.explorer.saving import RECORD_SUFFIXES

    if (path := start.out) is None:
        return
    if str(path) == "-" or path.suffix.lower() not in RECORD_SUFFIXES or (path.exists() and not path.is_file()):
        fixes = "name a .jsonl file", "press h in the explorer to export a page"
        raise DecodeError(f"--out takes a file of records, not {path}", *fixes)
    with Destination(path, overwrite=start.overwrite):
        pass


def _run_app(session: "Session", saver: "Saver", notes: Sequence[str]) -> int:
    from decodecli.explorer.app import Explorer
    from decodecli.explorer.watchdog import Watchdog

    app = Explorer(session, saver, notes)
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
