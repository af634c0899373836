"""HTML pages that need no network: of outputs, of a report, or of a sweep's report followed by its outputs."""

import contextlib
import math
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from itertools import islice
from typing import Any

from rich.cells import cell_len

from decodecli.errors import DecodeError
from decodecli.records.output import Output, Token
from decodecli.render import parts, plots
from decodecli.render.choice_table import choices_line
from decodecli.render.report_tables import ReportTable, facts, further_tables, main_table, remarks
from decodecli.render.safe import inline, token_label, visible
from decodecli.render.score_view import BOUNDARY, ScoreSummary
from decodecli.render.settings import describe_profiles, differences
from decodecli.render.sinks import GroupSink, Write
from decodecli.render.summary import Summary
from decodecli.render.tables import TableColumn, legend_of, non_empty, split_to_fit, text_column, width_of
from decodecli.render.thought import thought_of
from decodecli.render.token_table import is_chosen, terms_line, token_columns
from decodecli.render.view import runtime_line
from decodecli.study.cells import Sample
from decodecli.study.report import Report, Row

_MAX_OUTPUTS = 6000  # The cells share this limit on the outputs in one page.
_TABLE_ROOM = 136  # The characters of a table that fit in a window of 1,280 pixels, in a wide font.
_NAME_ROOM = 48  # Longer names are split into a column for each key.
_WRAPPED_WIDTH = 24  # Text that is longer than this wraps, and so does a title that is longer than half of this.


@cache
def macros(name: str) -> Any:
    import jinja2

    loader = jinja2.PackageLoader("decodecli.render")
    jinja = jinja2.Environment(
        loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    jinja.filters.update(visible=visible, inline=inline, legend=legend_of, wraps=_wraps)
    return jinja.get_template(name).module


def _wraps(column: TableColumn) -> bool:
    return not column.numeric and any(cell_len(str(cell)) > _WRAPPED_WIDTH for cell in column.cells)


class PageSink(GroupSink):
    """Writes a page one prompt at a time."""

    def __init__(self, write: Write, expected: int) -> None:
        super().__init__(expected)
        self._write_page = write
        self._write_outputs = write  # `SweepPage` points this at a buffer.
        self._summary = Summary()
        self._scores = ScoreSummary()

    def write_group(self, outputs: list[Output]) -> None:
        page = macros("outputs.html")
        if self.prompts == 1:
            scales = {name: scale.band_names for name, scale in parts.SCALES.items()}
            self._write_page(page.start(runtime_line(outputs[0]).plain, scales))
        self._summary.add(outputs)
        self._scores.add(outputs)
        tokens = [token for output in outputs for token in output.tokens]
        max_surprise = max([1.0, *(-token.logprob for token in tokens if token.logprob not in (None, -math.inf))])
        max_kept = max([2, *(token.kept or 0 for token in tokens)])
        shared = [note for note in outputs[0].notes if all(note in output.notes for output in outputs)]
        described = describe_profiles(outputs, full=False)
        cards = []
        for output, name in zip(outputs, parts.output_names(outputs), strict=True):
            card = _card(output, name, parts.divergence(output, outputs), max_surprise, max_kept)
            card["about"] = described.own[output.profile]
            card["notes"] = [note for note in output.notes if note not in shared]
            cards.append(card)
        first = outputs[0]
        seen = dict.fromkeys(str(one.extra["rendered_prompt"]) for one in outputs if "rendered_prompt" in one.extra)
        lines = list(filter(None, [described.shared, *shared]))
        self._write_outputs(page.prompt(first.id, parts.prompt_of(first), seen, lines, cards, max_surprise, max_kept))

    def summarise(self) -> None:
        summary = self._scores if self._scores.totals else self._summary
        notes = [*self._scores.limits(), BOUNDARY] if self._scores.totals else []
        in_tooltips = [column for column in token_columns([], []) if column.title in ("rank", "entropy", "kept")]
        own = differences(self.profiles, full=False)
        settings = text_column("settings", [own[name] for name in summary.totals], "those in which the profiles differ")
        self._write_outputs(macros("outputs.html").end(summary.columns() + non_empty([settings]), notes, in_tooltips))


def _card(output: Output, name: str, divergence: int | None, max_surprise: float, max_kept: int) -> dict[str, Any]:
    details = parts.facts(*parts.output_facts(output), parts.seed_fact([output]), choices_line(output)).plain
    thought = thought_of(output)
    tokens = [*output.tokens[: thought.steps], *parts.answer_tokens(output, thought)]
    return {
        "name": name,
        "thought": thought,
        "facts": details,
        "error": output.error,
        "divergence": divergence,
        "tokens": [token_data(step, token) for step, token in enumerate(tokens, 1)],
        "has_chart": parts.has_scores(output),
        "surprise": [None if one.logprob is None else min(-one.logprob / max_surprise, 1) for one in output.tokens],
        "kept": [math.log(max(one.kept, 1)) / math.log(max_kept) for one in output.tokens if one.kept is not None],
    }


def token_data(step: int, token: Token) -> dict[str, Any]:
    scores = {"rank {:,}": token.rank, "entropy {:.2f}": token.entropy}
    scores |= {"forced": True} if token.forced else {"{:,} kept": token.kept}
    known = [form.format(value) for form, value in scores.items() if value is not None]
    return {
        "text": token.text,
        "label": token_label(token.label),
        "bands": ["" if (band := scale.band_of(token)) is None else band for scale in parts.SCALES.values()],
        "bold": bool(parts.bold_terms(token)),
        "forced": token.forced,
        "removed": token.terms.get("possible") is False,
        "tip": {
            "title": " · ".join([f"step {step}" if token.is_listed else "the server gave no scores", *known]),
            "rows": _alternatives(token),
            "terms": terms_line(token.terms),
        },
    }


def _alternatives(token: Token) -> Sequence[tuple[str, str, float, bool]]:
    own = token.label, token.logprob, True
    rows = [own if is_chosen(other, token) else (other.text, other.logprob, False) for other in token.alternatives]
    if own not in rows and token.logprob is not None:
        rows.append(own)
    return [(token_label(text), parts.percent(value), round(math.exp(value), 3), mine) for text, value, mine in rows]


class SweepPage(PageSink):
    """The report leads the page but is computed last, so the outputs are buffered in a temporary file."""

    def __init__(self, report: Callable[[], Report], write: Write, expected: int) -> None:
        super().__init__(write, expected)
        self._report = report
        self._buffer = tempfile.TemporaryFile("w+", encoding="utf-8", errors="backslashreplace", newline="")  # noqa: SIM115
        self._write_outputs = self._buffer.write

    def close(self) -> None:
        with self._buffer as buffer:
            super().close()
            try:
                if self.prompts:
                    self._write_report()
            finally:
                buffer.seek(0)
                while text := buffer.read(1 << 20):
                    self._write_page(text)

    def _write_report(self) -> None:
        try:
            report = self._report()
        except DecodeError:
            return  # The sweep asks for its report again once the outputs are saved, and fails then.
        charts = []
        with contextlib.suppress(DecodeError):  # The tables need no matplotlib.
            charts = plots.charts(report)
        self._write_page(_report_content(report, charts))


def report_page(report: Report) -> str:
    return str(macros("report.html").page(_report_content(report, plots.charts(report))))


def _report_content(report: Report, charts: Sequence[plots.Chart]) -> Any:
    anchors = {row.name: f"profile-{position}" for position, row in enumerate(report.profiles)}
    limit = min(max(_MAX_OUTPUTS // len(report.profiles), 3), 200)
    main = main_table(report, name_room=_NAME_ROOM)
    return macros("report.html").content(
        verdict=report.verdict.sentence,
        facts=facts(report),
        main=main,
        remarks=remarks(report, main.columns),
        detailed=None if report.asked else main_table(report, name_room=_NAME_ROOM, detailed=True),
        further=further_tables(report, name_room=_NAME_ROOM),
        links=lambda table: [anchors[row.name] for row in table.rows],
        names=report.names,
        fitted=_fitted,
        charts=charts,
        outputs=[(row, _outputs(report, row, limit)) for row in report.profiles],
    )


def _fitted(table: ReportTable) -> Iterator[list[TableColumn]]:
    """Split a table into as many as it takes to fit a window. Each has the names, and some of the groups."""

    def wrapped(column: TableColumn) -> TableColumn:
        cells = ["x" * _WRAPPED_WIDTH] if _wraps(column) else column.cells
        return replace(column, title=column.title[: _WRAPPED_WIDTH // 2], cells=cells)

    room = _TABLE_ROOM - width_of(map(wrapped, table.names))
    columns = iter(table.columns[len(table.names) :])
    for part in split_to_fit((list(map(wrapped, group)) for group in table.groups.values()), room):
        yield [*table.names, *islice(columns, len(part))]


def _outputs(report: Report, row: Row, limit: int) -> list[tuple[str, str, Sample]]:
    every = (
        (prompt_id, parts.prompt_as_text(sample.prompt), sample)
        for prompt_id, samples in report.collection.cells[row.name].samples.items()
        for sample in samples.values()
    )
    return list(islice(every, limit))
