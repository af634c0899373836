"""What `decode diff` found, as tables that the terminal and the page share, and as the terminal shows them."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from decodecli.diffing.check import Check
from decodecli.diffing.divergence import Divergence
from decodecli.diffing.result import Comparison, Diff
from decodecli.diffing.template import differing_span
from decodecli.diffing.weights import nats
from decodecli.render import parts
from decodecli.render.safe import inline
from decodecli.render.tables import TableColumn, TablePrinter, non_empty, split_to_fit, text_column, width_of

_STYLES = {"same": parts.probability_style(0), "differs": f"bold {parts.REMOVED}", "skipped": "dim"}
_CONTEXT = 36  # The characters or tokens that an example keeps on each side of a difference.
_LONGEST_DIFFERENCE = 160
_WORST_SHOWN = 5
_WORST_WIDTH = 74  # About what the table of the worst tokens takes without the text before each.

Marked = tuple[str, str, str]  # The text before a difference, the difference, and the text after it.


def spelled(text: str) -> str:
    """The text with every space as a dot, and every other invisible character as its escape."""
    return "".join(one if one.isprintable() else ascii(one)[1:-1] for one in text).replace(" ", "·")


def example_lines(example: Any, *, full: bool = False) -> list[tuple[str, Marked]]:
    """Each field of a check's example. The two models' texts or tokens are marked where they differ."""
    if not isinstance(example, Mapping):
        return [] if example is None else [("example", (_as_text(example), "", ""))]
    if "before" in example:  # The example is the token with the largest KL.
        likeliest = [(side, (_likeliest(example[side]), "", "")) for side in ("reference", "candidate")]
        return [("after", (spelled(example["before"]), "", "")), *likeliest]
    lines = {name: (_as_text(value), "", "") for name, value in example.items() if value and not name.endswith("_ids")}
    ours, theirs = example.get("reference"), example.get("candidate")
    if isinstance(ours, str | list) and isinstance(theirs, type(ours)):
        start, end = differing_span(ours, theirs)
        lines |= {"reference": _marked(ours, start, end, full), "candidate": _marked(theirs, start, end, full)}
    return list(lines.items())


def _marked(items: str | list[Any], start: int, end: int, full: bool) -> Marked:
    pieces = [spelled(one) if isinstance(items, str) else f"[{spelled(str(one))}]" for one in items]
    before, inside, after = pieces[:start], pieces[start : len(pieces) - end], pieces[len(pieces) - end :]
    if not full:
        before = ["…", *before[-_CONTEXT:]] if len(before) > _CONTEXT else before
        inside = [*inside[:_LONGEST_DIFFERENCE], "…"] if len(inside) > _LONGEST_DIFFERENCE else inside
        after = [*after[:_CONTEXT], "…"] if len(after) > _CONTEXT else after
    return "".join(before), "".join(inside), "".join(after)


def _as_text(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:g}"
    return parts.shorten(
        spelled(value) if isinstance(value, str) else inline(json.dumps(value, ensure_ascii=False)), 240
    )


def _likeliest(tokens: Sequence[tuple[str, float]]) -> str:
    return "  ".join(f"{spelled(text) or '∅'} {probability:.0%}" for text, probability in tokens[:2])


def facts(comparison: Comparison) -> list[str]:
    found = [f"{comparison.candidate} against {comparison.reference}"]
    if measured := comparison.measured:
        size = f"{parts.counted(measured.total.tokens, 'token')} from {parts.counted(measured.total.prompts, 'prompt')}"
        source = f"written by the reference with {comparison.profile}"
        found.append(f"{size}, {'with their references as the texts' if comparison.given_texts else source}")
    return found


def _interval(divergence: Divergence | None) -> str:
    if divergence is None or divergence.kl_low is None or divergence.kl_high is None:
        return ""
    low, high = nats(divergence.kl_low), nats(divergence.kl_high)
    return "" if low == high else f"{low} to {high}"


def _kl_columns(rows: Sequence[Divergence | None]) -> list[TableColumn]:
    return [
        TableColumn("KL", [nats(one.kl) if one else "" for one in rows], "mean, from the reference, in nats a token"),
        TableColumn("95% interval", list(map(_interval, rows)), "over prompts", dim=True),
    ]


def _same_top(rows: Sequence[Divergence | None]) -> TableColumn:
    cells = [f"{one.same_top:.1%}" if one else "" for one in rows]
    return TableColumn("same top", cells, "share of steps with the same likeliest token")


def summary_columns(found: Diff) -> list[TableColumn]:
    """A row for each candidate."""
    totals = [one.measured.total if one.measured else None for one in found]

    def figure(check: str, name: str) -> list[Any]:
        return [one.checks[check].figures.get(name) for one in found]

    def shares(check: str, meaning: str) -> TableColumn:
        return TableColumn(check, ["" if value is None else nats(value) for value in figure(check, "kl")], meaning)

    changes = zip(figure("answers", "difference"), figure("answers", "within_noise"), strict=True)
    columns = [
        text_column("candidate", [one.label for one in found]),
        TableColumn("MB", [f"{one.size / 1e6:,.0f}" if one.size else "" for one in found]),
        *_kl_columns(totals),
        shares("weights", "their KL under float arithmetic"),
        shares("arithmetic", "the engine's KL from that"),
        _same_top(totals),
        TableColumn("accuracy", ["" if value is None else f"{value:.1f}%" for value in figure("answers", "accuracy")]),
        TableColumn(
            "change",
            ["" if value is None else f"{'≈ ' * bool(is_noise)}{value:+.1f}" for value, is_noise in changes],
            "points from the reference, with ≈ if within noise",
        ),
        text_column("faults", [", ".join(one.faults) for one in found]),
    ]
    return non_empty(columns)


def divergence_columns(comparison: Comparison) -> list[TableColumn]:
    if (measured := comparison.measured) is None:
        return []
    rows = {"all": measured.total}
    if list(measured.parts) != ["answers"]:
        rows |= {name.replace("_", " "): one for name, one in measured.parts.items()}
    if measured.after_sampler:
        rows[f"after {comparison.profile}"] = measured.after_sampler
    values = list(rows.values())
    percentiles = {"median": "median", "90%": "p90", "99%": "p99", "max": "largest"}
    changed = [f"{measured.changed_draws:.1%}" if one is measured.after_sampler else "" for one in values]
    columns = [
        text_column("text", list(rows)),
        TableColumn("tokens", [f"{one.tokens:,}" for one in values]),
        *_kl_columns(values),
        *(TableColumn(title, [nats(getattr(one, name)) for one in values]) for title, name in percentiles.items()),
        _same_top(values),
        TableColumn("changed", changed, "share of the sampler's draws that would give another token"),
    ]
    return non_empty(columns)


def worst_columns(comparison: Comparison, limit: int | None = None, context: int = _CONTEXT) -> list[TableColumn]:
    """Empty if the models predict alike, since the worst tokens then show only float rounding."""
    if not comparison.measured or not {"weights", "arithmetic"} & set(comparison.causes):
        return []
    worst = comparison.measured.worst[:limit]
    columns = [
        text_column("id", [one.id for one in worst]),
        TableColumn("step", [str(one.step) for one in worst]),
        TableColumn("KL", [nats(one.kl) for one in worst]),
        text_column("reference", [_likeliest(one.reference) for one in worst]),
        text_column("candidate", [_likeliest(one.candidate) for one in worst]),
        # This comes last, because terminals disagree on the width of some scripts.
        text_column("after", [f"…{spelled(one.before)[-context:]}" for one in worst]),
    ]
    return non_empty(columns)


def show(console: Console, found: Diff, *, full: bool = False) -> None:
    """Several candidates get one table and their verdicts. Their details follow only for a fault, or with `full`."""
    tables = TablePrinter(console)
    if len(found) == 1:
        _show_one(console, tables, found[0], full=full)
        return
    _print_to_fit(console, tables, summary_columns(found))
    for comparison in found:
        console.print()
        if full:
            console.rule(Text(inline(comparison.label)), style="dim")
            _show_one(console, tables, comparison, full=True)
            continue
        console.print(Text.assemble((inline(comparison.label), "bold"), "  ", inline(comparison.verdict)))
        if comparison.faults:
            console.print(
                Padding(_checks({name: comparison.checks[name] for name in comparison.faults}, False), (0, 2))
            )
    if not full:
        console.print()
        measured = next((one for one in found if one.measured), found[0])
        console.print(parts.facts(f"against {measured.reference}", *facts(measured)[1:], "--full shows every check"))


def _show_one(console: Console, tables: TablePrinter, comparison: Comparison, *, full: bool) -> None:
    console.print(Text(inline(comparison.verdict), "bold"))
    console.print(parts.facts(*facts(comparison)))
    console.print()
    console.print(_checks(comparison.checks, full))
    if columns := divergence_columns(comparison):
        console.print()
        for title in () if full else ("median", "90%", "max"):  # A narrow terminal keeps the columns that say most.
            if width_of(columns) > console.width:
                columns = [column for column in columns if column.title != title]
        _print_to_fit(console, tables, columns)
    context = min(max(console.width - _WORST_WIDTH, 12), _CONTEXT)
    if columns := worst_columns(comparison, None if full else _WORST_SHOWN, context):
        console.print()
        console.print(Text("The worst tokens, with each model's likeliest", "bold"))
        tables.print(columns, fold_numbers=False)


def _print_to_fit(console: Console, tables: TablePrinter, columns: Sequence[TableColumn]) -> None:
    """Columns that do not fit go into a further table, which repeats the first column."""
    names, *rest = columns
    for number, own in enumerate(split_to_fit(([one] for one in rest), console.width - width_of([names]))):
        if number:
            console.print()
        tables.print([names, *own], fold_numbers=False)


def _checks(checks: Mapping[str, Check], full: bool) -> Table:
    grid = Table.grid(padding=(0, 2))
    grid.add_column(no_wrap=True)
    grid.add_column(no_wrap=True)
    grid.add_column(overflow="fold")
    for name, check in checks.items():
        detail = Text(inline(check.detail), "dim" if check.status == "skipped" else "")
        grid.add_row(Text(name, "bold"), Text(check.status, _STYLES[check.status]), detail)
        if lines := list(_finding(check, full)):
            inner = Table.grid(padding=(0, 2))
            inner.add_column(no_wrap=True, style="dim")
            inner.add_column(overflow="fold")
            for line in lines:
                inner.add_row(*line)
            grid.add_row("", "", inner)
    return grid


def _finding(check: Check, full: bool) -> Iterator[tuple[Text, Text]]:
    is_token = isinstance(check.example, Mapping) and "before" in check.example
    if full or not is_token:  # The table of the worst tokens follows anyway.
        for name, (before, inside, after) in example_lines(check.example, full=full):
            yield Text(inline(name)), Text.assemble(before, (inside, f"underline {parts.REMOVED}"), after)
    if check.fix:
        yield Text("change"), Text(inline(check.fix))
