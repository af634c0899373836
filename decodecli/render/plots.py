"""A report's charts, as figure files or as inline SVG in which each point links to its cell's outputs."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from decodecli.errors import DecodeError
from decodecli.records.saved import listed
from decodecli.render import canvas, parts, scatter
from decodecli.render.canvas import INK, NARROW, WIDE, shorten, wrapped
from decodecli.render.label_plots import draw_labels
from decodecli.render.report_tables import (
    count_columns,
    facts,
    main_table,
    one_prompt_remark,
    shown_rows,
)
from decodecli.render.safe import inline
from decodecli.render.scatter import Curve, Point, exactly
from decodecli.render.series import Methods, Series
from decodecli.study.metrics.catalog import describe, format_value, is_graded, title
from decodecli.study.metrics.labels import LABEL_METRICS
from decodecli.study.metrics.thinking import THINKING_METRICS
from decodecli.study.names import split_name
from decodecli.study.report import Report, Row
from decodecli.study.settings import settings_lines, template_texts

FIGURE_FORMATS = ("pdf", "svg", "png")

_MAX_RANKED = 40
_COSTS = {
    "tokens_per_prompt": "tokens generated for each prompt",
    "rows_per_prompt": "rows of logits for each prompt (cells that ran together split those they shared)",
}
_LOGARITHMIC = (*_COSTS, "perplexity")  # These metrics get a log scale if their values span a wide range.
_REFERENCES = {"color": INK, "marker": "+", "markersize": 11, "markeredgewidth": 2, "linestyle": "none"}
_REFERENCE_LINE = {"color": INK, "linewidth": 0.8}
_HOLLOW = {"markerfacecolor": "none", "markersize": 8, "linestyle": "none"}

Draw = Callable[[float], Any]  # The function makes a figure of a given width, in inches.


class Chart(NamedTuple):
    """A part of a page. Its figures are SVG."""

    heading: str
    shown: list[str]
    legend: str = ""
    folded: Sequence[str] = ()
    summary: str = ""  # The words that unfold the folded figures.
    note: str = ""


def charts(report: Report) -> list[Chart]:
    """Every chart of a report's page."""
    plots = _Plots(report, linked=True)
    with canvas.styled():
        found: list[Chart] = []
        for heading, draw in plots.each():
            svg = canvas.in_both_widths(draw, plots.titles)
            if report.axes and found:  # The first chart is the one that was asked for.
                found.append(Chart(heading, [], folded=[svg], summary="Show the figure"))
            else:
                found.append(Chart(heading, [svg], note=" · ".join(plots.left_out())))
        return found + [plots.against_key(key, curves) for key, curves in plots.methods.by_key()]


def as_figure(report: Report, file_format: str) -> bytes:
    """The most informative chart, as the bytes of a file."""
    if report.axes and not any(_finite(row, *report.axes) for row in report.profiles):
        raise DecodeError(f"there is nothing to plot: no cell has finite values of both {' and '.join(report.axes)}")
    with canvas.styled():
        for _, figure in _figures(report, linked=False):
            return canvas.as_file(figure, file_format)
    raise DecodeError("there is nothing to plot: no cell has a finite value of the leading metric")


def _figures(report: Report, *, linked: bool) -> Iterator[tuple[str, Any]]:
    return ((heading, draw(WIDE)) for heading, draw in _Plots(report, linked=linked).each())


class _Plots:
    """Draws one report's figures. Those for a page are `linked`, and the others have a caption."""

    def __init__(self, report: Report, *, linked: bool) -> None:
        self._report = report
        self._linked = linked
        self._urls = {row.name: f"#profile-{place}" for place, row in enumerate(report.profiles)} if linked else {}
        names = report.names
        self.titles = {url: names[name] for name, url in self._urls.items()}
        self.methods = Methods(report)

    def each(self) -> Iterator[tuple[str, Draw]]:
        """The charts with their headings, most informative first."""
        report, metric = self._report, self._report.metric
        if report.axes:
            yield self._against(report.axes[:1], report.axes[1])
        trade_off = ["diversity", report.likelihood]
        has_trade_off = not report.grade and self._count(*trade_off) and set(report.axes) != set(trade_off)
        costs = [cost for cost in _COSTS if report.grade and cost in ("tokens_per_prompt", *report.asked)]
        costs = [cost for cost in costs if metric and cost != metric and self._count(cost, metric) > 1]
        ranked = [row for row in shown_rows(report) if metric and _finite(row, metric)]
        labelled = [row for row in report.ranked if row.labels]
        # A file holds one chart. That is the one of labels if they have probabilities, or there is nothing to compare.
        labels_lead = any(row.labels and row.labels.coverage for row in labelled) or len(ranked) == 1
        if labels_lead and (draw := draw_labels(labelled, self.methods)):
            yield "Labels", lambda width: self._finish(draw(width))
        is_ranked_elsewhere = has_trade_off and (self._linked or report.by_trade_off)  # A page's table ranks the cells.
        if metric and costs:
            if report.axes != [*costs, metric]:
                yield self._against(costs, metric, "cost")
        elif metric and ranked and not is_ranked_elsewhere:
            yield f"Cells by {title(metric)}", partial(self._ranking, ranked[:_MAX_RANKED], metric)
        if has_trade_off:
            yield self._against(trade_off[:1], trade_off[1])

    def left_out(self) -> list[str]:
        """For each of the chosen axes, a phrase that names the cells that have no place on it."""
        phrases = []
        for metric in dict.fromkeys(self._report.axes):
            rows = [row for method in self.methods.series for row in method.rows if not _finite(row, metric)]
            if names := [shorten(self.methods.names[row.name]) for row in rows]:
                phrases.append(inline(f"not drawn, for lack of a finite {title(metric)}: {listed(names)}"))
        return phrases

    def _count(self, x: str, y: str) -> int:
        return sum(_finite(row, x, y) for row in self._report.profiles)

    def _against(self, xs: Sequence[str], y: str, noun: str = "") -> tuple[str, Draw]:
        return f"{title(y)} against {noun or title(xs[0])}", partial(self._curves, xs, y)

    def _curves(self, xs: Sequence[str], y: str, width: float) -> Any:
        """A panel for each metric in `xs`, with a curve for each method."""
        height = 4.4 if width == WIDE else 3.6
        figure = canvas.new_figure(width, height * len(xs))
        legend: dict[Any, tuple[str, Any]] = {}
        panels: dict[Any, list[Curve]] = {}
        for place, x in enumerate(xs, 1):
            axes = figure.add_subplot(len(xs), 1, place, xlabel=self._axis(x, width), ylabel=self._axis(y, height))
            curves = panels[axes] = []
            for method in self.methods.series:
                if curve := self._curve(method, x, y):
                    curves.append(curve)
                    legend[method.number] = method.label, method.style
            for name, point in self._votes(x) if y == "accuracy" and x in _COSTS else ():
                curves.append([point])
                legend[name] = name, {**_HOLLOW, "color": INK, "marker": "o"}
            if style := self._add_references(axes, curves, x, y):
                legend["references"] = "references", style
            points = [point for curve in curves for point in curve]
            if any(point.starred for point in points):
                best = f"best in {title(str(self._report.metric))}"
                legend["star"] = best, {**scatter.STAR, "color": INK, "linestyle": "none"}
            scatter.draw(axes, curves)
            axes.margins(0.08)
            for side, metric in (("x", x), ("y", y)):
                if metric in _LOGARITHMIC and points:
                    scatter.scale_to_span(axes, side, [getattr(point, side).value for point in points], 4)
        self._finish(figure, list(legend.values()))
        for axes, curves in panels.items():
            scatter.label(axes, curves)
        return figure

    def _curve(self, method: Series, x: str, y: str) -> Curve:
        """A star is shown only where an axis is the metric that earned it."""
        report = self._report
        has_stars = report.metric in (x, y)
        texts = [f"{value:g}" for value in method.values] or [shorten(method.name)]
        return [
            self._point(row, x, y, method.style)._replace(label=text, starred=has_stars and report.is_starred(row))
            for row, text in zip(method.rows, texts, strict=True)
            if _finite(row, x, y)
        ]

    def _point(self, row: Row, x: str, y: str, style: dict[str, Any]) -> Point:
        return Point(row.metrics[x], row.metrics[y], style, url=self._urls.get(row.name))

    def _votes(self, cost: str) -> Iterator[tuple[str, Point]]:
        """Points for majority votes. A vote among a cell's outputs costs no more than those outputs do."""
        for method in self.methods.series:
            for row in method.rows:
                for vote in [name for name in row.metrics if name.startswith("majority_at_")][-1:]:
                    if _finite(row, cost, vote):
                        point = self._point(row, cost, vote, method.style | _HOLLOW)
                        yield title(vote), point._replace(x=exactly(point.x.value))

    def _add_references(self, axes: Any, curves: list[Curve], x: str | None, y: str) -> dict[str, Any] | None:
        """The references are a mark if they have both metrics, and a line if they have one. Returns their style."""
        row = self.methods.references
        if row and x and _finite(row, x, y):
            curves.append([self._point(row, x, y, _REFERENCES)])
            return _REFERENCES
        for metric, line, band in ((x, axes.axvline, axes.axvspan), (y, axes.axhline, axes.axhspan)):
            if row and metric and _finite(row, metric):
                estimate = row.metrics[metric]
                line(estimate.value, zorder=1, **_REFERENCE_LINE)
                if math.isfinite(estimate.high - estimate.low):
                    band(estimate.low, estimate.high, color=INK, alpha=0.06, linewidth=0)
                return _REFERENCE_LINE
        return None

    def _ranking(self, rows: Sequence[Row], metric: str, width: float) -> Any:
        names = [wrapped(self.methods.names.get(row.name, row.name), 0.45 * width) for row in rows]
        lines = max(name.count("\n") + 1 for name in names)
        figure = canvas.new_figure(width, 0.8 + (0.14 + 0.15 * lines) * len(rows))
        axes = figure.add_subplot(xlabel=self._axis(metric, width / 2), ylim=(len(rows) - 0.5, -0.5))
        for height, row in enumerate(rows):
            style = self.methods.of[row.name].style if row.name in self.methods.of else _REFERENCES
            point = self._point(row, metric, metric, style)
            scatter.draw(axes, [[point._replace(y=exactly(height), starred=row.name in self._report.verdict.best)]])
        axes.set_yticks(range(len(rows)), names, fontsize=canvas.SMALL)
        axes.grid(axis="x", alpha=0.25)
        return self._finish(figure)

    def against_key(self, key: str, curves: Sequence[Series]) -> Chart:
        """A small figure for each metric, which a page arranges to fit. Those that were not chosen are folded away."""
        report = self._report
        chosen = [*report.axes, *filter(None, [report.metric]), *report.asked]
        legend = {curve.number: (curve.name, curve.style) for curve in curves}
        panels = {}
        for metric in dict.fromkeys([*chosen, *main_table(report).metrics]):
            drawn: list[Curve] = [
                [
                    Point(exactly(value), row.metrics[metric], curve.style, url=self._urls[row.name])
                    for value, row in zip(curve.values, curve.rows, strict=True)
                    if _finite(row, metric) and math.isfinite(value)
                ]
                for curve in curves
            ]
            if any(drawn):
                # Fixed margins align the panels, and are much quicker than a computed layout.
                figure = canvas.new_figure(NARROW, 2.4, layout="none")
                axes = figure.add_axes((0.17, 0.19, 0.79, 0.68), xlabel=inline(key))
                axes.set_title(_unit_title(metric), fontsize=10)
                if style := self._add_references(axes, drawn, None, metric):
                    legend[-1] = "references", style
                scatter.draw(axes, drawn)
                scatter.scale_to_span(axes, "x", [point.x.value for curve in drawn for point in curve], 10)
                panels[metric] = canvas.as_inline_svg(figure, link_titles=self.titles)

        def draw_legend(width: float) -> Any:
            figure = canvas.new_figure(width, 0.12)
            canvas.add_legend(figure, list(legend.values()))
            return figure

        shown = [metric for metric in panels if metric in chosen] or list(panels)[:1]
        folded = [svg for metric, svg in panels.items() if metric not in shown]
        summary = parts.counted(len(folded), "other metric")
        return Chart(
            f"Against {key}", [panels[one] for one in shown], canvas.in_both_widths(draw_legend), folded, summary
        )

    def _axis(self, metric: str, inches: float) -> str:
        """An axis says what its metric means, since a figure may be seen without the table's legend."""
        name, meaning = describe(metric, self._report.collection.method_fields)
        text = f"{name} ({meaning})" if meaning and not is_graded(metric) else _unit_title(metric)
        return wrapped(_COSTS.get(metric, text), 0.85 * inches)

    def _finish(self, figure: Any, legend: canvas.Legend = ()) -> Any:
        if legend:
            canvas.add_legend(figure, legend)
        if not self._linked:
            canvas.add_caption(figure, self._caption())
        canvas.freeze(figure)
        return figure

    def _caption(self) -> list[str]:
        """The report's facts, and then what its tables would add about each cell: its settings, counts and thinking."""
        report = self._report
        known = facts(report if "bleu" in (*report.axes, report.metric) else replace(report, tokenizer=None))
        lines = [" · ".join([*known, "bars are 95% intervals"]), *one_prompt_remark(report)]
        rows = [row for row in report.ranked if row.name in self.methods.of]
        counts = count_columns(rows)
        details: dict[int, dict[str, str]] = defaultdict(dict)  # The keys are a series' number, then a cell's name.
        for at, (row, settings) in enumerate(zip(rows, settings_lines(report.cells_of(rows)), strict=True)):
            evident = f"strategy={split_name(row.name)[0]}"
            own = [" ".join(word for word in settings.split(" ") if word != evident)]
            own += [f"{column.cells[at]} {column.title}" for column in counts if column.cells[at]]
            for name in filter(row.metrics.__contains__, (*LABEL_METRICS, *THINKING_METRICS)):
                own.append(f"{title(name)} {format_value(name, row.metrics[name].value)}")
            details[self.methods.of[row.name].number][self.methods.names[row.name]] = " · ".join(filter(None, own))
        about = []
        for method in self.methods.series:
            texts = details[method.number]
            if len(set(texts.values())) == 1:  # One line is enough if all the method's cells would say the same.
                each = " (each cell)" if counts and method.key else ""
                texts = {method.name + each: next(iter(texts.values()))}
            about += [inline(f"{shorten(name)}: {text}") for name, text in texts.items() if text]
        templates = template_texts(report.cells_of(rows), report.collection.names)
        about += [f"{shorten(name)}: {shorten(text, 200)}" for name, text in templates.items()]
        more = [f"and {len(about) - _MAX_RANKED:,} more"] if len(about) > _MAX_RANKED else []
        return [*lines, *self.left_out(), *about[:_MAX_RANKED], *more]


def _unit_title(metric: str) -> str:
    return inline(f"{title(metric)} (%)" if is_graded(metric) else title(metric))


def _finite(row: Row, *metrics: str) -> bool:
    return all(name in row.metrics and math.isfinite(row.metrics[name].value) for name in metrics)
