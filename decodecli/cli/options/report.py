"""Options that say how outputs are graded and what their report shows."""

from dataclasses import dataclass
from typing import Annotated

from decodecli.cli.typer_app import option
from decodecli.study.grading import GRADE_NAMES, GRADE_TIMEOUT
from decodecli.study.metrics.overlap import TOKENIZERS


@dataclass
class ReportOptions:
    """Each field is a keyword argument of `decodecli.report` and of `Study`."""

    grade: Annotated[
        list[str] | None,
        option(
            "Grading",
            f"Mark each output right or wrong. Rules: {', '.join(GRADE_NAMES)}. May be repeated, and the last gives "
            "the accuracy. TASK=RULE is for one value of --by.",
            metavar="RULE",
        ),
    ] = None
    grade_timeout: Annotated[
        float,
        option("Grading", f"The time that a grading command may take. Default: {GRADE_TIMEOUT:g}.", metavar="SECONDS"),
    ] = GRADE_TIMEOUT
    wrong: Annotated[
        bool, option("Grading", "List the wrong answers. With --baseline, list the disagreements.", "--wrong")
    ] = False
    calibrate: Annotated[
        bool, option("Grading", "For classify: remove each label's prior before choosing.", "--calibrate")
    ] = False
    metrics: Annotated[
        list[str] | None, option("Report", "The metrics to show, as in accuracy,pass@8, or all.", metavar="NAMES")
    ] = None
    sort: Annotated[
        str | None,
        option("Report", "Rank the cells by this metric. Add :min or :max for a direction.", metavar="METRIC"),
    ] = None
    by: Annotated[str | None, option("Report", "Break the result down by this field, or by file.", metavar="FIELD")] = (
        None
    )
    baseline: Annotated[str | None, option("Report", "Show paired differences from this cell.", metavar="NAME")] = None
    x: Annotated[str | None, option("Report", "The metric on the figure's horizontal axis.", metavar="METRIC")] = None
    y: Annotated[str | None, option("Report", "The metric on the figure's vertical axis.", metavar="METRIC")] = None
    cut_references: Annotated[
        bool, option("Report", "Cut each reference to its outputs' median length.", "--cut-references")
    ] = False
    tokenize: Annotated[str, option("Report", f"BLEU's tokenizer: auto, {', '.join(TOKENIZERS)}.", metavar="NAME")] = (
        "auto"
    )
