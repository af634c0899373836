"""A report's tables as plain text in columns, which the terminal, the page, Markdown and LaTeX each draw their way."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from rich.cells import cell_len

from decodecli.render import parts
from decodecli.render.safe import inline
from decodecli.study.intervals import Difference, Estimate
from decodecli.study.metrics.catalog import figure, title
from decodecli.study.names import short_names, split_name, telling_parts, without_model
from decodecli.study.report import Miss, Report, Row
from decodecli.study.verdict import roughly

STAR = "★"
WITHIN_NOISE = "≈"

_FEW_PROMPTS = 20
_OFTEN_CUT_OFF = 0.1
_LONGEST_ANSWER = 60
_LONGEST_PROMPT = 200

# Beside the leading metric, the most telling come first. The rest follow in the report's order.
_FIRST_IF_GRADED = ("tokens_per_prompt", "finish_error", "answered", "rows_per_prompt", "finish_length")
_FIRST_OTHERWISE = ("coherence", "bleu", "chrf", "rouge_l", "exact_match", "diversity", "mean_logprob", "length")


@dataclass
class Column:
    title: str
    cells: list[str]
    numeric: bool = True
    quiet: bool = False
    width: int = field(init=False)

    def __post_init__(self) -> None:
        self.title = inline(self.title)
        self.cells = [inline(cell) for cell in self.cells]
        self.width = max(map(cell_len, [self.title, *self.cells]))


Block = list[Column]  # columns that belong side by side


@dataclass(frozen=True)
class Sheet:
    heading: str | None
    names: Block  # what each line is about
    blocks: dict[str, Block]  # by what they show
    rows: Sequence[Row] = ()  # the cell that each line is about, if it is about one

    @property
    def columns(self) -> list[Column]:
        return [*self.names, *(column for block in self.blocks.values() for column in block)]

    @property
    def lines(self) -> list[tuple[str, ...]]:
        return list(zip(*(column.cells for column in self.columns), strict=True))


def shown_rows(report: Report) -> list[Row]:
    """Best first. References that are mere answers have no style worth a line."""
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
    """What the verdict rests on."""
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


def legend(report: Report, columns: Sequence[Column]) -> list[str]:
    """For the columns that are shown."""
    lines = []
    if report.by_trade_off:
        lines.append(f"{STAR} No other cell is better in both {title(report.likelihood)} and diversity.")
    elif report.verdict.best and report.metric:
        lines.append(f"{STAR} Best in {title(report.metric)}.")
    if any(cell.startswith(WITHIN_NOISE) for column in columns for cell in column.cells):
        lines.append(f"{WITHIN_NOISE} Within noise.")
    if any(column.title == "needs" for column in columns):
        lines.append("Needs: the further prompts that would tell.")
    if len(shown_rows(report)) > 1 and any(column.title == title("rows_per_prompt") for column in columns):
        lines.append("Cells that ran together split the rows that they shared.")
    resampled = report.metric != "accuracy" or report.asked
    if resampled and min(row.prompts for row in report.profiles) < _FEW_PROMPTS:
        lines.append("With so few prompts, the intervals of means are too narrow to trust.")
    return lines


def main_sheet(report: Report, *, name_room: int | None = None, detailed: bool = False) -> Sheet:
    """The leading metric and those asked for have intervals and differences; the others too, if `detailed`."""
    rows = shown_rows(report)
    blocks = {}
    for metric in _metrics(report, rows):
        if detailed or metric == report.metric or metric in report.asked:
            blocks[metric] = _estimates(title(metric), metric, [row.metrics.get(metric) for row in rows])
            blocks[metric] += _differences(report, metric, rows)
        else:
            blocks[metric] = _estimates(title(metric), metric, [row.metrics.get(metric) for row in rows])[:1]
    return Sheet(None, _names(report, rows, name_room), blocks, rows)


def further_sheets(report: Report, *, name_room: int | None = None) -> Iterator[Sheet]:
    """The breakdown of `--by`, and the lists of `--wrong`."""
    rows = [row for row in report.ranked if row.by]
    values = sorted({value for row in rows for value in row.by}, key=_by_value)
    for metric in dict.fromkeys(name for row in rows for part in row.by.values() for name in part.metrics):
        blocks = {}
        for value in values:
            own = [row.by.get(value) for row in rows]
            heading = f"{value[:_LONGEST_ANSWER]} ({max(part.prompts for part in own if part):,})"
            blocks[value] = _estimates(heading, metric, [part.metrics.get(metric) if part else None for part in own])
        heading = inline(f"{title(metric)} by {report.by}, with the number of prompts")
        yield Sheet(heading, _names(report, rows, name_room), blocks, rows)
    for row in report.ranked:
        if row.wrong is not None:
            yield _misses(report, row, row.wrong)


def _by_value(value: str) -> tuple[float, str]:
    """Whole numbers come first, by size."""
    return int(value) if value.isdecimal() and len(value) < 20 else float("inf"), value


def _metrics(report: Report, rows: Sequence[Row]) -> list[str]:
    """The leading metric, and then those asked for; or else those that tell the cells apart."""
    leading = [report.metric] if report.metric else []
    if report.asked:
        return list(dict.fromkeys([*leading, *report.asked]))
    first = list(_FIRST_IF_GRADED if report.grade else ("finish_error", *_FIRST_OTHERWISE))
    if report.grade:
        votes = [name for name in report.better if name.startswith("majority_at_")]
        passes = [name for name in report.better if name.startswith("pass_at_")]
        first = [*first[:1], *votes[-1:], *passes[-1:], *first[1:], *votes, *passes]
    rest = [] if report.grade else list(report.better)  # Style and overlap say little about an answer.
    others = [name for name in [*first, *rest] if name in report.better and _tells(name, rows)]
    return list(dict.fromkeys([*leading, *others]))


def _tells(metric: str, rows: Sequence[Row]) -> bool:
    """A constant column does not, unless it is a warning: outputs failed, or gave no answer."""
    values = [row.metrics[metric].value for row in rows if metric in row.metrics]
    if metric == "answered":
        return any(value < 100 for value in values)
    if metric == "finish_error":
        return any(values)
    return len(values) == 1 or len({figure(metric, value) for value in values}) > 1


def _names(report: Report, rows: Sequence[Row], room: int | None) -> Block:
    """The fullest layout that fits: whole names, then with the model apart, then with each key that they set apart."""

    def starred(names: Iterable[str]) -> Column:
        cells = [f"{name} {STAR}" if report.is_starred(row) else name for name, row in zip(names, rows, strict=True)]
        return Column("profile", cells, numeric=False)

    models = several_models(rows)
    layouts = []
    if all("model" in split_name(row.name)[1] for row in rows if row.model in models):
        layouts.append([starred(short_names(row.name for row in rows).values())])
    names = [row.name for row in rows]
    model_column = []
    if models:
        names = list(map(without_model, names))
        telling = telling_parts(models)
        model_column.append(Column("model", [telling.get(row.model or "", "") for row in rows], numeric=False))
        layouts.append([starred(names), *model_column])

    pieces = list(map(split_name, names))
    apart = [starred(profile for profile, _ in pieces)]
    for key in dict.fromkeys(key for _, overrides in pieces for key in overrides):
        values = [overrides.get(key, "") for _, overrides in pieces]
        if len(set(values)) > 1:
            apart.append(Column(key, values, numeric=False))
    layouts.append([*apart, *model_column])
    fitting = (layout for layout in layouts if room is None or width_of(layout) <= room + 2)
    return next(fitting, min(layouts, key=width_of))


def several_models(rows: Sequence[Row]) -> list[str]:
    """Empty unless there are several."""
    models = list(dict.fromkeys(row.model for row in rows if row.model))
    return models if len(models) > 1 else []


def width_of(columns: Sequence[Column]) -> int:
    """With the gap before each."""
    return sum(column.width + 2 for column in columns)


def _estimates(heading: str, metric: str, estimates: Sequence[Estimate | None]) -> Block:
    return [
        Column(heading, [figure(metric, one.value) if one else "" for one in estimates]),
        Column("95%", [_interval(metric, one) for one in estimates], quiet=True),
    ]


def _interval(metric: str, estimate: Estimate | None) -> str:
    return f"{figure(metric, estimate.low)}…{figure(metric, estimate.high)}" if estimate else ""


def _differences(report: Report, metric: str, rows: Sequence[Row]) -> Block:
    differences = [row.differences.get(metric) for row in rows]
    if not any(differences):
        return []
    values = [
        "baseline" if row.name == report.baseline else _signed(metric, one)
        for row, one in zip(rows, differences, strict=True)
    ]
    block = [Column("change", values), Column("95%", [_interval(metric, one) for one in differences], quiet=True)]
    needs = [roughly(one.more_prompts) if one and one.more_prompts else "" for one in differences]
    if any(needs):
        block.append(Column("needs", needs, quiet=True))
    return block


def _signed(metric: str, difference: Difference | None) -> str:
    if difference is None:
        return ""
    value = figure(metric, difference.value)
    if not value.startswith("-"):
        value = f"+{value}"
    return f"{WITHIN_NOISE} {value}" if difference.within_noise else value


def _misses(report: Report, row: Row, misses: Sequence[Miss]) -> Sheet:
    def text(heading: str, texts: Sequence[str | None], longest: int = _LONGEST_ANSWER) -> Column:
        return Column(heading, [_clipped(one or "", longest) for one in texts], numeric=False)

    def outcome(heading: str, scores: Sequence[float | None], answers: Sequence[str | None]) -> Block:
        block = [Column(heading, [f"{score:.0%}" if score is not None else "" for score in scores])]
        return [*block, text("answer", [answer or "(none)" for answer in answers])] if any(answers) else block

    columns = outcome("right", [miss.score for miss in misses], [miss.answer for miss in misses])
    if report.baseline is None or _is_references(report, report.baseline):
        heading = f"{row.name} missed {len(misses):,} of {parts.counted(row.prompts, 'prompt')}"
    else:
        wins = sum(miss.score > (miss.baseline_score or 0) for miss in misses)
        heading = f"{row.name} against {report.baseline}: worse on {len(misses) - wins:,}, better on {wins:,}"
        columns += outcome("baseline", [one.baseline_score for one in misses], [one.baseline_answer for one in misses])
    columns.append(text("reference", [" | ".join(miss.reference) for miss in misses]))
    columns.append(text("prompt", [parts.prompt_as_text(miss.prompt) for miss in misses], _LONGEST_PROMPT))
    filled = [column for column in columns if any(column.cells)]
    return Sheet(inline(heading), [text("id", [miss.id for miss in misses])], {"misses": filled})


def _clipped(text: str, longest: int) -> str:
    return text if len(text) <= longest else f"{text[: longest - 1]}…"
