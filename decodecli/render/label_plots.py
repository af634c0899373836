"""The figure of a report on labels: the best cell's confusion matrix, and each cell's accuracy against coverage."""

from collections.abc import Callable, Sequence
from typing import Any

from decodecli.render import canvas, scatter
from decodecli.render.label_tables import MAX_MATRIX_LABELS, dense_matrix, short_label
from decodecli.render.series import Methods, look
from decodecli.study.confusion import LabelReport
from decodecli.study.intervals import Estimate
from decodecli.study.report import Row

_MAX_CURVES = 6
_MAX_WRAPPED = 6  # Among more labels than this, there is no room for a second line of a name.
_BASELINE = {"color": "grey", "linestyle": ":"}


def draw_labels(rows: Sequence[Row], methods: Methods) -> Callable[[float], Any] | None:
    """A function that draws the figure at a given width, or None if there is no panel. `rows` are best first."""
    cells = {row.name: row.labels for row in rows if row.labels}
    if not cells:
        return None
    best_name, best = next(iter(cells.items()))
    has_matrix = len(best.classes) <= MAX_MATRIX_LABELS
    covered = dict([(name, labels) for name, labels in cells.items() if labels.coverage][:_MAX_CURVES])
    panels = has_matrix + bool(covered)

    def draw(width: float) -> Any:
        shape = (1, panels) if width == canvas.WIDE else (panels, 1)
        figure = canvas.new_figure(width, 3.8 * shape[0])
        places = figure.subfigures(*shape, squeeze=False).ravel()  # Each panel has its own margins.
        if has_matrix:
            heading = canvas.wrapped(methods.names[best_name], 0.6 * width / shape[1])
            _matrix(places[0].add_subplot(), best, heading)
        if covered:
            axes = places[-1].add_subplot()
            axes.axhline(best.majority_baseline, **_BASELINE)
            canvas.add_legend(figure, [*_coverage(axes, covered, methods), ("majority baseline", _BASELINE)])
        return figure

    return draw if panels else None


def _matrix(axes: Any, labels: LabelReport, heading: str) -> None:
    predicted, counts = dense_matrix(labels)
    largest = max(map(max, counts))
    # A mesh is drawn as shapes. An image would be embedded as a URL, which a page does not load.
    axes.pcolormesh(counts, cmap="Blues", vmin=0)
    inches = 1 if len(predicted) <= _MAX_WRAPPED else 2
    names = [canvas.wrapped(short_label(label), inches) for label in predicted]
    axes.set_title(heading, fontsize=9)
    axes.set(xlabel="prediction", ylabel="reference")
    axes.set_xticks([at + 0.5 for at in range(len(names))], names, rotation=45, ha="right", rotation_mode="anchor")
    axes.set_yticks([at + 0.5 for at in range(len(counts))], names[: len(counts)])
    axes.tick_params(labelsize=canvas.SMALL)
    axes.invert_yaxis()
    for y, line in enumerate(counts):
        for x, count in enumerate(line):
            colour = "white" if count > largest / 2 else "black"
            axes.text(x + 0.5, y + 0.5, f"{count:,}", ha="center", va="center", color=colour, fontsize=canvas.SMALL)


def _coverage(axes: Any, cells: dict[str, LabelReport], methods: Methods) -> canvas.Legend:
    axes.set(xlabel="coverage (%)", ylabel="accuracy (%)", xlim=(0, 104), ylim=(0, 104))
    legend = []
    for place, (name, labels) in enumerate(cells.items()):
        # Cells of one method share its colour, so here the marker and the dashes tell the cells apart.
        style = look(place) | {"color": methods.of[name].style["color"]}
        curve = [
            scatter.Point(scatter.exactly(one.coverage), Estimate(one.accuracy, one.low, one.high), style)
            for one in labels.coverage
        ]
        scatter.draw(axes, [curve])
        legend.append((methods.names[name], style))
    return legend
