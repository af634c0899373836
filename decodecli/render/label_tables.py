"""The tables of a report on labels: the confusion matrix, and accuracy against coverage."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from decodecli.render import parts
from decodecli.render.tables import TableColumn, text_column
from decodecli.study.confusion import LabelReport
from decodecli.study.report import Row

NO_ANSWER = "(none)"
MAX_MATRIX_LABELS = 12  # A larger matrix is listed as its commonest mistakes.

_MAX_CELLS = 3  # Among more cells than this, only the best gets tables. JSON and CSV have all of them.
_MAX_MISTAKES = 15
_LONGEST_LABEL = 24

Table = tuple[str, list[TableColumn]]  # A heading, and the columns.


def label_tables(rows: Sequence[Row], names: Mapping[str, str]) -> Iterator[Table]:
    """`rows` are the cells, best first. `names` maps their names to those to show."""
    labelled = [(names[row.name], row.labels) for row in rows if row.labels]
    shown = 1 if len(labelled) > _MAX_CELLS else _MAX_CELLS
    for name, labels in labelled[:shown]:
        of = f" of {name}" if len(rows) > 1 else ""
        if len(labels.classes) <= MAX_MATRIX_LABELS:
            yield f"Confusion matrix{of}: references in rows, predictions in columns", _matrix(labels)
        elif mistakes := _mistakes(labels):
            yield f"The commonest mistakes{of}, among {len(labels.classes):,} labels", mistakes
        if labels.coverage:
            yield f"Accuracy against coverage{of}, if only outputs at or above a threshold are kept", _coverage(labels)
    if hidden := labelled[shown:]:
        yield f"The labels of {parts.counted(len(hidden), 'more cell')} are in --format json and csv", []


def label_facts(rows: Sequence[Row]) -> list[str]:
    """The majority baseline, which is the same for all cells unless their prompts differ."""
    baselines = {
        f"{labels.majority_baseline:.1f}%": labels.majority_label for row in rows if (labels := row.labels) is not None
    }
    facts = [f"{value} (always {short_label(label)})" for value, label in baselines.items()]
    return [f"majority baseline {', '.join(facts)}"] if facts else []


def short_label(label: str | None) -> str:
    """A long label keeps both of its ends, since labels often differ only at one."""
    if label is None:
        return NO_ANSWER
    half = _LONGEST_LABEL // 2
    return label if len(label) <= _LONGEST_LABEL else f"{label[:half]}…{label[1 - half :]}"


def dense_matrix(labels: LabelReport) -> tuple[list[str | None], list[list[int]]]:
    """The columns' labels, and the counts [reference, prediction]. Outputs with no answer get a last column."""
    counts = {(one.reference, one.predicted): one.count for one in labels.confusion}
    columns: list[str | None] = [one.label for one in labels.classes]
    columns += [None] if any(one.predicted is None for one in labels.confusion) else []
    return columns, [[counts.get((one.label, column), 0) for column in columns] for one in labels.classes]


def _matrix(labels: LabelReport) -> list[TableColumn]:
    predicted, counts = dense_matrix(labels)
    columns = [text_column("reference", [short_label(one.label) for one in labels.classes])]
    columns += [TableColumn(short_label(one), [f"{row[at]:,}" for row in counts]) for at, one in enumerate(predicted)]
    for name, title in (("precision", "precision"), ("recall", "recall"), ("f1", "F1")):
        columns.append(TableColumn(title, [f"{getattr(one, name):.1f}" for one in labels.classes], dim=True))
    return columns


def _mistakes(labels: LabelReport) -> list[TableColumn]:
    wrong = [one for one in labels.confusion if one.reference != one.predicted]
    shown = sorted(wrong, key=lambda one: -one.count)[:_MAX_MISTAKES]
    columns = [
        text_column("reference", [short_label(one.reference) for one in shown]),
        text_column("predicted", [short_label(one.predicted) for one in shown]),
        TableColumn("outputs", [f"{one.count:,}" for one in shown]),
    ]
    return columns if shown else []


def _coverage(labels: LabelReport) -> list[TableColumn]:
    points = labels.coverage
    thresholds = [np.format_float_positional(one.threshold, min_digits=2) for one in points]
    width = max(map(len, thresholds))
    return [
        TableColumn(
            "threshold", [one.ljust(width, "0") for one in thresholds], "the least probability of the top choice"
        ),
        TableColumn("outputs", [f"{one.outputs:,}" for one in points]),
        TableColumn("coverage", [f"{one.coverage:.1f}" for one in points], "% of outputs kept"),
        TableColumn("accuracy", [f"{one.accuracy:.1f}" for one in points]),
        TableColumn("95%", [f"{one.low:.1f}…{one.high:.1f}" for one in points], dim=True),
    ]
