"""Placing a chart's labels so that no label covers a point or another label."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from decodecli.render.canvas import SMALL

_DISTANCES = (7, 18, 32, 48, 68, 92, 120, 150)  # These and the sizes below are in typographic points.
# No angle is vertical, because the leader line would be hidden by the point's error bar.
_DEGREES = (35, -35, 145, -145, 0, 180, 20, -20, 160, -160, 55, -55, 125, -125, 70, -70, 110, -110)
_MARKER = 5  # The margin that stays clear around each marker.
_CROSSING = 20  # A label moves up to this much further away to avoid crossing a line.
_CROSSING_A_BAR = 8  # An error bar is faint, so it is only worth avoiding on another side of the point.
_LEADER = {"arrowstyle": "-", "color": "grey", "linewidth": 0.5, "shrinkA": 0, "shrinkB": 4}

Position = tuple[float, float]


class Label(NamedTuple):
    text: str
    x: float
    y: float
    colour: str


class _Spot(NamedTuple):
    distance: float
    box: Any  # The box and the line are in pixels.
    line: Any  # The leader line from the point to the label.


def place(axes: Any, labels: Sequence[Label], points: Sequence[Position], bars: Sequence[Sequence[Position]]) -> None:
    """Put each label in the best free spot, with a leader line if that is far away. The layout must be final."""
    from matplotlib.path import Path
    from matplotlib.transforms import Bbox

    scale = axes.figure.dpi / 72
    to_pixels = axes.transData.transform
    markers = [Bbox([centre, centre]).padded(_MARKER * scale) for centre in to_pixels(points)]
    lines = [line.get_transform().transform_path(line.get_path()) for line in axes.lines if _is_solid(line)]
    faint = [Path(to_pixels(bar)) for bar in bars]
    names: list[Any] = []

    def cost(spot: _Spot) -> float:
        crossings = any(line.intersects_bbox(spot.box, filled=False) for line in lines)
        crosses_a_name = any(spot.line.intersects_bbox(name, filled=False) for name in names)
        crosses_a_bar = any(bar.intersects_bbox(spot.box, filled=False) for bar in faint)
        return spot.distance + _CROSSING * sum([crossings, crosses_a_name]) + _CROSSING_A_BAR * crosses_a_bar

    for label in labels:
        point = label.x, label.y
        text = axes.annotate(label.text, point, (0, 0), textcoords="offset points", fontsize=SMALL, va="bottom")
        centre = to_pixels(point)
        spot, least = None, math.inf
        for candidate in _spots(centre, text.get_window_extent().size, scale):
            if candidate.distance >= least:  # The spots come nearest first, so no later one can cost less.
                break
            is_free = _within(candidate.box, axes.bbox) and not candidate.box.count_overlaps(markers + names)
            if is_free and (own := cost(candidate)) < least:
                spot, least = candidate, own
        if spot is None:
            text.remove()
            continue
        text.set_color(label.colour)
        text.set_position((spot.box.p0 - centre) / scale)
        names.append(spot.box.padded(2 * scale))
        if spot.distance > _DISTANCES[0]:
            offset = (spot.line.vertices[1] - centre) / scale
            axes.annotate("", point, offset, textcoords="offset points", arrowprops=_LEADER)
            lines.append(spot.line)


def _is_solid(line: Any) -> bool:
    """Whether a line is a curve or a rule, rather than a lone marker or faint error bars."""
    return len(line.get_xdata()) > 1 and line.get_alpha() is None


def _spots(centre: Position, size: Position, scale: float) -> Iterator[_Spot]:
    """Candidate spots for a label, each with its nearest edge or corner at the end of the leader line."""
    from matplotlib.path import Path
    from matplotlib.transforms import Bbox

    width, height = size
    for distance in _DISTANCES:
        for angle in map(math.radians, _DEGREES):
            x = centre[0] + scale * distance * math.cos(angle)
            y = centre[1] + scale * distance * math.sin(angle)
            left = x - width * _behind(math.cos(angle))
            bottom = y - height * _behind(math.sin(angle))
            yield _Spot(distance, Bbox.from_bounds(left, bottom, width, height), Path([centre, (x, y)]))


def _behind(offset: float) -> float:
    """The share of a label that lies before its anchor, along one axis."""
    if abs(offset) < 1e-6:
        return 0.5
    return 0.0 if offset > 0 else 1.0


def _within(box: Any, frame: Any) -> bool:
    return bool(frame.contains(box.x0, box.y0) and frame.contains(box.x1, box.y1))
