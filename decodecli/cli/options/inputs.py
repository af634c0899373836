"""Options that say where the prompts are."""

from dataclasses import dataclass
from typing import Annotated

import typer

from decodecli.cli.options.groups import option
from decodecli.prompts.formats import InputFormat
from decodecli.workbench.encoding import Truncation


@dataclass
class InputOptions:
    argument: Annotated[
        str | None, typer.Argument(metavar="PROMPT", help="Default: standard input, else the profile's own prompt.")
    ] = None
    prompt: Annotated[str | None, option("Input", "The same as the argument.")] = None
    prompts: Annotated[str | None, option("Input", "A file of prompts; - is standard input.", metavar="FILE")] = None
    input_format: Annotated[
        InputFormat | None,
        option("Input", "text, jsonl, json, csv or tsv. Default: the file's ending.", metavar="FORMAT"),
    ] = None
    template: Annotated[str | None, option("Input", "Builds each prompt from {prompt} or any field of its record.")] = (
        None
    )
    truncate: Annotated[Truncation | None, option("Input", "Cut a prompt that the model's window cannot hold.")] = None
