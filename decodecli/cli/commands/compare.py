from functools import partial
from typing import Annotated

from decodecli.cli.batch_run import BatchRun
from decodecli.cli.options.cells import read_cells
from decodecli.cli.options.inputs import InputOptions, read_prompts
from decodecli.cli.options.model import ModelsOptions
from decodecli.cli.options.output import JobOptions, OutputOptions, TreeOption
from decodecli.cli.options.profiles import KeyOptions, profile_option
from decodecli.cli.options.server import ServerOptions
from decodecli.cli.typer_app import option
from decodecli.profiles.files import MAIN_FILES
from decodecli.render.compare_view import CompareView


def compare(
    inputs: InputOptions,
    model: ModelsOptions,
    keys: KeyOptions,
    output: OutputOptions,
    job: JobOptions,
    server: ServerOptions,
    profile: Annotated[
        list[str] | None, profile_option("A profile to compare; repeat it for each. Default: the main six.")
    ] = None,
    isolate: Annotated[bool, option("Other", "Run each profile alone, to time it.", "--isolate")] = False,
    tree: TreeOption = False,
) -> int:
    """Decode with several profiles, and show them side by side.

    Examples:
        decode compare "Why is the sky blue?"
        decode compare "Name a bird." -p top_p -p top_p,temperature=1.5 --tree
        decode compare "Once upon a time" -p greedy -m gpt2 -m distilgpt2
    """
    cells = read_cells(profile or MAIN_FILES, keys.settings(), model, inputs)
    prompts = read_prompts(inputs, cells, job.shard)
    with BatchRun(cells, prompts, inputs, output, job).open("table", tree=tree) as batch:
        batch.start(model, server, partial(CompareView, isolated=isolate, tree=tree), isolate=isolate)
        for record in batch.generate(batch.prompts_left(), cells):
            batch.write(record)
    return batch.status
