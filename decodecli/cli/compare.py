from typing import Annotated

import typer

from decodecli.cli.decoding import Decoding
from decodecli.cli.options.groups import with_groups
from decodecli.cli.options.inputs import InputOptions
from decodecli.cli.options.jobs import JobOptions
from decodecli.cli.options.model import ModelOptions
from decodecli.cli.options.output import OutputOptions, TreeOption
from decodecli.cli.options.profiles import KeyOptions, profile_option
from decodecli.profiles.files import MAIN_FILES
from decodecli.profiles.resolve import resolve


@with_groups
def compare(
    inputs: InputOptions,
    model: ModelOptions,
    keys: KeyOptions,
    output: OutputOptions,
    job: JobOptions,
    profile: Annotated[list[str] | None, profile_option("May be repeated. Default: the six main strategies.")] = None,
    isolate: Annotated[bool, typer.Option("--isolate", help="Run each profile alone, to time it.")] = False,
    tree: TreeOption = False,
) -> int:
    """Decode with several profiles in shared passes, and show them side by side."""
    profiles = resolve(profile or MAIN_FILES, keys.settings())
    return Decoding(profiles, model, inputs, output, job, "compare", isolate=isolate, tree=tree).run()
