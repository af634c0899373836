"""A report as JSON, CSV, Markdown or LaTeX."""

import json
import re
from collections.abc import Iterator
from dataclasses import asdict, replace
from typing import Any

from decodecli.records.output import strict_json
from decodecli.render import latex
from decodecli.render.report_tables import ReportTable, facts, further_tables, main_table, remarks
from decodecli.render.safe import inline, json_line
from decodecli.render.sinks import csv_line
from decodecli.render.tables import TableColumn, legend_of
from decodecli.study.metrics.catalog import title
from decodecli.study.report import Counts, Report, Row

_MAX_OPTIONAL_METRICS = 4  # A printed page cannot scroll.
_ENGINE_METRICS = ("latency", "tokens_per_second", "rows_per_prompt")  # LaTeX has these only if they are asked for.
_NAME_ROOM = 32  # In LaTeX, longer names are split into a column for each key, unless that makes too many.
_MAX_NAME_COLUMNS = 4
_REPEATS_ITS_PROFILE = re.compile(r"^(\w+)((?:,\w+=[\w.+-]+)*?),\1(=[\w.+-]+)")
_COUNTS = list(Counts.__dataclass_fields__)


def as_json(report: Report) -> str:
    return json.dumps(report.to_dict(), indent=2) + "\n"


def as_json_line(report: Report) -> str:
    return json_line(report.to_dict()) + "\n"


def as_csv(report: Report) -> str:
    """A line for each cell and metric. With `--wrong`, a line for each cell and missed prompt."""
    lists_prompts = any(row.wrong is not None for row in report.profiles)
    lines = _misses(report) if lists_prompts else _estimates(report)
    return "".join(csv_line(strict_json(line)) for line in lines)


def _estimates(report: Report) -> Iterator[list[Any]]:
    paired = []
    if report.baseline is not None:
        paired = ["difference", "difference_low", "difference_high", "within_noise", "more_prompts"]
    by = [] if report.by is None else ["by"]
    yield _heading(report, ["profile", "metric", "value", "low", "high", *paired], by)

    for row in report.profiles:
        for name, estimate in row.metrics.items():
            difference: list[Any] = [None] * len(paired)
            if one := row.differences.get(name):
                difference = [one.value, one.low, one.high, one.within_noise, one.more_prompts]
            yield _line(report, row, [name, *vars(estimate).values(), *difference], [None] * len(by))
        for line in (*_label_lines(row), *_traffic_lines(row)):
            yield _line(report, row, [*line, *[None] * len(paired)], [None] * len(by))
        groups = [(value, part.metrics) for value, part in row.by.items()]
        for value, metrics in [*groups, ("(mean)", row.by_mean or {})]:
            for name, estimate in metrics.items():
                yield _line(report, row, [name, *vars(estimate).values(), *[None] * len(paired)], [value])


def _label_lines(row: Row) -> Iterator[tuple[str, float, float | None, float | None]]:
    """The results for labels, each as a name, a value and an interval. A name ends with its keys, as a JSON list."""

    def line(name: str, keys: list[Any], value: float, *interval: float) -> tuple[str, float, Any, Any]:
        low, high = interval or (None, None)
        return name + json.dumps(keys, ensure_ascii=False), value, low, high

    yield from (line("prior", [label], value) for label, value in (row.prior or {}).items())
    if (labels := row.labels) is None:
        return
    yield "majority_baseline", labels.majority_baseline, None, None
    yield from (line("confusion", [one.reference, one.predicted], one.count) for one in labels.confusion)
    for name in ("precision", "recall", "f1"):
        yield from (line(name, [one.label], getattr(one, name)) for one in labels.classes)
    for point in labels.coverage:
        yield line("coverage_at", [point.threshold], point.coverage)
        yield line("accuracy_at", [point.threshold], point.accuracy, point.low, point.high)


def _traffic_lines(row: Row) -> Iterator[tuple[str, float, None, None]]:
    """The counts and latencies of a server's log."""
    for name, value in vars(row.traffic).items() if row.traffic else ():
        if type(value) in (int, float):
            yield name, value, None, None


def _misses(report: Report) -> Iterator[list[Any]]:
    fields = ["id", "score", "answer", "reference", "prompt"]
    passages = ["passage"]
    if report.baseline is not None:
        fields += ["baseline_score", "baseline_answer"]
        passages += ["baseline_passage"]
    if any(miss.fields for row in report.profiles for miss in row.wrong or ()):
        passages += ["fields"]
    yield _heading(report, ["profile", *fields], passages)
    for row in report.profiles:
        for miss in row.wrong or ():
            values = vars(miss) | {"fields": json_line([asdict(pair) for pair in miss.fields or ()])}
            yield _line(report, row, *([values[name] for name in names] for names in (fields, passages)))


def _heading(report: Report, before: list[str], after: list[str]) -> list[str]:
    """The swept keys go between these columns. A key that is also a column's name, as `answer` is, gets a prefix."""
    counts = _COUNTS if report.grade else []
    keys = [f"settings.{key}" if key in (*before, *after, *counts) else key for key in report.swept]
    return [*before, *keys, *after, *counts]


def _line(report: Report, row: Row, before: list[Any], after: list[Any]) -> list[Any]:
    settings = [json_line(strict_json(value)) if isinstance(value, dict) else value for value in row.settings.values()]
    counts = [getattr(row.counts, name, None) for name in _COUNTS if report.grade]
    return [row.name, *before, *settings, *after, *counts]


def as_markdown(report: Report) -> str:
    paragraphs = [f"**{_markdown(inline(report.verdict.sentence))}**", _markdown(" · ".join(facts(report)))]
    main = _printed(report)
    paragraphs += [_markdown_table(main), _markdown(_notes(report, main))]
    for table in further_tables(report):
        paragraphs += [f"**{_markdown(table.heading or '')}**", _markdown_table(table)]
    return "\n\n".join(filter(None, paragraphs)) + "\n"


def _markdown_table(table: ReportTable) -> str:
    if not table.lines:
        return ""
    lines = [
        [_markdown(column.title) for column in table.columns],
        ["--:" if column.numeric else "---" for column in table.columns],
        *([_markdown(cell) for cell in line] for line in table.lines),
    ]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _markdown(text: str) -> str:
    """An underscore within a word, as in top_p, is no markup, and is left readable."""
    return re.sub(r"[\\`*\[\]<>|&~$#]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", text)


def _printed(report: Report) -> ReportTable:
    table = main_table(report)
    return replace(table, groups=dict(list(table.groups.items())[: table.required + _MAX_OPTIONAL_METRICS]))


def _notes(report: Report, table: ReportTable) -> str:
    return " ".join([f"{legend_of(table.columns)}.", *remarks(report, table.columns)])


def as_latex(report: Report) -> str:
    """Tables to paste into a paper. The verdict and the columns' meanings are comments, for the paper's author."""
    has_few_keys = len(main_table(report, name_room=_NAME_ROOM).names) <= _MAX_NAME_COLUMNS
    name_room = _NAME_ROOM if has_few_keys else None
    main = _for_a_paper(report, _with_shorter_names(main_table(report, name_room=name_room)))
    tables = [(main, _caption(report, main), title(report.metric or "results"))]
    for table in map(_with_shorter_names, further_tables(report, name_room=name_room)):
        heading = table.heading or ""
        tables += (
            [(table, " ".join([f"{heading}.", *_reading(table)]), re.split("[:,] ", heading)[0])] if table.lines else []
        )
    comments = [r"Needs \usepackage{booktabs}", inline(report.verdict.sentence), legend_of(main.columns)]
    return "".join(f"% {comment}\n" for comment in comments if comment) + latex.floats(tables)


def _with_shorter_names(table: ReportTable) -> ReportTable:
    """Write `top_p,top_p=0.5` as `top_p=0.5`, since a printed name need not be one that `-p` takes."""

    def shorter(column: TableColumn) -> TableColumn:
        cells = [_REPEATS_ITS_PROFILE.sub(r"\1\3\2", str(name)) for name in column.cells]
        return replace(column, cells=cells) if len(set(cells)) == len(set(map(str, column.cells))) else column

    return replace(table, names=[shorter(one) if one.title == "profile" else one for one in table.names])


def _for_a_paper(report: Report, table: ReportTable) -> ReportTable:
    """The metrics that lead or were asked for, and then a few others if they fit beside those."""
    # How many more prompts a comparison needs is advice for the study's author.
    groups = {
        name: [one for one in group if not (one.dim and one.title == "needs")] for name, group in table.groups.items()
    }
    kept = {
        name: group for at, (name, group) in enumerate(groups.items()) if at < table.required or name in report.axes
    }
    for name in [name for name in groups if name not in (*kept, *_ENGINE_METRICS)][:_MAX_OPTIONAL_METRICS]:
        if latex.fits(replace(table, groups=kept).columns + groups[name]):
            kept[name] = groups[name]
    table = replace(table, groups=kept)
    # The references come last. They get no row if they have none of these metrics.
    is_empty = bool(table.lines) and not any(table.lines[-1][len(table.names) :])
    if is_empty and report.cells_of(table.rows)[-1] is report.collection.reference_cell:

        def cut(columns: list[TableColumn]) -> list[TableColumn]:
            return [replace(column, cells=column.cells[:-1]) for column in columns]

        return replace(table, names=cut(table.names), groups={name: cut(group) for name, group in kept.items()})
    return table


def _caption(report: Report, table: ReportTable) -> str:
    """What was measured, and how to read the marks. The counts of doubtful grades are left to the table's columns."""
    about = facts(replace(report, grade=None, tokenizer=report.tokenizer if "bleu" in table.groups else None))
    about += [inline(f"graded by {report.grade}")] if report.grade else []
    return " ".join([f"Results for {', '.join(about)}.", *_reading(table), *remarks(report, table.columns)])


def _reading(table: ReportTable) -> list[str]:
    """Sentences on the statistics in a table. A paper explains its metrics itself."""
    sentences = ["Brackets are 95% confidence intervals."] if any(map(latex.is_interval, table.columns)) else []
    explained = [one for one in table.columns if one.title in ("change", "mean") and one.meaning]
    return [*sentences, *dict.fromkeys(f"{one.title.capitalize()}: {one.meaning}." for one in explained)]
