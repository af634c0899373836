"""Options that say where the prompts are."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import typer

from decodecli.cli.options.groups import option
from decodecli.files.text import STDIN
from decodecli.prompts.formats import InputFormat
from decodecli.prompts.last_message import LastMessage
from decodecli.prompts.prompt import Truncation


@dataclass
class InputOptions:
    argument: Annotated[
        str | None,
        typer.Argument(
            metavar="PROMPT", help=r"Does not read \n. Default: standard input, else the profile's own prompt."
        ),
    ] = None
    prompt: Annotated[str | None, option("Input", "The same as the argument.")] = None
    prompts: Annotated[
        list[str] | None,
        option(
            "Input",
            "A file of prompts, a folder of documents, or - for standard input; may be repeated.",
            metavar="FILE",
        ),
    ] = None
    input_format: Annotated[
        InputFormat | None,
        option("Input", "text, jsonl, json, csv, tsv or parquet. Default: the file's ending.", metavar="FORMAT"),
    ] = None
    field: Annotated[
        list[str] | None,
        option(
            "Input",
            "The file's SOURCE serves as NAME, as in reference=Answer or prompt=turns[0]; may be repeated.",
            metavar="NAME=SOURCE",
        ),
    ] = None
    template: Annotated[
        list[str] | None,
        option(
            "Input",
            r"Builds each prompt from {prompt} or any field of its record. Does not read \n. "
            "Repeat it to compare templates, except in run.",
            metavar="TEXT",
        ),
    ] = None
    last_message: Annotated[
        LastMessage | None,
        option(
            "Input",
            "For a chat that ends with the assistant: continue that message, or make it the reference. "
            "Default: reference for score, else continue.",
            metavar="USE",
        ),
    ] = None
    truncate: Annotated[Truncation | None, option("Input", "Cut a prompt that the model's window cannot hold.")] = None

    @property
    def paths(self) -> list[Path]:
        """The files and folders that prompts are read from. An output must be none of them, and in none of them."""
        return [Path(location) for location in self.prompts or () if location != STDIN]
