"""Drawing points with their intervals, the curves through them, and their labels."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from decodecli.errors import needs_extra
from decodecli.render import labels
from decodecli.study.intervals import Estimate

STAR = {"marker": "*", "markersize": 12}

_BAR = {"alpha": 0.3, "linewidth": 1}
_MAX_LABELS = 40


class Point(NamedTuple):
    x: Estimate
    y: Estimate
    style: Mapping[str, Any]  # The colour and the marker.
    label: str = ""
    url: str | None = None
    starred: bool = False


Curve = Sequence[Point]  # The first point's style also gives that of the line.


def exactly(value: float) -> Estimate:
    return Estimate(value, value, value)


def draw(axes: Any, curves: Sequence[Curve]) -> None:
    for curve in filter(None, curves):
        style = curve[0].style
        if bars := _bars(curve):
            # One line with gaps keeps an SVG much smaller than a line for each bar.
            ends = [end for bar in bars for end in (*bar, (math.nan, math.nan))]
            axes.plot(*zip(*ends, strict=True), color=style["color"], zorder=1, **_BAR)
        if len(curve) > 1:
            axes.plot(*zip(*_centres(curve), strict=True), **{**style, "marker": "none"})
        for point in curve:
            marker = {**point.style, **(STAR if point.starred else {}), "linestyle": "none"}
            axes.plot(point.x.value, point.y.value, url=point.url, zorder=3, **marker)


def label(axes: Any, curves: Sequence[Curve]) -> None:
    """Label the points for which there is room. Among very many, only the starred ones and the curves' ends."""
    points = [point for curve in curves for point in curve]
    named = [point for point in points if point.label]
    if len(named) > _MAX_LABELS:
        ends = [point for curve in curves if len(curve) > 1 for point in (curve[0], curve[-1]) if not point.starred]
        named = [point for point in named if point.starred][:_MAX_LABELS] + (ends if len(ends) <= _MAX_LABELS else [])
    named.sort(key=lambda point: not point.starred)
    texts = [labels.Label(point.label, point.x.value, point.y.value, point.style["color"]) for point in named]
    if texts:
        labels.place(axes, texts, _centres(points), _bars(points))


def scale_to_span(axes: Any, side: str, values: Sequence[float], ratio: float) -> None:
    """Give the axis `x` or `y` a log scale if its largest value is over `ratio` times its smallest."""
    if max(values) > ratio * min(values) > 0:
        ticker = needs_extra("matplotlib.ticker", "metrics")
        axes.set(**{f"{side}scale": "log"})
        axis = getattr(axes, f"{side}axis")
        axis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5) if max(values) <= 100 * min(values) else (1,)))
        axis.set_major_formatter(ticker.StrMethodFormatter("{x:,g}"))
        axis.set_minor_locator(ticker.NullLocator())


def _centres(points: Sequence[Point]) -> list[labels.Position]:
    return [(point.x.value, point.y.value) for point in points]


def _bars(points: Sequence[Point]) -> list[Sequence[labels.Position]]:
    """The two ends of each interval. An interval that is unknown, or has no width, has no bar."""
    bars: list[Sequence[labels.Position]] = []
    for x, y, *_ in points:
        bars += [((x.low, y.value), (x.high, y.value))] if 0 < x.high - x.low < math.inf else []
        bars += [((x.value, y.low), (x.value, y.high))] if 0 < y.high - y.low < math.inf else []
    return bars
