"""A report's tables as plain text in columns, which the terminal, the page, Markdown and LaTeX each draw their way."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from rich.cells import cell_len

from decodecli.render import parts
from decodecli.render.safe import inline
from decodecli.study.intervals import Difference, Estimate
from decodecli.study.metrics.catalog import figure, title
from decodecli.study.names import short_names, split_name
from decodecli.study.report import Miss, Report, Row
from decodecli.study.verdict import roughly

STAR = "★"
WITHIN_NOISE = "≈"

_FEW_PROMPTS = 20
_LONGEST_ANSWER = 60
_LONGEST_PROMPT = 200

# Beside the leading metric, the most telling come first. The rest follow in the report's order.
_FIRST_IF_GRADED = ("tokens_per_prompt", "answered", "rows_per_prompt", "finish_error", "finish_length")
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
    references = report.collection.reference_cell
    hidden = references.name if references and report.grade else None
    return [row for row in report.ranked if row.name != hidden and (row.metrics or row.rank or row.finish_reasons)]


def facts(report: Report) -> list[str]:
    """What the verdict rests on."""
    references = report.collection.reference_cell
    rows = [row for row in report.profiles if not references or row.name != references.name]
    sizes = sorted({row.prompts for row in rows})
    found = list(dict.fromkeys(row.model for row in rows if row.model))
    found.append(parts.counted(sizes[0], "prompt") if len(sizes) == 1 else f"{sizes[0]:,} to {sizes[-1]:,} prompts")
    if report.grade:
        found.append(f"graded by {report.grade}")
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
        first = [*votes[-1:], *first[:2], *passes[-1:], *first[2:], *votes, *passes]
    rest = [] if report.grade else list(report.better)  # Style and overlap say little about an answer.
    others = [name for name in [*first, *rest] if name in report.better and _tells(name, rows)]
    return list(dict.fromkeys([*leading, *others]))


def _tells(metric: str, rows: Sequence[Row]) -> bool:
    """A constant column does not, unless it is a warning: outputs failed, were cut short, or gave no answer."""
    values = [row.metrics[metric].value for row in rows if metric in row.metrics]
    if metric == "answered":
        return any(value < 100 for value in values)
    if metric in ("finish_error", "finish_length") and any(0 < value < 100 for value in values):
        return True
    return len(values) == 1 or len({figure(metric, value) for value in values}) > 1


def _names(report: Report, rows: Sequence[Row], room: int | None) -> Block:
    """Whole names, or a column for each key that they set, if that is the only way to fit."""
    stars = [f" {STAR}" if report.is_starred(row) else "" for row in rows]
    names = list(short_names(row.name for row in rows).values())
    whole = [Column("profile", [name + star for name, star in zip(names, stars, strict=True)], numeric=False)]
    if room is None or whole[0].width <= room:
        return whole
    pieces = [split_name(name) for name in names]
    split = [Column("profile", [profile + star for (profile, _), star in zip(pieces, stars, strict=True)], False)]
    for key in dict.fromkeys(key for _, overrides in pieces for key in overrides):
        values = [overrides.get(key, "") for _, overrides in pieces]
        if len(set(values)) > 1:
            split.append(Column(key, values, numeric=False))
    return min(whole, split, key=width_of)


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
    references = report.collection.reference_cell
    if report.baseline is None or (references and report.baseline == references.name):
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
