"""A report's charts, as SVG. Each point links to its profile's outputs."""

import io
import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from decodecli.errors import needs_extra
from decodecli.render.report_view import title
from decodecli.render.safe import inline
from decodecli.study.collection import Group
from decodecli.study.report import Estimate, Report, Row

# Okabe and Ito's colours, which colour-blind readers can tell apart. Markers differ too.
_COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9"]
_MARKERS = "osD^vPX"
_INK = "#010101"  # stands for the page's own text colour
_MOST_LABELS = 24
_STYLE = {
    **{"svg.fonttype": "none", "svg.hashsalt": "decode", "text.parse_math": False, "font.size": 9},
    **{"axes.spines.top": False, "axes.spines.right": False, "legend.frameon": False},
    **dict.fromkeys(("text.color", "axes.edgecolor", "axes.labelcolor", "xtick.color", "ytick.color"), _INK),
}

Line = list[tuple[float, int]]  # the swept key's value, and the profile's place in the report


def charts(report: Report, groups: Mapping[str, Group]) -> dict[str, str]:
    """By title."""
    with needs_extra("matplotlib", "metrics").rc_context(_STYLE):
        found = {f"{title(report.likelihood).capitalize()} against diversity": _trade_offs(report)}
        for key, lines in _swept([groups[row.name] for row in report.profiles]):
            found[f"Each metric against {key}"] = _against_key(report, key, lines)
    return {name: svg for name, svg in found.items() if svg}


def _trade_offs(report: Report) -> str:
    def point(row: Row) -> tuple[Estimate, Estimate]:
        return row.metrics["diversity"], row.metrics[report.likelihood]

    rows = {at: row for at, row in enumerate(report.profiles) if _finite(row, "diversity", report.likelihood)}
    if not rows:
        return ""
    figure = _figure(9, 4.6)
    axes = figure.subplots()
    front = sorted((x.value, y.value) for x, y in (point(row) for row in rows.values() if row.best_trade_off))
    axes.plot(*zip(*front, strict=True), color=_COLOURS[1], linestyle=":", linewidth=1)
    for at, row in rows.items():
        (x, y), colour = point(row), _COLOURS[row.best_trade_off]
        axes.errorbar(x.value, y.value, _spread(y), _spread(x), color=colour, alpha=0.4, linewidth=1)
        marker, size = ("*", 14) if row.best_trade_off else ("o", 7)
        axes.plot(x.value, y.value, marker, color=colour, markersize=size, url=f"#profile-{at}")
        if row.best_trade_off or len(rows) <= _MOST_LABELS:
            axes.annotate(inline(row.name)[:48], (x.value, y.value), (7, 5), textcoords="offset points", fontsize=8)
    axes.set(xlabel="diversity", ylabel=title(report.likelihood))
    return _svg(figure)


def _against_key(report: Report, key: str, lines: Mapping[str, Line]) -> str:
    metrics = list(report.better)
    height, legend_rows = math.ceil(len(metrics) / 4), math.ceil(len(lines) / 2) * (1 < len(lines) <= _MOST_LABELS)
    figure = _figure(11.5, 2.1 * height + 0.22 * legend_rows)
    for place, metric in enumerate(metrics, 1):
        axes = figure.add_subplot(height, 4, place, title=inline(title(metric)), xlabel=key)
        for number, (name, line) in enumerate(lines.items()):
            style = {"color": _COLOURS[number % len(_COLOURS)], "marker": _MARKERS[number % len(_MARKERS)]}
            points = [
                (x, report.profiles[at].metrics[metric], at) for x, at in line if _finite(report.profiles[at], metric)
            ]
            xs, label = [x for x, _, _ in points], f" {inline(name)[:70]}" if place == 1 else None
            axes.plot(xs, [y.value for _, y, _ in points], linewidth=1.2, markersize=4, label=label, **style)
            axes.vlines(xs, [y.low for _, y, _ in points], [y.high for _, y, _ in points], style["color"], alpha=0.4)
            for x, y, at in points:
                axes.plot(x, y.value, markersize=5, url=f"#profile-{at}", **style)
    if legend_rows:
        figure.legend(loc="outside upper center", ncols=2)
    return _svg(figure)


def _swept(groups: Sequence[Group]) -> Iterator[tuple[str, dict[str, Line]]]:
    """Each numeric key, with the lines of profiles that differ in it alone."""
    numeric = [key for group in groups for key, value in group.settings.items() if type(value) in (int, float)]
    for key in dict.fromkeys(numeric):
        if key == "seed" or len({repr(group.settings[key]) for group in groups if key in group.settings}) < 2:
            continue
        alike: dict[str, Line] = defaultdict(list)
        for at, group in enumerate(groups):
            if type(group.settings.get(key)) in (int, float):
                alike[repr(group.settings | {key: None, "seed": None})].append((group.settings[key], at))
        lines = [sorted(line) for line in alike.values() if len(dict(line)) > 1]
        if lines:
            yield key, {re.sub(f",{re.escape(key)}=[^,]*", "", groups[line[0][1]].name): line for line in lines}


def _finite(row: Row, *metrics: str) -> bool:
    return all(
        name in row.metrics and math.isfinite(row.metrics[name].high - row.metrics[name].low) for name in metrics
    )


def _spread(estimate: Estimate) -> list[list[float]]:
    return [[estimate.value - estimate.low], [estimate.high - estimate.value]]


def _figure(width: float, height: float) -> Any:
    return needs_extra("matplotlib.figure", "metrics").Figure((width, height), layout="constrained")


def _svg(figure: Any) -> str:
    text = io.StringIO()
    figure.savefig(text, format="svg", transparent=True, metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    svg = text.getvalue()
    return svg[svg.index("<svg") :].replace(_INK, "currentColor").replace(' target="_blank"', "")
