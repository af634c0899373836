"""Options that say where results go, and in what form."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from decodecli.cli.options.groups import option
from decodecli.records.output import DEFAULT_ALTERNATIVES, MAX_ALTERNATIVES

OutputFormat = Literal["auto", "table", "text", "json", "jsonl", "csv", "html"]

FormatOption = Annotated[
    OutputFormat,
    option(
        "Output", "auto (tables on a terminal), table, text, json, jsonl, csv or html.", "--format", metavar="FORMAT"
    ),
]
FullOption = Annotated[bool, option("Output", "Fold nothing, and show the prompt as the model saw it.", "--full")]
TreeOption = Annotated[bool, option("Output", "Draw the outputs as a prefix tree, pruned beams included.", "--tree")]


@dataclass
class FileOptions:
    out: Annotated[
        Path | None,
        option("Output", "Write to this file; the format follows its ending.", "--out", "-o", metavar="FILE"),
    ] = None
    overwrite: Annotated[bool, option("Output", "Replace the --out file if it exists.", "--overwrite")] = False


@dataclass
class OutputOptions(FileOptions):
    output_format: FormatOption = "auto"
    alternatives: Annotated[
        int,
        option(
            "Output",
            f"The N likeliest tokens at each step. Default: {DEFAULT_ALTERNATIVES}.",
            min=0,
            max=MAX_ALTERNATIVES,
            metavar="N",
        ),
    ] = DEFAULT_ALTERNATIVES
    full: FullOption = False
    strict: Annotated[
        bool, option("Output", "Exit with status 1 if an output is cut short of its constraint.", "--strict")
    ] = False
