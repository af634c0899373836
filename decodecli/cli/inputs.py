"""Where the prompts come from: the argument, --prompts, standard input, or the profiles."""

import os
import re
import stat
from collections.abc import Sequence

from decodecli.cli import guard
from decodecli.cli.options.inputs import InputOptions
from decodecli.cli.terminal import say
from decodecli.errors import DecodeError
from decodecli.files.rows import MAX_LINE
from decodecli.files.text import STDIN, open_text
from decodecli.profiles.profile import Profile
from decodecli.profiles.resolve import agreed
from decodecli.prompts.layout import Layout
from decodecli.prompts.prompt import Prompt, read_under
from decodecli.prompts.shard import WHOLE, Shard
from decodecli.prompts.sources import PromptSource

Prompts = PromptSource | Prompt


def read_prompts(options: InputOptions, profiles: Sequence[Profile], shard: str | None = None) -> Prompts:
    """`profiles` are cells, so they hold the templates."""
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

    prompt = read_under(_lone_text(options, profiles), 1, layouts)
    for variant in (prompt, *prompt.variants.values()):
        if variant.error:
            raise DecodeError(variant.error)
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
    """A pipe or a file, as against a terminal or the null device."""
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
    say(f"no prompt given; using the profile's own: {text!r:.80}")
    return text
