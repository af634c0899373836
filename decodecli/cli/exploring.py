"""Opening the explorer, and what is left when it closes."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from decodecli import DecodeError, Output, load
from decodecli.cli import signals
from decodecli.cli.cells import read_cells
from decodecli.cli.destination import Destination
from decodecli.cli.options.inputs import InputOptions, read_prompts
from decodecli.cli.options.model import ModelOptions, ModelsOptions, load_as_recorded, load_workbench
from decodecli.cli.options.output import FileOptions
from decodecli.cli.options.record import RecordOptions
from decodecli.cli.terminal import say
from decodecli.explorer import opening
from decodecli.explorer.app import Explorer
from decodecli.explorer.changes import fresh_seed
from decodecli.explorer.keeping import RECORD_ENDINGS, Keeper
from decodecli.explorer.recipes import Maker
from decodecli.explorer.session import Session
from decodecli.profiles.files import Settings
from decodecli.profiles.resolve import ProfileSpec, agreed
from decodecli.prompts.prompt import Prompt
from decodecli.records import saved
from decodecli.records.identity import model_key, model_label
from decodecli.render.parts import counted


def explore_prompt(
    inputs: InputOptions,
    profiles: Sequence[ProfileSpec],
    flags: Settings,
    model: ModelOptions,
    file: FileOptions,
    options: dict[str, Any],
) -> int:
    models = ModelsOptions(model=None if model.model is None else [model.model], adapter=model.adapter)
    cells = read_cells(profiles, flags, models, inputs)
    model = replace(model, model=agreed(cells, "model", "explore takes one; use decode compare"))
    if len({cell.about.template for cell in cells}) > 1:
        raise DecodeError("the profiles have different templates, and explore takes one prompt", "use decode compare")
    prompt = read_prompts(inputs, cells)
    assert isinstance(prompt, Prompt)
    _check_out(file)
    seed = next((cell.common.seed for cell in cells if cell.common.seed is not None), fresh_seed())
    session = opening.from_prompt(Maker(load_workbench(model), options), prompt.text or "", cells, seed)
    return _run(session, file.out, seed)


def explore_records(
    location: str,
    which: RecordOptions,
    profile: str | None,
    model: ModelOptions,
    file: FileOptions,
    options: dict[str, Any],
) -> int:
    outputs, first = _read_records(location, which, profile)
    _check_out(file)
    session = opening.from_records(Maker(load_as_recorded(model, first), options), outputs, first, which.step or 1)
    return _run(session, file.out, fresh_seed() if first.seed is None else first.seed)


def _read_records(location: str, which: RecordOptions, profile: str | None) -> tuple[list[Output], Output]:
    """Those of one model, and the one to open at."""
    outputs = list(load(location))
    choice = saved.RecordFilter(which.prompt_id, profile, which.index)
    matching = [output for output in outputs if choice.admits(vars(output))]
    if not matching:
        raise choice.no_match_error(location)
    first = matching[0]
    if which.step is not None:
        first.token_at(which.step)
    own = [output for output in outputs if model_key(output.runtime) == model_key(first.runtime)]
    if left_out := len(outputs) - len(own):
        say(f"leaving out {counted(left_out, 'record')} of other models than {model_label(first.runtime)}", "warning")
    return own, first


def _check_out(file: FileOptions) -> None:
    """Before the model loads, and long before anything could be lost by it."""
    path = file.out
    if path is None:
        return
    if str(path) == "-" or path.suffix.lower() not in RECORD_ENDINGS or (path.exists() and not path.is_file()):
        raise DecodeError(f"--out takes records, so name a .jsonl file, not {path}", "inside, h exports a page")
    with Destination(path, overwrite=file.overwrite):
        pass


def _run(session: Session, out: Path | None, seed: int) -> int:
    keeper = Keeper(session, out)
    app = Explorer(session, keeper, seed)
    status = 1
    try:
        with signals.kept_handlers():
            app.run()
        status = 1 if app.return_code is None else app.return_code
    finally:
        if status and session.unsaved:
            say(f"the explorer was stopped; its branches are in {keeper.rescue()}", "warning")
    return status
