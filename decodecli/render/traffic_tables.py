"""The columns of a report on a server's log."""

from collections.abc import Sequence

from decodecli.render.tables import TableColumn, non_empty, text_column
from decodecli.study.metrics.catalog import format_unknown_scale
from decodecli.study.report import Traffic

MAX_ERRORS = 10


def traffic_columns(cells: Sequence[Traffic]) -> list[TableColumn]:
    def counts(title: str, name: str, meaning: str = "") -> TableColumn:
        return TableColumn(title, [f"{getattr(cell, name):,}" for cell in cells], meaning)

    def seconds(name: str, meaning: str = "") -> TableColumn:
        values = [getattr(cell, f"latency_{name}") for cell in cells]
        return TableColumn(f"{name} s", ["" if one is None else format_unknown_scale(one) for one in values], meaning)

    waiting = "" if all(cell.includes_waiting for cell in cells) else ", without the wait in the queue"
    return [
        counts("outputs", "outputs"),
        counts("failed", "failed"),
        counts("cut off", "cut_off", "outputs ended by a token limit or the window"),
        *non_empty([seconds("p50", f"the median latency{waiting}"), seconds("p95"), seconds("max")]),
    ]


def error_columns(traffic: Traffic) -> list[TableColumn]:
    errors = traffic.errors[:MAX_ERRORS]
    return [
        TableColumn("outputs", [f"{one.count:,}" for one in errors]),
        text_column("an example's id", [one.id for one in errors]),
        text_column("error", [one.error for one in errors]),
    ]
