"""What `decode explain` shows."""

import math
from collections.abc import Iterator, Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text

from decodecli.records.explanation import Candidate, Explanation, StageResult, TokenFate
from decodecli.records.output import Token
from decodecli.render import parts
from decodecli.render.safe import inline, token_label
from decodecli.render.token_table import term_cell, term_title, terms_line

_BAR = 8
_EIGHTHS = " ▏▎▍▌▋▊▉█"
_TAIL = 160  # The most characters shown of the text so far.
_RANK_WIDTH = 10  # With the gaps around the first two columns.
_VERDICT_TITLE = "removed by"
REMOVED = "color(202)"


def show(console: Console, explanation: Explanation) -> None:
    record = explanation.output
    token = explanation.token
    before = "".join(one.text for one in record.tokens[: explanation.step - 1])
    console.print(parts.runtime_line(record))
    console.print(parts.prompt_text(record, full=False))
    so_far = inline(before[-_TAIL:])
    if len(before) > _TAIL:
        so_far = f"…{so_far}"
    console.print(Text.assemble(("output  ", "dim"), so_far, (f"▸{token_label(token.label)}", "bold reverse")))
    console.print()
    place = f"step {explanation.step} of {len(record.tokens)}"
    details = parts.facts(place, f"{parts.percent(token.logprob)} raw", final_chance(token), parts.seed_fact([record]))
    console.print(Text.assemble((inline(record.profile), "bold"), "  ", details))
    for table in _stage_tables(explanation, console.width):
        console.print()
        console.print(table)
    if explanation.candidates:
        console.print()
        console.print(candidate_table(explanation.candidates, console.width))
    elif terms := terms_line(token.terms):
        console.print()
        console.print(Text(terms))


def final_chance(token: Token) -> str:
    if token.forced:
        return "forced"
    if token.final_logprob == -math.inf:
        return "nothing after the stages"
    return f"{parts.percent(token.final_logprob)} after the stages"


def _stage_tables(explanation: Explanation, width: int) -> Iterator[Table]:
    """Stages that do not fit beside each other go on in a further table. The last says what removed each token."""
    rows = explanation.tokens
    name_width = max(len(_name(row)) for row in rows)
    verdict_width = max(len(_VERDICT_TITLE), *(len(_verdict(row)) for row in rows))
    room = width - _RANK_WIDTH - name_width - verdict_width
    bands: list[list[StageResult]] = [[]]
    for stage in explanation.stages:
        if bands[-1] and sum(map(_width, [*bands[-1], stage])) > room:
            bands.append([])
        bands[-1].append(stage)
    any_removed = any(row.removed_by for row in rows)
    for band in bands:
        yield _stage_table(explanation, band, with_verdicts=any_removed and band is bands[-1])


def _stage_table(explanation: Explanation, stages: Sequence[StageResult], *, with_verdicts: bool) -> Table:
    titles = [inline(stage.name) for stage in stages]
    if with_verdicts:
        titles.append(_VERDICT_TITLE)
    table = parts.table(">rank", "token", *titles)
    for at, row in enumerate(explanation.tokens):
        cells = [chance_bar(stage.tokens[at].probability, is_gone(row, stage, explanation)) for stage in stages]
        if with_verdicts:
            cells.append(_verdict(row))
        parts.add_row(table, str(row.rank), _name(row), *cells)
    table.add_section()
    parts.add_row(table, "", Text("  kept", "dim"), *(Text(f"{stage.kept:>6}", "dim") for stage in stages))
    return table


def _name(row: TokenFate) -> Text:
    return _marked_token(row.text, chosen=row.chosen, followed=row.followed)


def _marked_token(text: str, *, chosen: bool, followed: bool = False) -> Text:
    if chosen:
        return Text(f"▸ {token_label(text)}", "bold")
    if followed:
        return Text(f"? {token_label(text)}", "bold")
    return Text(f"  {token_label(text)}")


def _width(stage: StageResult) -> int:
    return 2 + max(len(stage.name), *(len(chance_bar(token.probability, gone=False)) for token in stage.tokens))


def is_gone(row: TokenFate, stage: StageResult, explanation: Explanation) -> bool:
    names = [one.name for one in explanation.stages]
    return row.removed_by in names[: names.index(stage.name) + 1]


def _verdict(row: TokenFate) -> Text:
    return Text(inline(row.removed_by or ""), REMOVED)


def chance_bar(probability: float, gone: bool) -> Text:
    if gone:
        return Text("     ✗", REMOVED)
    whole, part = divmod(round(probability * _BAR * 8), 8)
    percent = parts.percent(math.log(probability) if probability else -math.inf)
    bar = ("█" * whole + _EIGHTHS[part]).rstrip()
    return Text.assemble(f"{percent:>6} ", (bar, "color(33)"))


def candidate_table(candidates: Sequence[Candidate], width: int) -> Table:
    columns: dict[str, Sequence[str | Text]] = {}
    if len({one.hypothesis for one in candidates}) > 1:
        columns["hypothesis"] = [_end_of(one.hypothesis, width) for one in candidates]
    columns["candidate"] = [_marked_token(one.text, chosen=one.chosen) for one in candidates]
    for name in candidates[0].terms:
        if not name.startswith("resembles"):
            columns[f">{term_title(name)}"] = [term_cell(name, one.terms.get(name)) for one in candidates]
    if any(one.score is not None for one in candidates):
        columns[">score"] = [parts.number(one.score, 3) for one in candidates]
    columns["fate"] = [Text(one.fate, "dim" if one.fate == "pruned" else "") for one in candidates]
    if "resembles" in candidates[0].terms:
        columns["most like"] = [_resemblance(one) for one in candidates]

    table = parts.table(*columns)
    for cells in zip(*columns.values(), strict=True):
        parts.add_row(table, *cells)
    return table


def _end_of(hypothesis: str, width: int) -> str:
    """It may take up half of the width."""
    text = inline(hypothesis)
    if len(text) < width // 2:
        return text
    return "…" + text[-width // 2 + 2 :]


def _resemblance(candidate: Candidate) -> Text:
    context = inline(candidate.terms["resembles_context"])
    token = inline(candidate.terms["resembles_text"])
    return Text.assemble((context, "dim"), f"[{token}]")
