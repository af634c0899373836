"""A report as one HTML file: alone, or before the outputs of a sweep."""

import contextlib
import tempfile
from collections.abc import Callable
from itertools import islice
from typing import Any

from decodecli.errors import DecodeError
from decodecli.render import plots
from decodecli.render.page import PageSink, macros
from decodecli.render.parts import prompt_as_text
from decodecli.render.report_tables import facts, further_sheets, legend, main_sheet
from decodecli.render.sinks import Write
from decodecli.study.collection import Sample
from decodecli.study.report import Report, Row

_MOST_OUTPUTS = 6000  # on the page, shared among the cells


class SweepPage(PageSink):
    """The report comes first and is known last, so the outputs wait in a temporary file."""

    def __init__(self, report: Callable[[], Report], write: Write, expected: int) -> None:
        self._report = report
        self._write_page = write
        self._waiting = tempfile.TemporaryFile("w+", encoding="utf-8", errors="backslashreplace", newline="")  # noqa: SIM115
        super().__init__(self._hold, expected)

    def begin(self, head: str) -> None:
        self._write_page(head)

    def close(self) -> None:
        with self._waiting as waiting:
            super().close()
            try:
                if self.prompts:
                    self._write_report()
            finally:
                waiting.seek(0)
                while text := waiting.read(1 << 20):
                    self._write_page(text)

    def _hold(self, text: str) -> None:
        self._waiting.write(text)

    def _write_report(self) -> None:
        try:
            report = self._report()
        except DecodeError:
            return  # The sweep asks for its report again once the outputs are saved, and fails then.
        charts = {}
        with contextlib.suppress(DecodeError):  # The tables need no matplotlib.
            charts = plots.charts(report)
        self._write_page(_content(report, charts))


def page(report: Report) -> str:
    return str(macros("report.html").page(_content(report, plots.charts(report))))


def _content(report: Report, charts: dict[str, str]) -> Any:
    each = min(max(_MOST_OUTPUTS // len(report.profiles), 3), 200)
    outputs = [(row, _outputs(report, row, each)) for row in report.profiles]
    return macros("report.html").content(_summary(report), charts, outputs)


def _summary(report: Report) -> dict[str, Any]:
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
    every = (
        (prompt_id, prompt_as_text(sample.prompt), sample)
        for prompt_id, samples in report.collection.cells[row.name].samples.items()
        for sample in samples.values()
    )
    return list(islice(every, most))
