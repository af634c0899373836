"""A report's tables as columns of plain text, which the terminal, HTML, Markdown and LaTeX each draw."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from decodecli.render import parts
from decodecli.render.safe import inline
from decodecli.render.tables import GAP, TableColumn, non_empty, text_column, width_of
from decodecli.study.intervals import Difference, Estimate
from decodecli.study.metrics.catalog import declared_column, describe, format_value, is_plugin_metric, title
from decodecli.study.names import distinguishing_parts, short_names, split_name, without_model
from decodecli.study.report import Miss, Report, Row
from decodecli.study.verdict import roughly

STAR = "★"
WITHIN_NOISE = "≈"

_FEW_PROMPTS = 20
_OFTEN_CUT_OFF = 0.1
_LONGEST_ANSWER = 60
_LONGEST_PROMPT = 200

# These metrics come right after the leading one. The rest follow in the report's order.
_FIRST_IF_GRADED = ("tokens_per_prompt", "finish_error", "answered", "finish_length")
_FIRST_OTHERWISE = ("coherence", "bleu", "chrf", "rouge_l", "exact_match", "diversity", "mean_logprob", "length")
_ONLY_IF_ASKED = ("rows_per_prompt",)  # These metrics describe the engine, not the outputs.


@dataclass(frozen=True)
class ReportTable:
    heading: str | None
    names: list[TableColumn]  # These columns say what each line is about.
    groups: dict[str, list[TableColumn]]  # A group's columns stay side by side, such as a metric and its interval.
    rows: Sequence[Row] = ()  # Each line's cell, if the lines are about cells.
    required: int = 0  # This many leading groups are shown even when room is short.

    @property
    def columns(self) -> list[TableColumn]:
        return [*self.names, *(column for group in self.groups.values() for column in group)]

    @property
    def lines(self) -> list[tuple[str, ...]]:
        return list(zip(*(map(str, column.cells) for column in self.columns), strict=True))


def shown_rows(report: Report) -> list[Row]:
    """The rows to show, best first. References that are only answers to grade by get no row."""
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
    found.append(parts.counted(sizes[0], "prompt") if len(sizes) == 1 else f"{sizes[0]:,} to {sizes[-1]:,} prompts")
    if report.grade:
        found.append(f"graded by {report.grade}")
        # An output that is cut off has seldom reached its answer.
        cut_off = sum(row.finish_reasons.get("length", 0) for row in rows) / sum(row.outputs for row in rows)
        if cut_off >= _OFTEN_CUT_OFF:
            found.append(f"{cut_off:.0%} of outputs cut off by the length limit")
    if report.tokenizer and (not report.grade or "bleu" in report.asked):
        found.append(f"BLEU tokenizer {report.tokenizer}")
    return [inline(fact) for fact in found]


def remarks(report: Report, columns: Sequence[TableColumn]) -> list[str]:
    """Sentences that explain the marks in these columns, and warn of too few prompts."""
    lines = []
    if report.by_trade_off:
        lines.append(f"{STAR} marks each line that no other beats in both {title(report.likelihood)} and diversity.")
    elif report.verdict.best and report.metric:
        lines.append(f"{STAR} Best in {title(report.metric)}.")
    if any(str(cell).startswith(WITHIN_NOISE) for column in columns for cell in column.cells):
        lines.append(f"{WITHIN_NOISE} Within noise.")
    resampled = report.metric != "accuracy" or report.asked
    if resampled and min(row.prompts for row in report.profiles) < _FEW_PROMPTS:
        lines.append("With so few prompts, the intervals of means are too narrow to trust.")
    return lines


def main_table(report: Report, *, name_room: int | None = None, detailed: bool = False) -> ReportTable:
    """Intervals and differences go with the leading metric and those asked for, or else with plug-ins' metrics."""
    rows = shown_rows(report)
    from_plugins = [name for name in report.better if is_plugin_metric(name) and declared_column(name).title]
    required = dict.fromkeys(filter(None, [report.metric, *(report.asked or from_plugins)]))
    groups = {}
    for metric in dict.fromkeys([*required, *([] if report.asked else _other_metrics(report, rows))]):
        values, intervals = _estimates(metric, [row.metrics.get(metric) for row in rows], *describe(metric))
        in_full = detailed or metric in required
        groups[metric] = [values, intervals, *_differences(report, metric, rows)] if in_full else [values]
    return ReportTable(None, _names(report, rows, name_room), groups, rows, len(required))


def further_tables(report: Report, *, name_room: int | None = None) -> Iterator[ReportTable]:
    """The breakdown of `--by`, and the lists of `--wrong`."""
    rows = [row for row in report.ranked if row.by]
    values = sorted({value for row in rows for value in row.by}, key=_value_order)
    for metric in dict.fromkeys(name for row in rows for group in row.by.values() for name in group.metrics):
        groups = {}
        for value in values:
            own = [row.by.get(value) for row in rows]
            heading = f"{value[:_LONGEST_ANSWER]} ({max(one.prompts for one in own if one):,})"
            groups[value] = _estimates(metric, [one.metrics.get(metric) if one else None for one in own], heading)
        heading = inline(f"{title(metric)} by {report.by}, with the number of prompts")
        yield ReportTable(heading, _names(report, rows, name_room), groups, rows)
    for row in report.ranked:
        if row.wrong is not None:
            yield _misses(report, row, row.wrong)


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
    """A constant column is not informative, unless it warns that outputs failed or gave no answer."""
    values = [row.metrics[metric].value for row in rows if metric in row.metrics]
    if metric == "answered":
        return any(value < 100 for value in values)
    if metric == "finish_error":
        return any(values)
    return len(values) == 1 or len({format_value(metric, value) for value in values}) > 1


def _names(report: Report, rows: Sequence[Row], room: int | None) -> list[TableColumn]:
    """The first layout that fits: whole names, a separate column for the model, or one for each swept key too."""

    def starred(names: Iterable[str]) -> TableColumn:
        cells = [f"{name} {STAR}" if report.is_starred(row) else name for name, row in zip(names, rows, strict=True)]
        return text_column("profile", cells)

    models = several_models(rows)
    layouts = []
    if all("model" in split_name(row.name)[1] for row in rows if row.model in models):
        layouts.append([starred(short_names(row.name for row in rows).values())])
    names = [row.name for row in rows]
    model_column = []
    if models:
        names = list(map(without_model, names))
        short = distinguishing_parts(models)
        model_column.append(text_column("model", [short.get(row.model or "", "") for row in rows]))
        layouts.append([starred(names), *model_column])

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
    cells = [f"{format_value(metric, one.low)}…{format_value(metric, one.high)}" if one else "" for one in estimates]
    return TableColumn("95%", cells, "confidence interval, low…high", dim=True)


def _differences(report: Report, metric: str, rows: Sequence[Row]) -> list[TableColumn]:
    differences = [row.differences.get(metric) for row in rows]
    if not any(differences):
        return []
    values = [
        "baseline" if row.name == report.baseline else _signed(metric, one)
        for row, one in zip(rows, differences, strict=True)
    ]
    columns = [TableColumn("change", values, "from the baseline"), _intervals(metric, differences)]
    needs = [roughly(one.more_prompts) if one and one.more_prompts else "" for one in differences]
    return columns + non_empty([TableColumn("needs", needs, "more prompts to tell", dim=True)])


def _signed(metric: str, difference: Difference | None) -> str:
    if difference is None:
        return ""
    value = format_value(metric, difference.value)
    if not value.startswith("-"):
        value = f"+{value}"
    return f"{WITHIN_NOISE} {value}" if difference.within_noise else value


def _misses(report: Report, row: Row, misses: Sequence[Miss]) -> ReportTable:
    def text(heading: str, texts: Sequence[str | None], longest: int = _LONGEST_ANSWER) -> TableColumn:
        return text_column(heading, [parts.shorten(one or "", longest) for one in texts])

    def outcome(heading: str, scores: Sequence[float | None], answers: Sequence[str | None]) -> list[TableColumn]:
        columns = [TableColumn(heading, [f"{score:.0%}" if score is not None else "" for score in scores])]
        return [*columns, text("answer", [answer or "(none)" for answer in answers])] if any(answers) else columns

    columns = outcome("right", [miss.score for miss in misses], [miss.answer for miss in misses])
    if report.baseline is None or _is_references(report, report.baseline):
        heading = f"{row.name} missed {len(misses):,} of {parts.counted(row.prompts, 'prompt')}"
    else:
        wins = sum(miss.score > (miss.baseline_score or 0) for miss in misses)
        heading = f"{row.name} against {report.baseline}: worse on {len(misses) - wins:,}, better on {wins:,}"
        columns += outcome("baseline", [one.baseline_score for one in misses], [one.baseline_answer for one in misses])
    columns.append(text("reference", [" | ".join(miss.reference) for miss in misses]))
    columns.append(text("prompt", [parts.prompt_as_text(miss.prompt) for miss in misses], _LONGEST_PROMPT))
    return ReportTable(inline(heading), [text("id", [miss.id for miss in misses])], {"misses": non_empty(columns)})
