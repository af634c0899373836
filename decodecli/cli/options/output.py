"""Options that say where results go and in what form, and those for long jobs that write to a file."""

import re
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Literal

from decodecli.cli.typer_app import option
from decodecli.jobs.local_ray import LOCAL
from decodecli.records.output import DEFAULT_ALTERNATIVES, MAX_ALTERNATIVES

OutputFormat = Literal["auto", "table", "text", "json", "jsonl", "csv", "html"]

FormatOption = Annotated[
    OutputFormat,
    option(
        "Output",
        "table, text, json, jsonl, csv or html. Default: auto, a table on a terminal.",
        "--format",
        metavar="FORMAT",
    ),
]
FullOption = Annotated[
    bool, option("Output", "Shorten nothing. Also show the rendered prompt and the engine's counts.", "--full")
]
TreeOption = Annotated[
    bool, option("Output", "Draw the outputs as a prefix tree. Pruned beams are included.", "--tree")
]


@dataclass
class FileOptions:
    out: Annotated[
        Path | None,
        option("Output", "Write to this file. Its ending sets the format.", "--out", "-o", metavar="FILE"),
    ] = None
    overwrite: Annotated[bool, option("Output", "Replace the --out file if it exists.", "--overwrite")] = False


@dataclass
class OutputOptions(FileOptions):
    output_format: FormatOption = "auto"
    alternatives: Annotated[
        int,
        option(
            "Output",
            f"Record the N likeliest tokens at each step. Default: {DEFAULT_ALTERNATIVES}.",
            min=0,
            max=MAX_ALTERNATIVES,
            metavar="N",
        ),
    ] = DEFAULT_ALTERNATIVES
    full: FullOption = False
    strict: Annotated[
        bool, option("Output", "Exit with status 1 if an output ends before its constraint is met.", "--strict")
    ] = False


_RAY_ADDRESS = re.compile(r"auto|local|\w+://\S+|[^\s-]\S*:\d+")


@dataclass
class JobOptions:
    resume: Annotated[bool, option("Long jobs", "Finish the interrupted job in the --out file.", "--resume")] = False
    shard: Annotated[str | None, option("Long jobs", "Run only every N-th prompt, from the I-th.", metavar="I/N")] = (
        None
    )
    ray: Annotated[
        str | None,
        option(
            "Long jobs",
            "Spread the prompts over a Ray cluster, or with no address over this machine.",
            metavar="[ADDRESS]",
        ),
    ] = None
    workers: Annotated[
        int | None,
        option(
            "Long jobs",
            "The number of Ray workers. Default: one per GPU, or one per node and at least 2.",
            min=1,
            max=4096,
            metavar="N",
        ),
    ] = None


def with_ray_address(arguments: list[str]) -> list[str]:
    """Typer has no option whose value may be left out, so a bare `--ray` is given one here."""
    filled = list(arguments)
    for at, (word, following) in enumerate(pairwise([*arguments, ""])):
        if word == "--":  # No options come after it.
            break
        if word == "--ray" and not _RAY_ADDRESS.fullmatch(following):
            filled[at] = f"--ray={LOCAL}"
    return filled
