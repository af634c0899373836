"""What `decode explain` shows."""

import math
from collections.abc import Iterator, Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text

from decodecli.records.explanation import Candidate, Explanation, StageResult, TokenFate
from decodecli.render import parts
from decodecli.render.safe import inline, token_label
from decodecli.render.token_table import term_cell, term_title

_BAR = 8
_EIGHTHS = " ▏▎▍▌▋▊▉█"
_TAIL = 160  # characters of the text so far


def show(console: Console, explanation: Explanation) -> None:
    record = explanation.output
    token = explanation.token
    before = "".join(one.text for one in record.tokens[: explanation.step - 1])
    console.print(parts.runtime_line(record))
    console.print(parts.prompt_text(record, full=False))
    so_far = "…" * (len(before) > _TAIL) + inline(before[-_TAIL:])
    console.print(Text.assemble(("output  ", "dim"), so_far, (f"▸{token_label(token.label)}", "bold reverse")))
    console.print()
    place = f"step {explanation.step} of {len(record.tokens)}"
    left = parts.percent(token.final_logprob) if token.final_logprob > -math.inf else "nothing"
    final = "forced" if token.forced else f"{left} after the stages"
    details = parts.facts(place, f"{parts.percent(token.logprob)} raw", final, parts.seed_fact([record]))
    console.print(Text.assemble((inline(record.profile), "bold"), "  ", details))
    for table in _stage_tables(explanation, console.width):
        console.print()
        console.print(table)
    if explanation.candidates:
        console.print()
        console.print(_candidate_table(explanation.candidates, console.width))
    elif terms := {name: value for name, value in token.terms.items() if name != "mass_before"}:
        console.print()
        console.print(Text(" · ".join(f"{name} {term_cell(name, value)}" for name, value in terms.items())))


def _stage_tables(explanation: Explanation, width: int) -> Iterator[Table]:
    """Stages that do not fit beside each other go on in a further table."""
    rows = explanation.tokens
    verdicts = [_verdict(row) for row in rows]
    room = width - 10 - max(len(token_label(row.text)) + 2 for row in rows) - max(10, *map(len, verdicts))
    bands: list[list[StageResult]] = [[]]
    for stage in explanation.stages:
        if bands[-1] and sum(map(_width, [*bands[-1], stage])) > room:
            bands.append([])
        bands[-1].append(stage)
    for band in bands:
        last = band is bands[-1] and any(verdicts)
        table = parts.table(">rank", "token", *(inline(stage.name) for stage in band), *["removed by"] * last)
        for at, row in enumerate(rows):
            mark = "▸" if row.chosen else "?" if row.followed else " "
            name = Text(f"{mark} {token_label(row.text)}", "bold" if mark != " " else "")
            bars = (_bar(stage.tokens[at].probability, _is_gone(row, stage, explanation)) for stage in band)
            parts.add_row(table, str(row.rank), name, *bars, *[verdicts[at]] * last)
        table.add_section()
        parts.add_row(table, "", Text("  kept", "dim"), *(Text(f"{stage.kept:>6}", "dim") for stage in band))
        yield table


def _width(stage: StageResult) -> int:
    return 2 + max(len(stage.name), *(len(_bar(token.probability, gone=False)) for token in stage.tokens))


def _is_gone(row: TokenFate, stage: StageResult, explanation: Explanation) -> bool:
    names = [one.name for one in explanation.stages]
    return row.removed_by in names[: names.index(stage.name) + 1]


def _verdict(row: TokenFate) -> Text:
    return Text(inline(row.removed_by), "color(208)") if row.removed_by else Text("")


def _bar(probability: float, gone: bool) -> Text:
    if gone:
        return Text("     ✗", "color(208)")
    whole, part = divmod(round(probability * _BAR * 8), 8)
    percent = parts.percent(math.log(probability) if probability else -math.inf)
    return Text.assemble(f"{percent:>6} ", (("█" * whole + _EIGHTHS[part]).rstrip(), "color(33)"))


def _candidate_table(candidates: Sequence[Candidate], width: int) -> Table:
    names = [name for name in candidates[0].terms if not name.startswith("resembles")]
    forked = len({one.hypothesis for one in candidates}) > 1
    alike, scored = "resembles" in candidates[0].terms, any(one.score is not None for one in candidates)
    titles = [f">{term_title(name)}" for name in names]
    table = parts.table(
        *["hypothesis"] * forked, "candidate", *titles, *[">score"] * scored, "fate", *["most like"] * alike
    )
    for one in candidates:
        tail = inline(one.hypothesis)
        cells: list[str | Text] = [tail if len(tail) < width // 2 else "…" + tail[-width // 2 + 2 :]] * forked
        cells.append(Text(f"{'▸' if one.chosen else ' '} {token_label(one.text)}", "bold" * one.chosen))
        cells += [term_cell(name, one.terms.get(name)) for name in names] + [parts.number(one.score, 3)] * scored
        cells.append(Text(one.fate, "dim" * (one.fate == "pruned")))
        if alike:
            context, text = (inline(one.terms[f"resembles_{part}"]) for part in ("context", "text"))
            cells.append(Text.assemble((context, "dim"), f"[{text}]"))
        parts.add_row(table, *cells)
    return table
