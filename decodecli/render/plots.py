"""A report's charts, as figure files or as inline SVG in which each point links to its cell's outputs."""

import io
import math
import re
import textwrap
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from decodecli.errors import DecodeError, needs_extra
from decodecli.render import labels
from decodecli.render.label_tables import MAX_MATRIX_LABELS, dense_matrix, short_label
from decodecli.render.report_tables import (
    count_columns,
    facts,
    main_table,
    one_prompt_remark,
    several_models,
    shown_rows,
)
from decodecli.render.safe import inline
from decodecli.study.intervals import Estimate
from decodecli.study.metrics.catalog import format_value, is_graded, title
from decodecli.study.metrics.labels import LABEL_METRICS
from decodecli.study.metrics.thinking import THINKING_METRICS
from decodecli.study.names import without_model
from decodecli.study.report import Report, Row
from decodecli.study.settings import settings_lines, settings_of

FIGURE_FORMATS = ("pdf", "svg", "png")

# Okabe and Ito's colours, which colour-blind readers can tell apart. Markers differ too.
_COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9"]
_MARKERS = "osD^vPX"
_INK = "#010101"  # In a page, this placeholder is replaced by the page's text colour.
_BAR = {"alpha": 0.35, "linewidth": 1.2}
_MAX_LABELS = 24
_MAX_RANKED = 40
_CAPTION_CHARACTERS_PER_INCH = 14
_CAPTION_LINE_INCHES = 0.135
_COSTS = {
    "tokens_per_prompt": "tokens generated for each prompt",
    "rows_per_prompt": "rows of logits for each prompt (cells that ran together split those they shared)",
}
_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "decode",
    "pdf.fonttype": 42,  # Publishers refuse the default, Type 3.
    "text.parse_math": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    **dict.fromkeys(("text.color", "axes.edgecolor", "axes.labelcolor", "xtick.color", "ytick.color"), _INK),
}

Line = list[tuple[float, int]]  # Each point is the swept key's value and the cell's position in the report.


class _Point(NamedTuple):
    name: str
    x: Estimate
    y: Estimate
    place: int  # The cell's position in the report.
    colour: str
    starred: bool = False
    hollow: bool = False


def charts(report: Report) -> dict[str, str]:
    """Every chart as SVG, by title."""
    with needs_extra("matplotlib", "metrics").rc_context(_STYLE):
        return {heading: _inline_svg(figure) for heading, figure in _figures(report, linked=True)}


def as_figure(report: Report, file_format: str) -> bytes:
    """The most informative chart, as the bytes of a file."""
    with needs_extra("matplotlib", "metrics").rc_context(_STYLE):
        for _, figure in _figures(report, linked=False):
            return _as_file(figure, file_format)
    raise DecodeError("there is nothing to plot: no cell has a finite value of the leading metric")


def scatter_panels(
    x_title: str,
    panels: Mapping[str, Sequence[tuple[str, float, Estimate]]],
    baselines: Mapping[str, float],
    logarithmic: str,
    file_format: str | None,
) -> bytes:
    """Named points with intervals, in a panel for each title. With no format, the result is SVG for a page.

    `baselines` are drawn as lines. The panel named `logarithmic` has a log scale if its values span a wide range.
    """
    with needs_extra("matplotlib", "metrics").rc_context(_STYLE):
        figure = _figure(8, 0.6 + 3.4 * len(panels))
        drawn = {}
        for place, (y_title, named) in enumerate(panels.items(), 1):
            axes = figure.add_subplot(len(panels), 1, place, xlabel=x_title, ylabel=y_title)
            values = [y.value for _, _, y in named]
            if y_title == logarithmic and max(values) > 10 * min(values) > 0:
                axes.set_yscale("log")
                axes.yaxis.set_major_formatter("{x:g}")
                axes.tick_params(which="minor", labelleft=False)
            drawn[axes] = [_Point(name, Estimate(x, x, x), y, 0, _COLOURS[0]) for name, x, y in named]
            _scatter(axes, drawn[axes], linked=False)
            if y_title in baselines:
                axes.axhline(baselines[y_title], color=_COLOURS[1], linestyle=":", linewidth=1, label="reference")
                axes.legend()
        figure.suptitle("bars are 95% intervals", x=0.01, ha="left", fontsize=8, color="dimgrey")
        figure.draw_without_rendering()
        figure.set_layout_engine("none")
        for axes, points in drawn.items():
            _label_points(axes, points)
        return _inline_svg(figure).encode() if file_format is None else _as_file(figure, file_format)


def _as_file(figure: Any, file_format: str) -> bytes:
    file = io.BytesIO()
    undated = {"pdf": {"CreationDate": None}, "svg": {"Date": None}}.get(file_format)
    figure.savefig(file, format=file_format, dpi=200, metadata=undated)
    return file.getvalue()


def _figures(report: Report, *, linked: bool) -> Iterator[tuple[str, Any]]:
    """Draw the charts lazily, most informative first."""
    metric = report.metric
    if metric is None:
        return
    trade_offs = [] if report.grade else _points(report, "diversity", report.likelihood, by_trade_off=True)
    costs = [cost for cost in _COSTS if cost in ("tokens_per_prompt", *report.asked)]
    costs = [cost for cost in costs if cost != metric and len(_points(report, cost, metric)) > 1]
    ranked = [row for row in shown_rows(report) if _finite(row, metric)]
    labelled = [row for row in report.ranked if row.labels]
    # A file holds one chart. That is the one of labels if they have probabilities, or if there is nothing to compare.
    labels_lead = any(row.labels and row.labels.coverage for row in labelled) or len(ranked) == 1
    if labelled and labels_lead and (figure := _labels(report, labelled, linked=linked)):
        yield "Labels", figure
    if report.grade and costs:
        yield f"{title(metric)} against cost", _against_costs(report, metric, costs, linked=linked)
    elif ranked and not (trade_offs and (linked or report.by_trade_off)):  # On the page, the table has ranked them.
        yield f"Cells by {title(metric)}", _ranking(report, ranked[:_MAX_RANKED], metric, linked=linked)
    if trade_offs:
        figure = _trade_offs(report, trade_offs, linked=linked)
        yield f"{title(report.likelihood).capitalize()} against diversity", figure
    if linked:
        for key, lines in _swept(report):
            yield f"Each metric against {key}", _against_key(report, key, lines)


def _labels(report: Report, rows: Sequence[Row], *, linked: bool) -> Any:
    """The best cell's confusion matrix, beside each cell's accuracy against coverage. None if there is neither."""
    best = rows[0].labels
    assert best is not None
    has_matrix = len(best.classes) <= MAX_MATRIX_LABELS
    curves = [(row.name, row.labels.coverage) for row in rows if row.labels and row.labels.coverage][: len(_COLOURS)]
    panels = has_matrix + bool(curves)
    if not panels:
        return None
    figure = _figure(3 + 3.5 * panels, 4.4)
    if has_matrix:
        predicted, counts = dense_matrix(best)
        axes = figure.add_subplot(1, panels, 1, xlabel="prediction", ylabel="reference", title=_shorten(rows[0].name))
        # A mesh is drawn as shapes. An image would be embedded as a URL, which a page does not load.
        largest = max(map(max, counts))
        axes.pcolormesh(counts, cmap="Blues", vmin=0)
        names = [inline(short_label(label)) for label in predicted]
        axes.set_xticks([at + 0.5 for at in range(len(names))], names, rotation=30, ha="right")
        axes.set_yticks([at + 0.5 for at in range(len(counts))], names[: len(counts)])
        axes.invert_yaxis()
        for y, line in enumerate(counts):
            for x, count in enumerate(line):
                colour = "white" if count > largest / 2 else "black"
                axes.text(x + 0.5, y + 0.5, f"{count:,}", ha="center", va="center", color=colour)
    if curves:
        axes = figure.add_subplot(1, panels, panels, xlabel="coverage (%)", ylabel="accuracy (%)")
        for (name, points), colour, marker in zip(curves, _COLOURS, _MARKERS, strict=False):
            xs = [point.coverage for point in points]
            ys = [point.accuracy for point in points]
            axes.plot(xs, ys, color=colour, marker=marker, markersize=4, label=f" {_shorten(name)}")
            axes.vlines(xs, [point.low for point in points], [point.high for point in points], colour, **_BAR)
        axes.axhline(best.majority_baseline, color="grey", linestyle=":", label="majority baseline")
        axes.set(xlim=(0, 104), ylim=(0, 104))
        axes.legend(loc="lower left", fontsize=8)
    _finish(figure, report, linked=linked, by_model=False)
    return figure


def _points(report: Report, x: str, y: str, *, by_trade_off: bool = False) -> list[_Point]:
    points = []
    for row in report.profiles:
        if _finite(row, x, y):
            starred = row.best_trade_off if by_trade_off else report.is_starred(row)
            points.append(_point(report, row, x, y, starred=starred))
    return points


def _point(report: Report, row: Row, x: str, y: str, *, starred: bool) -> _Point:
    """Several models are told apart by colour, which keeps the names short."""
    models = several_models(report.profiles)
    name = row.name
    colour = _COLOURS[1] if starred else _COLOURS[0]
    if row.model in models and len(models) <= len(_COLOURS):
        name = without_model(name)
        colour = _COLOURS[models.index(row.model)]
    return _Point(name, row.metrics[x], row.metrics[y], report.profiles.index(row), colour, starred)


def _votes(report: Report, cost: str) -> list[_Point]:
    """Points for majority votes. A vote among a cell's outputs costs no more than those outputs do."""
    points = []
    for point in _points(report, cost, "accuracy") if report.metric == "accuracy" else ():
        metrics = report.profiles[point.place].metrics
        for name in [name for name in metrics if name.startswith("majority_at_")][-1:]:
            label = f"{point.name}: {title(name)}"
            points.append(point._replace(name=label, y=metrics[name], starred=False, hollow=True))
    return points


def _against_costs(report: Report, metric: str, costs: Sequence[str], *, linked: bool) -> Any:
    """A panel for each cost. Tokens alone understate the cost of a search, which discards most of its rows."""
    figure = _figure(9, 0.6 + 4 * len(costs))
    panels = {}
    for place, cost in enumerate(costs, 1):
        axes = figure.add_subplot(len(costs), 1, place, xlabel=_COSTS[cost], ylabel=_axis(metric))
        panels[axes] = _points(report, cost, metric) + _votes(report, cost)
        _scatter(axes, panels[axes], linked=linked)
        spent = [point.x.value for point in panels[axes]]
        if max(spent) > 4 * min(spent) > 0:
            _use_log_scale(axes)
    _finish(figure, report, linked=linked)
    for axes, points in panels.items():
        _label_points(axes, points)
    return figure


def _trade_offs(report: Report, points: Sequence[_Point], *, linked: bool) -> Any:
    figure = _figure(9, 5.2)
    axes = figure.add_subplot(xlabel="diversity", ylabel=title(report.likelihood))
    for point in points:
        axes.hlines(point.y.value, point.x.low, point.x.high, point.colour, **_BAR)
    _scatter(axes, points, linked=linked)
    front = sorted((point.x.value, point.y.value) for point in points if point.starred)
    axes.plot(*zip(*front, strict=True), color=_COLOURS[1], linestyle=":", linewidth=1)
    _finish(figure, report, linked=linked)
    _label_points(axes, points)
    return figure


def _scatter(axes: Any, points: Sequence[_Point], *, linked: bool) -> None:
    for point in points:
        axes.vlines(point.x.value, point.y.low, point.y.high, point.colour, **_BAR)
        _plot_point(axes, point.x.value, point.y.value, point, linked=linked)
    axes.margins(0.15, 0.08)


def _label_points(axes: Any, points: Sequence[_Point]) -> None:
    named = sorted(points, key=lambda point: not point.starred)
    if len(named) > _MAX_LABELS:
        named = [point for point in named if point.starred][:_MAX_LABELS]
    texts = [labels.Label(_shorten(point.name), point.x.value, point.y.value) for point in named]
    marks = [(point.x.value, point.y.value) for point in points]
    bars = [((point.x.value, point.y.low), (point.x.value, point.y.high)) for point in points]
    bars = [bar for bar in bars if math.isfinite(bar[1][1] - bar[0][1])]
    labels.place(axes, texts, marks, bars)


def _use_log_scale(axes: Any) -> None:
    ticker = needs_extra("matplotlib.ticker", "metrics")
    axes.set_xscale("log")
    axes.xaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
    axes.xaxis.set_major_formatter(ticker.StrMethodFormatter("{x:,g}"))
    axes.xaxis.set_minor_formatter(ticker.NullFormatter())


def _ranking(report: Report, rows: Sequence[Row], metric: str, *, linked: bool) -> Any:
    figure = _figure(8, 1.1 + 0.3 * len(rows))
    axes = figure.subplots()
    points = [_point(report, row, metric, metric, starred=row.name in report.verdict.best) for row in rows]
    for height, point in enumerate(points):
        axes.hlines(height, point.x.low, point.x.high, point.colour, **_BAR)
        _plot_point(axes, point.x.value, height, point, linked=linked)
    axes.set_yticks(range(len(rows)), [_shorten(point.name) for point in points])
    axes.set(xlabel=_axis(metric), ylim=(len(rows) - 0.5, -0.5))
    axes.grid(axis="x", alpha=0.25)
    _finish(figure, report, linked=linked)
    return figure


def _plot_point(axes: Any, x: float, y: float, point: _Point, *, linked: bool) -> None:
    style: dict[str, Any] = {"marker": "o", "markersize": 6, "color": point.colour}
    if point.starred:
        style |= {"marker": "*", "markersize": 12}
    if point.hollow:
        style |= {"marker": "D", "markerfacecolor": "none"}
    axes.plot(x, y, url=f"#profile-{point.place}" if linked else None, **style)


def _finish(figure: Any, report: Report, *, linked: bool, by_model: bool = True) -> None:
    """Freeze the layout, so that labels can be placed. A standalone figure gets a caption above it."""
    models = several_models(report.profiles)
    if by_model and 0 < len(models) <= len(_COLOURS):
        for model, colour in zip(models, _COLOURS, strict=False):
            figure.axes[0].plot([], [], "o", color=colour, label=f" {_shorten(model)}")
        figure.legend(loc="outside lower center", ncols=2)
    if not linked:
        width, height = figure.get_size_inches()
        room = round(width * _CAPTION_CHARACTERS_PER_INCH)
        lines = [part for line in _caption(report) for part in textwrap.wrap(line, room, subsequent_indent="    ")]
        figure.set_size_inches(width, height + _CAPTION_LINE_INCHES * (len(lines) - 1))
        figure.suptitle("\n".join(lines), x=0.01, ha="left", fontsize=8, color="dimgrey")
    figure.draw_without_rendering()
    figure.set_layout_engine("none")


def _caption(report: Report) -> list[str]:
    """The report's facts, and then what its tables would add about each cell: its settings, counts and thinking."""
    models = several_models(report.profiles)
    lines = [" · ".join([*facts(report)[len(models) :], "bars are 95% intervals"]), *one_prompt_remark(report)]
    rows = [row for row in report.ranked if row.rank]
    counts = count_columns(rows)
    about_cells = []
    for at, settings in enumerate(settings_lines(report.cells_of(rows), with_model=True)):
        metrics = rows[at].metrics
        details = [settings, *(f"{column.cells[at]} {column.title}" for column in counts if column.cells[at])]
        for name in filter(metrics.__contains__, (*LABEL_METRICS, *THINKING_METRICS)):
            details.append(f"{title(name)} {format_value(name, metrics[name].value)}")
        if any(details):
            about_cells.append(inline(f"{_shorten(rows[at].name)}: {' · '.join(filter(None, details))}"))
    more = [f"and {len(about_cells) - _MAX_RANKED:,} more cells"] if len(about_cells) > _MAX_RANKED else []
    return [*lines, *about_cells[:_MAX_RANKED], *more]


def _against_key(report: Report, key: str, lines: Mapping[str, Line]) -> Any:
    metrics = main_table(report).metrics
    height = math.ceil(len(metrics) / 4)
    legend_rows = math.ceil(len(lines) / 2) if 1 < len(lines) <= _MAX_LABELS else 0
    figure = _figure(11.5, 2.1 * height + 0.22 * legend_rows)
    for place, metric in enumerate(metrics, 1):
        axes = figure.add_subplot(height, 4, place, title=inline(title(metric)), xlabel=inline(key))
        for number, (name, line) in enumerate(lines.items()):
            style = {"color": _COLOURS[number % len(_COLOURS)], "marker": _MARKERS[number % len(_MARKERS)]}
            measured = [(x, at) for x, at in line if _finite(report.profiles[at], metric)]
            xs = [x for x, _ in measured]
            ys = [report.profiles[at].metrics[metric] for _, at in measured]
            label = f" {_shorten(name)}" if place == 1 else None  # matplotlib hides a label that starts with _.
            axes.plot(xs, [y.value for y in ys], linewidth=1.2, markersize=4, label=label, **style)
            axes.vlines(xs, [y.low for y in ys], [y.high for y in ys], style["color"], alpha=0.4)
            for (x, at), y in zip(measured, ys, strict=True):
                axes.plot(x, y.value, markersize=5, url=f"#profile-{at}", **style)
    if legend_rows:
        figure.legend(loc="outside upper center", ncols=2)
    return figure


def _swept(report: Report) -> Iterator[tuple[str, dict[str, Line]]]:
    """Each numeric swept key, with a line for each set of cells that differ in that key alone."""
    cells = report.collection.cells
    every = [settings_of(cells[row.name]) for row in report.profiles]
    for key in report.swept:
        alike: dict[str, Line] = defaultdict(list)
        for place, settings in enumerate(every):
            if key != "seed" and type(settings.get(key)) in (int, float):
                alike[repr(settings | {key: None, "seed": None})].append((settings[key], place))
        lines = [sorted(line) for line in alike.values() if len(dict(line)) > 1]
        if lines:
            own_value = re.compile(f",{re.escape(key)}=[^,]*")
            yield key, {own_value.sub("", report.profiles[line[0][1]].name): line for line in lines}


def _axis(metric: str) -> str:
    return inline(f"{title(metric)} (%)" if is_graded(metric) else title(metric))


def _shorten(name: str) -> str:
    """Drop the middle of a long name, since cells' names differ at their ends."""
    return inline(name if len(name) <= 64 else f"{name[:31]}…{name[-32:]}")


def _finite(row: Row, *metrics: str) -> bool:
    """A value without an interval is drawn too. matplotlib leaves out its infinite bar."""
    return all(name in row.metrics and math.isfinite(row.metrics[name].value) for name in metrics)


def _figure(width: float, height: float) -> Any:
    return needs_extra("matplotlib.figure", "metrics").Figure((width, height), layout="constrained")


def _inline_svg(figure: Any) -> str:
    text = io.StringIO()
    figure.savefig(text, format="svg", transparent=True, metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    svg = text.getvalue()
    return svg[svg.index("<svg") :].replace(_INK, "currentColor").replace(' target="_blank"', "")
