"""The options with which `sweep` and `tune` read and write a study file, and write their report to files."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from decodecli.cli.typer_app import option


@dataclass
class StudyOptions:
    study: Annotated[
        Path | None, option("Study", "Take the options from this YAML file. Flags override it.", metavar="FILE")
    ] = None
    save_study: Annotated[
        Path | None,
        option("Study", "Write these options as a study file, with the seed and the revisions.", metavar="FILE"),
    ] = None
    report: Annotated[
        list[Path] | None,
        option("Output", "Also write the report here, as in table.tex or figure.pdf. May be repeated.", metavar="FILE"),
    ] = None
