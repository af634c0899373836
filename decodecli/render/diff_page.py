"""What `decode diff` found, as a page to share, and as a figure of size against divergence and accuracy."""

from typing import Any

from decodecli.diffing.result import Diff
from decodecli.errors import DecodeError
from decodecli.render import diff_view, page, plots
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


def _drawing(found: Diff) -> dict[str, Any]:
    accuracies = (one.checks["answers"].figures.get("reference_accuracy") for one in found)
    accuracy = next((value for value in accuracies if value is not None), None)
    baselines = {} if accuracy is None else {_ACCURACY: accuracy}
    return {"x_title": "size on disk (MB)", "panels": _panels(found), "baselines": baselines, "logarithmic": _KL}


def as_figure(found: Diff, file_format: str) -> bytes:
    if not _panels(found):
        raise DecodeError("there is nothing to plot: no candidate has both a size and a KL or an accuracy")
    return plots.scatter_panels(**_drawing(found), file_format=file_format)


def as_page(found: Diff) -> str:
    has_chart = any(len(points) > 1 for points in _panels(found).values())
    chart = plots.scatter_panels(**_drawing(found), file_format=None).decode() if has_chart else None
    return str(page.macros("diff.html").page(found, diff_view, chart))
