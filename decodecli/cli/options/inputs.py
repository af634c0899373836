"""Options that say where the prompts are: in the argument, in files, on standard input, or in the profiles."""

import os
import re
import stat
import textwrap
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import typer

from decodecli import DecodeError
from decodecli.cli import guard
from decodecli.cli.terminal import say
from decodecli.cli.typer_app import option
from decodecli.errors import as_flag
from decodecli.files.rows import MAX_LINE
from decodecli.files.text import STDIN, open_text
from decodecli.profiles import catalog
from decodecli.profiles.profile import Profile
from decodecli.profiles.resolve import agreed
from decodecli.prompts.choices import Choices
from decodecli.prompts.examples import Draw, Examples
from decodecli.prompts.formats import InputFormat
from decodecli.prompts.layout import Layout
from decodecli.prompts.prompt import LastMessage, Prompt, Truncation, read_variants
from decodecli.prompts.reader import Reader
from decodecli.prompts.sources import WHOLE, PromptSource, Shard
from decodecli.prompts.tables import parse_columns

Prompts = PromptSource | Prompt

_FORMAT_OPTIONS = ("input_format", "field", "last_message", "columns", "split")  # These describe --shots-from too.


@dataclass
class _PromptOptions:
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
            "Build each prompt from {prompt} or other fields. {choices:A.} lays out a list as lettered lines. "
            "A backslash is kept as typed. "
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


@dataclass
class DatasetOptions:
    """The options that read a published benchmark as it is. `diff` takes these, but not the other input options."""

    limit: Annotated[int | None, option("Input", "Use only the first N prompts.", min=1, metavar="N")] = None
    shots: Annotated[
        int | None, option("Input", "Put N solved examples before each prompt, drawn by the seed.", min=0, metavar="N")
    ] = None
    shots_from: Annotated[
        str | None, option("Input", "The file to draw the examples from. Default: --prompts.", metavar="FILE")
    ] = None
    references: Annotated[
        list[str] | None,
        option("Input", "A file of one reference a line, aligned with the prompts. May be repeated.", metavar="FILE"),
    ] = None
    columns: Annotated[
        str | None, option("Input", "Name the columns of a table that has no header.", metavar="A,B,...")
    ] = None
    split: Annotated[
        list[str] | None,
        option("Input", "Turn a field into a list, as in 'reference=;'. May be repeated.", metavar="NAME=SEPARATOR"),
    ] = None


@dataclass
class InputOptions(DatasetOptions, _PromptOptions):
    @property
    def locations(self) -> list[str]:
        return [*(self.prompts or ()), *(self.references or ()), *filter(None, [self.shots_from])]

    @property
    def paths(self) -> list[Path]:
        """The files and folders that prompts are read from. No output may overwrite them, or lie inside them."""
        return [Path(location) for location in self.locations if location != STDIN]


def read_prompts(
    options: InputOptions, profiles: Sequence[Profile], shard: str | None = None, study: Path | None = None
) -> Prompts:
    """One prompt, or a lazy source of many. The templates, and the seed for `--shots`, come from the profiles.

    With a `study` file, the prompts' ids do not depend on the current folder.
    """
    ways = {"the argument": options.argument, "--prompt": options.prompt, "--prompts": options.prompts}
    given = [way for way, value in ways.items() if value is not None]
    if len(given) > 1:
        raise DecodeError(f"{' and '.join(given)} both give a prompt", "keep one, or join them with --template")
    if any("\\n" in template for template in options.template or ()):
        say("--template takes \\n as it is written; for a line break, use the shell's $'...\\n...'")
    if options.shots_from is not None and options.shots is None:
        raise DecodeError("--shots-from needs --shots N", "say how many examples to draw")
    if options.locations.count(STDIN) > max((options.prompts or []).count(STDIN), 1):
        raise DecodeError("standard input is named twice", "save one of the inputs to a file")
    guard.protect(*options.paths)
    if options.prompts is None:
        return _one_prompt(options, profiles, shard)
    return PromptSource(
        options.prompts,
        options.input_format,
        [profile.about.template for profile in profiles],
        Shard.parse(shard) if shard else WHOLE,
        fields=options.field or (),
        last_message=options.last_message,
        key_fields=_key_fields(profiles),
        columns=parse_columns(options.columns),
        splits=options.split or (),
        references=options.references or (),
        limit=options.limit,
        shots=_draw(options, profiles),
        folder=study and study.parent,
    )


def refuse_file_options(options: InputOptions, *, spare: Collection[str] = ()) -> None:
    """Refuse the options that describe `--prompts`, for a command that was given none."""
    for name in (*_FORMAT_OPTIONS, "references", "limit", "shots", "shots_from"):
        if name not in spare and getattr(options, name):
            fix = "add --prompts FILE, or --prompts - for a pipe"
            raise DecodeError(f"{as_flag(name, None)} describes --prompts", fix)


def _key_fields(profiles: Sequence[Profile]) -> list[str]:
    return catalog.per_prompt_keys(*(profile.strategy.key for profile in profiles))


def _draw(options: InputOptions, profiles: Sequence[Profile]) -> Draw | None:
    """Unless the profiles have one seed, it is 0, so that shards and a resumed run all draw the same examples."""
    if not options.shots:
        return None
    seeds = {profile.common.seed for profile in profiles}
    seed = seeds.pop() if len(seeds) == 1 else None
    labels = {tuple(getattr(one.strategy, "choices", None) or ()) for one in profiles} - {()}
    return Draw(options.shots, seed or 0, options.shots_from, Choices(labels.pop()) if len(labels) == 1 else None)


def _one_prompt(options: InputOptions, profiles: Sequence[Profile], shard: str | None) -> Prompt:
    templates = [profile.about.template for profile in profiles]
    layouts = Layout.for_each(templates)
    if shard is not None:
        raise DecodeError("--shard splits --prompts", "add --prompts FILE")
    draw = _draw(options, profiles)
    if draw and draw.source is None:
        raise DecodeError("--shots has no examples to draw for one prompt", "add --shots-from FILE")
    refuse_file_options(options, spare=("shots", "shots_from", *(_FORMAT_OPTIONS if draw else ())))

    prompt = read_variants(_lone_text(options, profiles), 1, layouts)
    for variant in (prompt, *prompt.variants.values()):
        variant.check()
    if draw is None:
        return prompt
    layouts = Layout.for_each(templates, options.field or (), _key_fields(profiles), options.split or ())
    reader = Reader(options.input_format, layouts, options.last_message, parse_columns(options.columns))
    return Examples(draw, reader).give(prompt)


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
