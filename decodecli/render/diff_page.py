"""What `decode diff` found, as a page to share, and as a figure of size against divergence and accuracy."""

from functools import partial
from typing import Any

from decodecli.diffing.result import Diff
from decodecli.errors import DecodeError
from decodecli.render import canvas, diff_view, page, scatter
from decodecli.render.series import COLOURS, look
from decodecli.study.intervals import UNKNOWN, Estimate

_KL = "KL from the reference (nats a token)"
_ACCURACY = "accuracy (%)"


def _panels(found: Diff) -> dict[str, list[tuple[str, float, Estimate]]]:
    """The points of each panel, by the title of its vertical axis. A candidate with no size, a server, has none."""
    kls, accuracies = [], []
    for one in found:
        figures = one.checks["answers"].figures
        if one.size and one.kl is not None:
            bounds = UNKNOWN if one.kl_low is None or one.kl_high is None else (one.kl_low, one.kl_high)
            kls.append((one.label, one.size / 1e6, Estimate(one.kl, *bounds)))
        if one.size and "accuracy" in figures:
            estimate = Estimate(*(figures[f"accuracy{end}"] for end in ("", "_low", "_high")))
            accuracies.append((one.label, one.size / 1e6, estimate))
    return {title: points for title, points in ((_KL, kls), (_ACCURACY, accuracies)) if points}


def _draw(found: Diff, width: float) -> Any:
    panels = _panels(found)
    figure = canvas.new_figure(width, 3.4 * len(panels))
    accuracies = (one.checks["answers"].figures.get("reference_accuracy") for one in found)
    accuracy = next((value for value in accuracies if value is not None), None)
    drawn = {}
    for place, (title, named) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(len(panels), 1, place, xlabel="size on disk (MB)", ylabel=title)
        drawn[axes] = [[scatter.Point(scatter.exactly(x), y, look(0), canvas.shorten(name))] for name, x, y in named]
        scatter.draw(axes, drawn[axes])
        axes.margins(0.15, 0.08)
        if title == _KL:
            scatter.scale_to_span(axes, "y", [y.value for _, _, y in named], 10)
        elif accuracy is not None:
            axes.axhline(accuracy, color=COLOURS[1], linestyle=":", label="reference")
            axes.legend()
    canvas.add_caption(figure, ["bars are 95% intervals"])
    canvas.freeze(figure)
    for axes, points in drawn.items():
        scatter.label(axes, points)
    return figure


def as_figure(found: Diff, file_format: str) -> bytes:
    if not _panels(found):
        raise DecodeError("there is nothing to plot: no candidate has both a size and a KL or an accuracy")
    with canvas.styled():
        return canvas.as_file(_draw(found, canvas.WIDE), file_format)


def as_page(found: Diff) -> str:
    chart = None
    if any(len(points) > 1 for points in _panels(found).values()):
        with canvas.styled():
            chart = canvas.in_both_widths(partial(_draw, found))
    return str(page.macros("diff.html").page(found, diff_view, chart))
