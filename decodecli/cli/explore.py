import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from decodecli import DecodeError
from decodecli.cli.options.inputs import InputOptions
from decodecli.cli.options.model import ModelOptions
from decodecli.cli.options.output import FileOptions
from decodecli.cli.options.profiles import KeyOptions, default_profile, profile_option
from decodecli.cli.options.record import RecordOptions
from decodecli.cli.typer_app import option
from decodecli.prompts.prompt import Truncation
from decodecli.records.output import EXPLAINED_ALTERNATIVES, MAX_ALTERNATIVES


def explore(
    model: ModelOptions,
    keys: KeyOptions,
    which: RecordOptions,
    argument: Annotated[str | None, typer.Argument(metavar="PROMPT", help="Default: the profile's own.")] = None,
    prompt: Annotated[str | None, option("Input", "The same as the argument.")] = None,
    truncate: Annotated[Truncation | None, option("Input", "Cut a prompt that the window cannot hold.")] = None,
    profile: Annotated[list[str] | None, profile_option("Several are shown together. Default: greedy.")] = None,
    records: Annotated[
        str | None, option("Record", "Open saved outputs; -p then picks by name.", "--from", metavar="RECORDS")
    ] = None,
    out: Annotated[Path | None, option("Output", "Where s saves the branches.", "--out", "-o", metavar="FILE")] = None,
    overwrite: Annotated[bool, option("Output", "Let s replace the --out file if it exists.", "--overwrite")] = False,
    alternatives: Annotated[
        int,
        option("Output", "The N likeliest tokens in records. Default: 8.", min=0, max=MAX_ALTERNATIVES, metavar="N"),
    ] = EXPLAINED_ALTERNATIVES,
) -> int:
    """Walk the tree live: read each step, branch, and turn settings under fixed noise.

    Examples:
        decode explore "Name a bird." -p top_p -o branches.jsonl
        decode explore --from run.jsonl --step 12
    """
    if not all(stream.isatty() for stream in (sys.stdin, sys.stdout, sys.stderr)) or os.environ.get("TERM") == "dumb":
        raise DecodeError("explore needs a terminal", "in a pipe or a script, use decode run, explain or show")
    from decodecli.cli import exploring  # Textual takes longer to import than all the rest.

    inputs = InputOptions(argument=argument, prompt=prompt)
    flags = keys.settings()
    file = FileOptions(out, overwrite)
    options = {"alternatives": alternatives, "truncate": truncate}
    if records is not None:
        if inputs != InputOptions() or flags or len(profile or ()) > 1:
            raise DecodeError(
                "--from takes the prompt and settings from the records", "change them inside, with e and t"
            )
        return exploring.explore_records(records, which, profile[0] if profile else None, model, file, options)
    if which != RecordOptions():
        raise DecodeError("--step, --id and --index need --from RECORDS")
    return exploring.explore_prompt(inputs, profile or [default_profile(flags)], flags, model, file, options)
