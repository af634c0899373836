"""Placing a chart's labels so that no label covers a point or another label."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

_DISTANCES = (7, 18, 32, 48, 68, 92, 120, 150)  # These and the sizes below are in typographic points.
# No angle is vertical, because the leader line would be hidden by the point's error bar.
_DEGREES = (35, -35, 145, -145, 0, 180, 20, -20, 160, -160, 55, -55, 125, -125, 70, -70, 110, -110)
_MARKER = 5  # The margin that stays clear around each marker.
_CROSSING = 60  # A label moves up to this much further away to avoid crossing a line.
_LEADER = {"arrowstyle": "-", "color": "grey", "linewidth": 0.5, "shrinkA": 0, "shrinkB": 4}

Position = tuple[float, float]


class Label(NamedTuple):
    text: str
    x: float
    y: float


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
    lines = [Path(to_pixels(bar)) for bar in bars]
    names: list[Any] = []

    def cost(spot: _Spot) -> float:
        crossings = any(line.intersects_bbox(spot.box, filled=False) for line in lines)
        crosses_a_name = any(spot.line.intersects_bbox(name, filled=False) for name in names)
        return spot.distance + _CROSSING * sum([crossings, crosses_a_name])

    for label in labels:
        text = axes.annotate(label.text, label[1:], (0, 0), textcoords="offset points", fontsize=8, va="bottom")
        centre = to_pixels(label[1:])
        spots = _spots(centre, text.get_window_extent().size, scale)
        free = [spot for spot in spots if _within(spot.box, axes.bbox) and not spot.box.count_overlaps(markers + names)]
        if not free:
            text.remove()
            continue
        spot = min(free, key=cost)
        text.set_position((spot.box.p0 - centre) / scale)
        names.append(spot.box.padded(2 * scale))
        if spot.distance > _DISTANCES[0]:
            offset = (spot.line.vertices[1] - centre) / scale
            axes.annotate("", label[1:], offset, textcoords="offset points", arrowprops=_LEADER)
            lines.append(spot.line)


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
