"""A report as one HTML file."""

from itertools import islice

from decodecli.render import plots, report_view
from decodecli.render.page import macros
from decodecli.render.parts import prompt_as_text
from decodecli.study.collection import Collection
from decodecli.study.report import Report

_MOST_OUTPUTS = 6000  # on the page, shared among the profiles


def page(report: Report, collection: Collection) -> str:
    def table(field: str) -> list[tuple[int, str, list[tuple[str, str]]]]:
        return [
            (at, report_view.row_name(row), [report_view.cell(name, own.get(name)) for name in report.better])
            for at, row in enumerate(report.profiles)
            if (own := getattr(row, field))
        ]

    each = min(max(_MOST_OUTPUTS // len(report.profiles), 3), 200)
    outputs = []
    for row in report.profiles:
        every = (
            (prompt_id, prompt_as_text(collection.prompts.get(prompt_id)), sample.text)
            for prompt_id, samples in collection.groups[row.name].samples.items()
            for sample in samples.values()
        )
        outputs.append((row, list(islice(every, each))))
    return str(
        macros("report.html").report(
            [report_view.title(name) for name in report.better],
            {"Metrics": table("metrics"), f"Differences from {report.baseline}": table("differences")},
            report_view.legend(report),
            plots.charts(report, collection.groups),
            outputs,
        )
    )
