"""Options for long jobs."""

import re
from dataclasses import dataclass
from itertools import pairwise
from typing import Annotated

from decodecli.cli.options.groups import option
from decodecli.jobs.local_ray import LOCAL

_RAY_ADDRESS = re.compile(r"auto|local|\w+://\S+|[^\s-]\S*:\d+")


@dataclass
class JobOptions:
    resume: Annotated[bool, option("Long jobs", "Finish the job whose records are in --out.", "--resume")] = False
    shard: Annotated[str | None, option("Long jobs", "Take every N-th prompt, from the I-th.", metavar="I/N")] = None
    ray: Annotated[
        str | None,
        option(
            "Long jobs",
            "Spread the prompts over a Ray cluster; with no address, over this machine.",
            metavar="[ADDRESS]",
        ),
    ] = None
    workers: Annotated[
        int | None,
        option(
            "Long jobs",
            "Ray workers. Default: one for each GPU, else for each node and at least 2.",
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
