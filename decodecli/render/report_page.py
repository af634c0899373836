"""A report as one HTML file."""

from itertools import islice
from typing import Any

from decodecli.render import plots
from decodecli.render.page import macros
from decodecli.render.parts import prompt_as_text
from decodecli.render.report_tables import facts, further_sheets, legend, main_sheet
from decodecli.study.collection import Sample
from decodecli.study.report import Report, Row

_MOST_OUTPUTS = 6000  # on the page, shared among the cells


def page(report: Report) -> str:
    each = min(max(_MOST_OUTPUTS // len(report.profiles), 3), 200)
    outputs = [(row, _outputs(report, row, each)) for row in report.profiles]
    return str(macros("report.html").page(summary(report), plots.charts(report), outputs))


def summary(report: Report) -> dict[str, Any]:
    """The verdict and the tables."""
    sheet = main_sheet(report)
    return {
        "verdict": report.verdict.sentence,
        "facts": " · ".join(facts(report)),
        "sheet": sheet,
        "detailed": None if report.asked else main_sheet(report, detailed=True),
        "legend": " ".join(legend(report, sheet.columns)),
        "further": list(further_sheets(report)),
        "places": {row.name: place for place, row in enumerate(report.profiles)},
    }


def _outputs(report: Report, row: Row, most: int) -> list[tuple[str, str, Sample]]:
    collection = report.collection
    every = (
        (prompt_id, prompt_as_text(collection.prompts.get(prompt_id)), sample)
        for prompt_id, samples in collection.cells[row.name].samples.items()
        for sample in samples.values()
    )
    return list(islice(every, most))
