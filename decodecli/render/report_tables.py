"""A report's tables as columns of plain text, which the terminal, HTML, Markdown and LaTeX each draw."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from decodecli.plugin import Column
from decodecli.render import parts
from decodecli.render.label_tables import label_facts, label_tables
from decodecli.render.mistake_tables import LONGEST_ANSWER, mistake_columns
from decodecli.render.safe import inline
from decodecli.render.tables import GAP, TableColumn, non_empty, text_column, width_of
from decodecli.render.traffic_tables import MAX_ERRORS, error_columns, traffic_columns
from decodecli.study.cells import Cell
from decodecli.study.grading import JSON_FIELD, SCORE
from decodecli.study.intervals import Difference, Estimate
from decodecli.study.metrics.catalog import declared_column, describe, format_value, is_plugin_metric, title
from decodecli.study.metrics.labels import LABEL_METRICS
from decodecli.study.metrics.thinking import THINKING_METRICS
from decodecli.study.names import distinguishing_parts, short_names, split_name, without_model
from decodecli.study.report import Miss, Report, Row
from decodecli.study.settings import settings_lines, template_texts
from decodecli.study.verdict import roughly

STAR = "★"
WITHIN_NOISE = "≈"

_FEW_PROMPTS = 20
_MAX_IN_A_LOG = 15  # Every change of a setting by a request makes a cell of its own.

_COUNTS_GROUP = ""  # Among a table's groups, which are named after metrics, this one holds the counts.
_COUNTS = {
    "ambiguous": Column("ambiguous", "outputs with several candidate answers"),
    "cut_off": Column("cut off", "outputs ended by a token limit or the window"),
    "no_answer": Column("no answer", "outputs with none found"),
}

# These metrics come right after the leading one. The rest follow in the report's order.
_FIRST_IF_GRADED = ("tokens_per_prompt", "finish_error")
_FIRST_OTHERWISE = (
    *("coherence", "bleu", "chrf", "rouge_l", "exact_match"),
    *("diversity", "mean_logprob", "length", "entropy", "self_bleu"),
)
_FOR_A_LOG = ("length", "tokens_per_second")
_ONLY_IF_ASKED = ("rows_per_prompt",)  # These metrics describe the engine, not the outputs.


@dataclass(frozen=True)
class ReportTable:
    heading: str | None
    names: list[TableColumn]  # These columns say what each line is about.
    groups: dict[str, list[TableColumn]]  # A group's columns stay side by side, such as a metric and its interval.
    rows: Sequence[Row] = ()  # Each line's cell, if the lines are about cells.
    required: int = 0  # This many leading groups are shown even when room is short.
    is_about_labels: bool = False  # Its lines are not cells, but it is split to fit a terminal, and open on a page.

    @property
    def columns(self) -> list[TableColumn]:
        return [*self.names, *(column for group in self.groups.values() for column in group)]

    @property
    def metrics(self) -> list[str]:
        return [name for name in self.groups if name != _COUNTS_GROUP]

    @property
    def lines(self) -> list[tuple[str, ...]]:
        return list(zip(*(map(str, column.cells) for column in self.columns), strict=True))


def shown_rows(report: Report) -> list[Row]:
    """The rows to show, best first. References that are only answers to grade by get no row."""
    if report.traffic:  # A log's cells are not ranked, so the busiest comes first, after any with failures.
        rows = sorted(report.profiles, key=lambda row: (not (row.traffic and row.traffic.failed), -row.outputs))
        return rows[:_MAX_IN_A_LOG]
    shown = []
    for row in report.ranked:
        if _is_references(report, row.name):
            if not report.grade and row.metrics.keys() & {"diversity", "coherence", *report.asked}:
                shown.append(row)
        elif row.metrics or row.finish_reasons:
            shown.append(row)
    return shown


def _is_references(report: Report, name: str | None) -> bool:
    references = report.collection.reference_cell
    return references is not None and name == references.name


def facts(report: Report) -> list[str]:
    """The models, prompts and grading that the verdict is based on."""
    rows = [row for row in report.profiles if not _is_references(report, row.name)]
    sizes = sorted({row.prompts for row in rows})
    found = list(dict.fromkeys(row.model for row in rows if row.model))
    if traffic := report.traffic:
        found += ["a server's log", *([f"{traffic.first} to {traffic.last}"] if traffic.first else [])]
        return [inline(fact) for fact in found]
    found.append(parts.counted(sizes[0], "prompt") if len(sizes) == 1 else f"{sizes[0]:,} to {sizes[-1]:,} prompts")
    if report.grade:
        found.append(f"graded by {report.grade}")
        found.append(_count_totals(report, rows))
    if any(row.prior for row in rows):
        found.append("calibrated")
    found += label_facts(rows)
    if report.tokenizer and (not report.grade or "bleu" in report.asked):
        found.append(f"BLEU tokenizer {report.tokenizer}")
    return [inline(fact) for fact in found]


def _count_totals(report: Report, rows: Sequence[Row]) -> str:
    totals = []
    for name, column in _COUNTS.items():
        counts = [count for row in rows if (count := getattr(row.counts, name)) is not None]
        kind = "not valid JSON" if name == "no_answer" and _main_rules(report) == {"json"} else column.title
        totals += [f"{sum(counts):,} {kind}"] if counts else []
    return f"of {parts.counted(sum(row.outputs for row in rows), 'output')}: {', '.join(totals)}"


def remarks(report: Report, columns: Sequence[TableColumn]) -> list[str]:
    """Sentences that explain the marks in these columns, and say what the intervals hold for."""
    lines: list[str] = []
    if report.traffic and (hidden := len(report.profiles[_MAX_IN_A_LOG:])):
        lines.append(f"JSON and CSV also have the {hidden:,} least used settings.")
    if report.traffic and not report.asked:
        return lines
    if report.verdict.best and report.metric:
        lines.append(f"{STAR} Best in {title(report.metric)}.")
    if any(str(cell).startswith(WITHIN_NOISE) for column in columns for cell in column.cells):
        lines.append(f"{WITHIN_NOISE} Within noise.")
    for prefix, meaning in ((SCORE, "mean score in %"), (JSON_FIELD, "% with the field right")):
        titles = {title(name) for name in report.better if name.startswith(prefix)}
        if shown := [column.title for column in columns if column.title in titles]:
            lines.append(f"{', '.join(shown)}: {meaning}.")
    resampled = report.metric != "accuracy" or report.asked
    if resampled and any(1 < row.prompts < _FEW_PROMPTS for row in report.profiles):
        lines.append("So few prompts can miss a rare, extreme output that would move a mean.")
    return [*lines, *one_prompt_remark(report)]


def one_prompt_remark(report: Report) -> list[str]:
    rows = [] if report.traffic and not report.asked else shown_rows(report)
    sizes = [*(row.prompts for row in rows), *(group.prompts for row in rows for group in row.by.values())]
    return ["An interval from one prompt is over its samples, and holds for that prompt only."] if 1 in sizes else []


def main_table(report: Report, *, name_room: int | None = None, detailed: bool = False) -> ReportTable:
    """Intervals and differences go with the leading metric and those asked for, or else with plug-ins' metrics."""
    rows = shown_rows(report)
    recorded = report.collection.method_fields
    from_plugins = [name for name in report.better if is_plugin_metric(name, recorded) and declared_column(name).title]
    in_full = dict.fromkeys(filter(None, [report.metric, *(report.asked or from_plugins)]))

    def group(metric: str) -> list[TableColumn]:
        values, interval = _estimates(metric, [row.metrics.get(metric) for row in rows], *describe(metric, recorded))
        if not detailed and metric not in in_full:
            return [values]
        return [values, *non_empty([interval]), *_differences(report, metric, rows)]

    if report.traffic:
        groups = {_COUNTS_GROUP: traffic_columns([row.traffic for row in rows if row.traffic])}
        groups |= {metric: group(metric) for metric in report.asked or _FOR_A_LOG if metric in report.better}
        return ReportTable(None, _names(report, rows, name_room), groups, rows, 1 + len(report.asked))

    groups = {metric: group(metric) for metric in in_full}
    if (graders := report.collection.grader) and not report.asked:
        scores = set(report.collection.score_names) - {graders.same_as_accuracy}
        groups |= {metric: group(metric) for metric in report.better if metric in ("accuracy", *scores) and scores}
    if not report.asked and any(row.labels for row in rows):
        groups |= {metric: group(metric) for metric in LABEL_METRICS if metric in report.better}
    counts = count_columns(rows)
    if "valid_json" in groups and _main_rules(report) == {"json"}:  # That metric says the same.
        counts = [column for column in counts if column.title != _COUNTS["no_answer"].title]
    if counts:
        groups[_COUNTS_GROUP] = counts
    groups |= {metric: group(metric) for metric in THINKING_METRICS if metric in report.better and not report.asked}
    required = len(groups)
    groups |= {metric: group(metric) for metric in ([] if report.asked else _other_metrics(report, rows))}
    return ReportTable(None, _names(report, rows, name_room), groups, rows, required)


def count_columns(rows: Sequence[Row]) -> list[TableColumn]:
    """A column for each count that is not 0 in every cell. The report's facts give the totals, zeros included."""
    columns = []
    for name, column in _COUNTS.items():
        counts = [getattr(row.counts, name, None) for row in rows]
        if any(counts):
            cells = ["" if count is None else f"{count:,}" for count in counts]
            columns.append(TableColumn(str(column.title), cells, column.meaning))
    return columns


def settings_column(cells: Sequence[Cell]) -> list[TableColumn]:
    """The settings in which the cells differ, or no column if their names show them all."""
    lines = settings_lines(cells)
    if not any(lines):
        return []
    return [text_column("settings", lines, "those that differ, unless off or in the name")]


def further_tables(report: Report, *, name_room: int | None = None) -> Iterator[ReportTable]:
    """A log's errors, the breakdown of `--by`, the templates and settings, the labels, and the lists of `--wrong`."""
    rows = [row for row in shown_rows(report) if not _is_references(report, row.name)]
    names = report.names
    if report.traffic and report.traffic.errors:
        heading = "Errors" if len(report.traffic.errors) <= MAX_ERRORS else f"The {MAX_ERRORS} commonest errors"
        yield _open_table(heading, error_columns(report.traffic))
    yield from _breakdowns(report, rows, name_room)
    if texts := template_texts(report.cells_of(rows), report.collection.names):
        yield _open_table("Templates", [text_column("template", list(texts)), text_column("text", [*texts.values()])])
    if not report.traffic and (settings := settings_column(report.cells_of(rows))):
        yield ReportTable("How the cells differ", _names(report, rows, name_room), {"settings": settings}, rows)

    for heading, columns in label_tables(rows, names):
        groups = {str(place): [column] for place, column in enumerate(columns[1:])}
        yield ReportTable(inline(heading), columns[:1], groups, is_about_labels=bool(columns))
    for row in report.ranked:
        if row.wrong is not None:
            yield _misses(report, row, row.wrong, names)


def _open_table(heading: str, columns: Sequence[TableColumn]) -> ReportTable:
    return ReportTable(heading, list(columns[:1]), {heading: list(columns[1:])}, is_about_labels=True)


def _breakdowns(report: Report, rows: Sequence[Row], name_room: int | None) -> Iterator[ReportTable]:
    """For each metric, the cells against the values of `--by`. A metric that was asked for gets every interval."""
    values = sorted({value for row in rows for value in row.by}, key=_value_order)
    for metric in dict.fromkeys(name for row in rows for group in row.by.values() for name in group.metrics):
        groups = {}
        for value in values:
            own = [row.by.get(value) for row in rows]
            heading = f"{value[:LONGEST_ANSWER]} ({max(one.prompts for one in own if one):,})"
            columns = _estimates(metric, [one.metrics.get(metric) if one else None for one in own], heading)
            groups[f"value {value}"] = columns if metric in report.asked else columns[:1]
        means = [(row.by_mean or {}).get(metric) for row in rows]
        if any(means):
            meaning = f"each {report.by} counts equally, whatever its number of prompts"
            groups["mean"] = non_empty(_estimates(metric, means, "mean", meaning))
        heading = inline(f"{title(metric)} by {report.by}, with the number of prompts")
        yield ReportTable(heading, _names(report, rows, name_room), groups, rows)


def _value_order(value: str) -> tuple[float, str]:
    """Sort whole numbers first, by size, and then other values alphabetically."""
    return int(value) if value.isdecimal() and len(value) < 20 else float("inf"), value


def _other_metrics(report: Report, rows: Sequence[Row]) -> list[str]:
    """The metrics that tell the cells apart, most useful first."""
    first = list(_FIRST_IF_GRADED if report.grade else ("finish_error", *_FIRST_OTHERWISE))
    if report.grade:
        votes = [name for name in report.better if name.startswith("majority_at_")]
        passes = [name for name in report.better if name.startswith("pass_at_")]
        first = [*first[:1], *votes[-1:], *passes[-1:], *first[1:], *votes, *passes]
    rest = [] if report.grade else list(report.better)  # Style and overlap say little about an answer.
    usable = [name for name in report.better if name not in _ONLY_IF_ASKED and declared_column(name).title]
    return [name for name in [*first, *rest] if name in usable and _is_informative(name, rows)]


def _is_informative(metric: str, rows: Sequence[Row]) -> bool:
    """A constant column is not informative, unless it warns that outputs failed."""
    values = [row.metrics[metric].value for row in rows if metric in row.metrics]
    if metric == "finish_error":
        return any(values)
    return len(values) == 1 or len({format_value(metric, value) for value in values}) > 1


def _names(report: Report, rows: Sequence[Row], room: int | None) -> list[TableColumn]:
    """The first layout that fits: whole names, a separate column for the model, or one for each swept key too."""

    def starred(names: Iterable[str]) -> TableColumn:
        cells = [f"{name} {STAR}" if report.is_starred(row) else name for name, row in zip(names, rows, strict=True)]
        return text_column("profile", cells)

    models = several_models(rows)
    labelled = report.names
    names = [labelled[row.name] for row in rows]
    layouts = []
    if all("model" in split_name(row.name)[1] for row in rows if row.model in models):
        layouts.append([starred(short_names(names).values())])
    model_column = []
    if models:
        names = list(map(without_model, names))
        short = distinguishing_parts(models)
        model_column.append(text_column("model", [short.get(row.model or "", "") for row in rows]))
        layouts.append([starred(names), *model_column])

    if report.traffic:  # Requests change all sorts of keys, which would make as many columns.
        return layouts[0]

    pieces = list(map(split_name, names))
    by_key = [starred(profile for profile, _ in pieces)]
    for key in dict.fromkeys(key for _, overrides in pieces for key in overrides):
        values = [overrides.get(key, "") for _, overrides in pieces]
        if len(set(values)) > 1:
            by_key.append(text_column(key, values))
    layouts.append([*by_key, *model_column])
    fitting = (layout for layout in layouts if room is None or width_of(layout) <= room + GAP)
    return next(fitting, min(layouts, key=width_of))


def several_models(rows: Sequence[Row]) -> list[str]:
    """The rows' models, or an empty list if there is only one."""
    models = list(dict.fromkeys(row.model for row in rows if row.model))
    return models if len(models) > 1 else []


def _estimates(metric: str, estimates: Sequence[Estimate | None], heading: str, meaning: str = "") -> list[TableColumn]:
    values = [format_value(metric, one.value) if one else "" for one in estimates]
    return [TableColumn(heading, values, meaning), _intervals(metric, estimates)]


def _intervals(metric: str, estimates: Sequence[Estimate | None]) -> TableColumn:
    ends = [(one.low, one.high) if one and one.has_interval else () for one in estimates]
    cells = ["…".join(format_value(metric, end) for end in own) for own in ends]
    return TableColumn("95%", cells, "confidence interval, low…high", dim=True)


def _differences(report: Report, metric: str, rows: Sequence[Row]) -> list[TableColumn]:
    differences = [row.differences.get(metric) for row in rows]
    if not any(differences):
        return []
    values = [
        "baseline" if row.name == report.baseline else _signed(metric, one)
        for row, one in zip(rows, differences, strict=True)
    ]
    meaning = "from the baseline" + (", corrected for multiple comparisons" if report.comparisons > 1 else "")
    columns = [TableColumn("change", values, meaning), _intervals(metric, differences)]
    needs = [roughly(one.more_prompts) if one and one.more_prompts else "" for one in differences]
    return columns + non_empty([TableColumn("needs", needs, "more prompts to tell", dim=True)])


def _signed(metric: str, difference: Difference | None) -> str:
    if difference is None:
        return ""
    value = format_value(metric, difference.value)
    if not value.startswith("-"):
        value = f"+{value}"
    return f"{WITHIN_NOISE} {value}" if difference.within_noise else value


def _misses(report: Report, row: Row, misses: Sequence[Miss], names: Mapping[str, str]) -> ReportTable:
    heading = f"{names[row.name]} missed {len(misses):,} of {parts.counted(row.prompts, 'prompt')}"
    with_baseline = report.baseline is not None and not _is_references(report, report.baseline)
    if with_baseline:
        wins = sum(miss.score > (miss.baseline_score or 0) for miss in misses)
        outcome = f"worse on {len(misses) - wins:,}, better on {wins:,}"
        heading = f"{names[row.name]} against {names[str(report.baseline)]}: {outcome}"
    [cell] = report.cells_of([row])
    ids, *columns = mistake_columns(cell, misses, with_baseline=with_baseline, is_json=_main_rules(report) == {"json"})
    return ReportTable(inline(heading), [ids], {"misses": columns})


def _main_rules(report: Report) -> set[str]:
    graders = report.collection.grader
    return {grader.name for grader in graders.main_graders} if graders else set()
