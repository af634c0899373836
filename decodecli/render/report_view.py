"""A report as tables, JSON or CSV."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import asdict

from rich.console import Console
from rich.table import Table
from rich.text import Text

from decodecli.records.output import strict_json
from decodecli.render import parts
from decodecli.render.safe import inline
from decodecli.render.sinks import csv_line
from decodecli.study.report import Difference, Estimate, Report, Row

_TITLES = {"bleu": "BLEU", "chrf": "chrF", "rouge_l": "ROUGE-L", "tokens_per_second": "tokens/s", "length": "tokens"}
_FINE = ("mean_logprob", "coherence", "perplexity", "rep_2", "rep_3", "rep_4", "diversity")


def title(metric: str) -> str:
    if metric.startswith("finish_"):
        return f"{metric.removeprefix('finish_')} %"
    return _TITLES.get(metric, metric.replace("_", "-" if metric[-1].isdigit() else " "))


def cell(metric: str, estimate: Estimate | None) -> tuple[str, str]:
    """The value, and its interval."""
    if estimate is None:
        return "", ""
    value, low, high = (
        parts.number(one, 2 if metric in _FINE else 1) for one in (estimate.value, estimate.low, estimate.high)
    )
    if isinstance(estimate, Difference):
        value = "≈ " * estimate.within_noise + ("" if value.startswith("-") else "+") + value
    return value, f"{low}…{high}"


def row_name(row: Row) -> str:
    return inline(row.name) + " ★" * row.best_trade_off


def legend(report: Report) -> list[str]:
    sizes = sorted({row.prompts for row in report.profiles})
    prompts = parts.counted(sizes[0], "prompt") if len(sizes) == 1 else f"{sizes[0]:,} to {sizes[-1]:,} prompts"
    lines = [f"Below each value: its 95% bootstrap interval over {prompts} (seed {report.seed})."]
    if sizes[0] < 20:
        lines.append("With so few prompts, the intervals are too narrow to trust.")
    if any(row.best_trade_off for row in report.profiles):
        lines.append(f"★ No other profile is better in both {title(report.likelihood)} and diversity.")
    if report.baseline is not None:
        lines.append("≈ The interval of the paired difference holds 0: it is within noise.")
    return lines


def show(console: Console, report: Report) -> None:
    compared = {row_name(row): row.differences for row in report.profiles if row.differences}
    sections: dict[str, Mapping[str, Mapping[str, Estimate]]] = {
        "profile": {row_name(row): row.metrics for row in report.profiles},
        f"minus {report.baseline}": compared,
    }
    for heading, rows in sections.items():
        for table in _tables(inline(heading), rows, list(report.better), console.width) if rows else ():
            console.print(table)
            console.print()
    for line in legend(report):
        console.print(parts.facts(line))


def _tables(
    heading: str, rows: Mapping[str, Mapping[str, Estimate]], metrics: list[str], width: int
) -> Iterator[Table]:
    """As many metrics in each as fit."""
    room = width - min(max(map(len, [heading, *rows])), width // 2)
    bands: list[list[str]] = [[]]
    used = 0
    for metric in (one for one in metrics if any(one in own for own in rows.values())):
        size = 2 + max(
            len(title(metric)), *(len(part) for own in rows.values() for part in cell(metric, own.get(metric)))
        )
        if used + size > room and bands[-1]:
            bands.append([])
            used = 0
        bands[-1].append(metric)
        used += size
    for band in bands:
        table = parts.table(heading, *(f">{inline(title(metric))}" for metric in band))
        for column in table.columns[1:]:
            column.no_wrap = True
        for name, own in ((name, own) for name, own in rows.items() if own.keys() & band):
            cells = (cell(metric, own.get(metric)) for metric in band)
            parts.add_row(table, name, *(Text.assemble(value, "\n", (interval, "dim")) for value, interval in cells))
        yield table


def as_json(report: Report) -> str:
    return json.dumps(strict_json(asdict(report)), indent=2) + "\n"


def as_csv(report: Report) -> str:
    """A line for each profile and metric."""
    paired = ["difference", "difference_low", "difference_high", "within_noise"] * (report.baseline is not None)
    lines = [csv_line(["profile", "metric", "value", "low", "high", *paired])]
    for row in report.profiles:
        for name, estimate in row.metrics.items():
            difference = list(vars(row.differences[name]).values()) if name in row.differences else [None] * len(paired)
            lines.append(csv_line(strict_json([row.name, name, *vars(estimate).values(), *difference])))
    return "".join(lines)
