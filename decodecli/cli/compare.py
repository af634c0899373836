from collections.abc import Callable
from functools import partial
from typing import Annotated

import typer
from rich.console import Console

from decodecli import Usage
from decodecli.cli.cells import read_cells
from decodecli.cli.decoding import decode_prompts
from decodecli.cli.options.groups import with_groups
from decodecli.cli.options.inputs import InputOptions
from decodecli.cli.options.jobs import JobOptions
from decodecli.cli.options.model import ModelsOptions
from decodecli.cli.options.output import OutputOptions, TreeOption
from decodecli.cli.options.profiles import KeyOptions, profile_option
from decodecli.cli.writing import Writer
from decodecli.profiles.files import MAIN_FILES
from decodecli.render.compare_view import CompareView


@with_groups
def compare(
    inputs: InputOptions,
    model: ModelsOptions,
    keys: KeyOptions,
    output: OutputOptions,
    job: JobOptions,
    profile: Annotated[list[str] | None, profile_option("May be repeated. Default: the six main strategies.")] = None,
    isolate: Annotated[bool, typer.Option("--isolate", help="Run each profile alone, to time it.")] = False,
    tree: TreeOption = False,
) -> int:
    """Decode with several profiles in shared passes, and show them side by side.

    Examples:
        decode compare "Why is the sky blue?"
        decode compare "Name a bird." -p top_p -p top_p,temperature=1.5 --tree
        decode compare "Once upon a time" -p greedy -m gpt2 -m distilgpt2
    """
    profiles = read_cells(profile or MAIN_FILES, keys.settings(), model, inputs)
    view = partial(compare_view, full=output.full, isolated=isolate, tree=tree)
    return decode_prompts(
        profiles, model, inputs, output, job, piped_format="table", view=view, isolate=isolate, tree=tree
    )


def compare_view(
    writer: Writer, usage: Callable[[], Usage], console: Console, *, full: bool, isolated: bool, tree: bool
) -> CompareView:
    return CompareView(console, writer.expected, usage, many=writer.many, full=full, isolated=isolated, tree=tree)
