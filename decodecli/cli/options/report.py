"""Options that say how outputs are graded and what their report shows."""

from dataclasses import dataclass
from typing import Annotated

from decodecli.cli.options.groups import option
from decodecli.study.grading import GRADE_NAMES, GRADE_TIMEOUT
from decodecli.study.metrics.overlap import TOKENIZERS


@dataclass
class ReportOptions:
    """Each is a keyword of `decodecli.report`, and of `Study`."""

    grade: Annotated[
        str | None, option("Grading", f"Mark each output right or wrong: {', '.join(GRADE_NAMES)}.", metavar="RULE")
    ] = None
    grade_timeout: Annotated[
        float,
        option(
            "Grading", f"How long a command may take over one score. Default: {GRADE_TIMEOUT:g}.", metavar="SECONDS"
        ),
    ] = GRADE_TIMEOUT
    wrong: Annotated[
        bool, option("Grading", "List the prompts missed; with --baseline, those on which cells disagree.", "--wrong")
    ] = False
    metrics: Annotated[
        list[str] | None, option("Report", "Show these, such as accuracy,pass@8; or all.", metavar="NAMES")
    ] = None
    sort: Annotated[str | None, option("Report", "Rank the cells by this metric.", metavar="METRIC")] = None
    by: Annotated[str | None, option("Report", "Break the result down by this field.", metavar="FIELD")] = None
    baseline: Annotated[str | None, option("Report", "Show paired differences from this cell.", metavar="NAME")] = None
    cut_references: Annotated[
        bool, option("Report", "Cut each reference to its outputs' median length.", "--cut-references")
    ] = False
    tokenize: Annotated[str, option("Report", f"BLEU's tokenizer: auto, {', '.join(TOKENIZERS)}.", metavar="NAME")] = (
        "auto"
    )
