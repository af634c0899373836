"""Results in a notebook: the terminal's views, as HTML with inline styles and no script."""

import io
from collections.abc import Callable

from rich.console import Console
from rich.padding import Padding

from decodecli.diffing.result import Diff
from decodecli.records.explanation import Explanation
from decodecli.records.outcomes import Outcomes
from decodecli.records.output import Output, as_html
from decodecli.render import diff_view, explain_view, parts, report_view
from decodecli.render.outcomes_view import OutcomesView
from decodecli.render.settings import settings_line
from decodecli.render.tables import TablePrinter
from decodecli.render.token_table import print_tokens
from decodecli.render.view import prompt_text
from decodecli.study.report import Report

_COLUMNS = 110
# The frame sets no colour of its own, so that it suits light and dark themes.
_FRAME = '<pre style="font-family:Menlo,Consolas,monospace;font-size:12px;line-height:1.3;overflow-x:auto">{code}</pre>'


def _capture(draw: Callable[[Console], None]) -> str:
    """Return what `draw` prints, as HTML that rich has escaped."""
    console = Console(file=io.StringIO(), record=True, width=_COLUMNS, force_jupyter=False, color_system="256")
    draw(console)
    return console.export_html(inline_styles=True, code_format=_FRAME)


@as_html.register
def _output(output: Output) -> str:
    def draw(console: Console) -> None:
        console.print(prompt_text(output))
        console.print(Padding(parts.output_text(output, full=False), (1, 2), expand=False))
        console.print(parts.facts(output.profile, *parts.output_facts(output), parts.seed_fact([output])))
        console.print(parts.facts(settings_line(output, full=False)))
        for note in output.notes:
            console.print(parts.facts(f"note: {note}"))
        if parts.has_scores(output):
            console.print()
            print_tokens(TablePrinter(console), output, console.width, full=False)

    return _capture(draw)


@as_html.register
def _explanation(explanation: Explanation) -> str:
    return _capture(lambda console: explain_view.show(console, explanation))


@as_html.register
def _outcomes(outcomes: Outcomes) -> str | None:
    return None if outcomes.error else _capture(lambda console: OutcomesView(console).add(outcomes))


@as_html.register
def _report(report: Report) -> str:
    return _capture(lambda console: report_view.show(console, report))


@as_html.register
def _diff(found: Diff) -> str:
    return _capture(lambda console: diff_view.show(console, found))
