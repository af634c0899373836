"""Naming the points of a chart, so that no name covers another, or a point."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

_DISTANCES = (7, 18, 32, 48, 68, 92, 120, 150)  # in points
_DEGREES = (35, -35, 145, -145, 0, 180, 90, -90, 65, -65, 115, -115)
_MARKER = 5  # points around each marker that stay clear


class Label(NamedTuple):
    text: str
    x: float
    y: float


def place(axes: Any, labels: Sequence[Label], points: Sequence[tuple[float, float]]) -> None:
    """Each takes the nearest free place, with a line back to its point if that is far. The layout must be final."""
    from matplotlib.transforms import Bbox

    scale = axes.figure.dpi / 72
    taken = [Bbox([centre, centre]).padded(_MARKER * scale) for centre in axes.transData.transform(points)]
    for label in labels:
        text = axes.annotate(label.text, (label.x, label.y), (0, 0), textcoords="offset points", fontsize=8)
        width, height = text.get_window_extent().size
        centre = axes.transData.transform((label.x, label.y))
        for across, up, distance in _offsets():
            # The name's nearest edge or corner lies at the offset.
            left = centre[0] + across * scale - width * _behind(across)
            bottom = centre[1] + up * scale - height * _behind(up)
            box = Bbox.from_bounds(left, bottom, width, height)
            if _within(box, axes.bbox) and not box.count_overlaps(taken):
                taken.append(box.padded(2 * scale))
                text.set(position=((left - centre[0]) / scale, (bottom - centre[1]) / scale), va="bottom")
                if distance > _DISTANCES[0]:
                    line = {"arrowstyle": "-", "color": "grey", "linewidth": 0.5, "shrinkA": 0, "shrinkB": 4}
                    axes.annotate("", (label.x, label.y), (across, up), textcoords="offset points", arrowprops=line)
                break
        else:
            text.remove()


def _offsets() -> Iterator[tuple[float, float, float]]:
    for distance in _DISTANCES:
        for degrees in _DEGREES:
            angle = math.radians(degrees)
            yield distance * math.cos(angle), distance * math.sin(angle), distance


def _behind(offset: float) -> float:
    """The share of a name that lies before its anchor, along one axis."""
    if abs(offset) < 1e-6:
        return 0.5
    return 0.0 if offset > 0 else 1.0


def _within(box: Any, frame: Any) -> bool:
    return bool(frame.contains(box.x0, box.y0) and frame.contains(box.x1, box.y1))
