"""Options that say where the prompts are: in the argument, in files, on standard input, or in the profiles."""

import os
import re
import stat
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import typer

from decodecli import DecodeError
from decodecli.cli import guard
from decodecli.cli.terminal import say
from decodecli.cli.typer_app import option
from decodecli.files.rows import MAX_LINE
from decodecli.files.text import STDIN, open_text
from decodecli.profiles import catalog
from decodecli.profiles.profile import Profile
from decodecli.profiles.resolve import agreed
from decodecli.prompts.formats import InputFormat
from decodecli.prompts.layout import Layout
from decodecli.prompts.prompt import LastMessage, Prompt, Truncation, read_variants
from decodecli.prompts.sources import WHOLE, PromptSource, Shard

Prompts = PromptSource | Prompt


@dataclass
class InputOptions:
    argument: Annotated[
        str | None, typer.Argument(metavar="PROMPT", help="The default is standard input, or the profile's prompt.")
    ] = None
    prompt: Annotated[str | None, option("Input", "The prompt, as an alternative to the argument.")] = None
    prompts: Annotated[
        list[str] | None,
        option("Input", "A file of prompts, or - for standard input. It may be a folder, or repeated.", metavar="FILE"),
    ] = None
    input_format: Annotated[
        InputFormat | None,
        option("Input", "text, jsonl, json, csv, tsv or parquet. Default: the file's ending.", metavar="FORMAT"),
    ] = None
    field: Annotated[
        list[str] | None,
        option("Input", "Rename a field, as in reference=Answer. May be repeated.", metavar="NAME=SOURCE"),
    ] = None
    template: Annotated[
        list[str] | None,
        option(
            "Input",
            "Build each prompt from {prompt} or other fields. A backslash is kept as typed. "
            "Repeat it to compare templates, except in run.",
            metavar="TEXT",
        ),
    ] = None
    last_message: Annotated[
        LastMessage | None,
        option(
            "Input",
            "What to do with a last message from the assistant: continue it, or use it as the reference. "
            "Default: reference in score, and otherwise continue.",
            metavar="USE",
        ),
    ] = None
    truncate: Annotated[Truncation | None, option("Input", "Cut a prompt that is too long for the model.")] = None

    @property
    def paths(self) -> list[Path]:
        """The files and folders that prompts are read from. No output may overwrite them, or lie inside them."""
        return [Path(location) for location in self.prompts or () if location != STDIN]


def read_prompts(options: InputOptions, profiles: Sequence[Profile], shard: str | None = None) -> Prompts:
    """One prompt, or a lazy source of many. The templates come from the profiles."""
    ways = {"the argument": options.argument, "--prompt": options.prompt, "--prompts": options.prompts}
    given = [way for way, value in ways.items() if value is not None]
    if len(given) > 1:
        raise DecodeError(f"{' and '.join(given)} both give a prompt", "keep one, or join them with --template")
    if any("\\n" in template for template in options.template or ()):
        say("--template takes \\n as it is written; for a line break, use the shell's $'...\\n...'")
    if options.prompts is None:
        return _one_prompt(options, profiles, shard)
    guard.protect(*options.paths)
    return PromptSource(
        options.prompts,
        options.input_format,
        [profile.about.template for profile in profiles],
        Shard.parse(shard) if shard else WHOLE,
        fields=options.field or (),
        last_message=options.last_message,
        key_fields=catalog.per_prompt_keys(*(profile.strategy.key for profile in profiles)),
    )


def _one_prompt(options: InputOptions, profiles: Sequence[Profile], shard: str | None) -> Prompt:
    layouts = Layout.for_each(profile.about.template for profile in profiles)
    if shard is not None:
        raise DecodeError("--shard splits --prompts", "add --prompts FILE")
    for_files = {
        "--input-format": options.input_format,
        "--field": options.field,
        "--last-message": options.last_message,
    }
    for flag, value in for_files.items():
        if value:
            raise DecodeError(f"{flag} describes --prompts", "add --prompts FILE, or --prompts - for a pipe")

    prompt = read_variants(_lone_text(options, profiles), 1, layouts)
    for variant in (prompt, *prompt.variants.values()):
        variant.check()
    return prompt


def _lone_text(options: InputOptions, profiles: Sequence[Profile]) -> str:
    if options.argument is not None:
        return options.argument
    if options.prompt is not None:
        return options.prompt
    if stdin_holds_input():
        return _all_of_stdin()
    return _own_prompt(profiles)


def stdin_holds_input() -> bool:
    """Whether standard input is a pipe or a file, rather than a terminal or the null device."""
    try:
        return not stat.S_ISCHR(os.fstat(0).st_mode)
    except OSError:
        return False


def _all_of_stdin() -> str:
    with open_text(STDIN) as pipe:
        text = pipe.read(MAX_LINE + 1)
    if len(text) > MAX_LINE:
        raise DecodeError(
            f"standard input is longer than {MAX_LINE:,} characters", "for one prompt a line, use --prompts -"
        )
    text = re.sub(r"\r?\n\Z", "", text)
    if not text:
        raise DecodeError("standard input is empty", 'give a prompt, or "" to start from nothing')
    return text


def _own_prompt(profiles: Sequence[Profile]) -> str:
    text = agreed(profiles, "prompt", "give one as the argument")
    if text is None:
        raise DecodeError("no prompt", "give one as the argument, with --prompts FILE, or on standard input")
    say(f"no prompt given; using the profile's own: {textwrap.shorten(text, 80, placeholder='…')!r}")
    return text
