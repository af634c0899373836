"""What `decode explain` shows."""

import math
from collections.abc import Sequence

from rich.console import Console
from rich.text import Text

from decodecli.records.choices import choice_scores
from decodecli.records.explanation import Candidate, Explanation, StageResult, TokenFate
from decodecli.records.output import Token
from decodecli.render import parts
from decodecli.render.choice_table import print_choices
from decodecli.render.safe import inline, token_label
from decodecli.render.tables import (
    TableColumn,
    TablePrinter,
    draw_table,
    non_empty,
    split_to_fit,
    text_column,
    width_of,
)
from decodecli.render.thought import thought_of
from decodecli.render.token_table import term_column, term_columns, terms_line
from decodecli.render.view import prompt_text, runtime_line

_MAX_CONTEXT = 160  # At most this many characters of the text so far are shown.


def show(console: Console, explanation: Explanation) -> None:
    record = explanation.output
    token = explanation.token
    before = "".join(one.text for one in record.tokens[: explanation.step - 1])
    console.print(runtime_line(record))
    console.print(prompt_text(record))
    so_far = inline(before if len(before) <= _MAX_CONTEXT else f"…{before[-_MAX_CONTEXT:]}")
    console.print(Text.assemble(("output  ", "dim"), so_far, (f"▸{token_label(token.label)}", "bold reverse")))
    console.print()
    details = f"step {explanation.step} of {len(record.tokens)}", f"{parts.percent(token.logprob)} raw"
    place = "in the thought" if explanation.step <= thought_of(record).steps else None
    console.print(
        parts.named_facts(record.profile, *details, final_probability(token), place, parts.seed_fact([record]))
    )
    tables = TablePrinter(console)
    tables.explain(_show_stages(console, explanation))
    if explanation.candidates:
        console.print()
        tables.print(candidate_columns(explanation.candidates, console.width))
    elif line := terms_line(token.terms):
        console.print()
        console.print(Text(line))
        tables.explain([TableColumn(name, [], term_column(name).meaning) for name in token.terms if f"{name} " in line])
    if choice_scores(record.extra):
        console.print()
        print_choices(tables, record, full=False)


def final_probability(token: Token) -> str:
    if token.forced:
        return "forced"
    if token.final_logprob == -math.inf:
        return "removed by the stages"
    return f"{parts.percent(token.final_logprob)} after the stages"


def _show_stages(console: Console, explanation: Explanation) -> list[TableColumn]:
    """Print a column for each stage, in as many tables as they need. Return the columns for the legend."""
    tokens = explanation.tokens
    labels = [_marked_token(one.text, chosen=one.chosen, followed=one.followed) for one in tokens]
    names = [
        TableColumn("rank", [*(str(one.rank) for one in tokens), ""], "1 is likeliest"),
        text_column(
            "token",
            [*labels, Text("  kept", "dim")],
            "▸ was chosen" + (", ? is a --token" if any(one.followed for one in tokens) else ""),
        ),
    ]
    stages: list[TableColumn] = []
    for stage in explanation.stages:
        pairs = zip(stage.tokens, tokens, strict=True)
        bars = [probability_bar(own.probability, is_removed(token, stage, explanation)) for own, token in pairs]
        meaning = "" if stages else "the model's probability, before any stage"
        stages.append(text_column(stage.name, [*bars, Text(f"{stage.kept:>6}", "dim")], meaning))
    removals = [Text(inline(one.removed_by or ""), parts.REMOVED) for one in tokens]
    removed_by = non_empty([text_column("removed by", [*removals, ""], "the stage that first shows ✗")])

    split = list(split_to_fit(([stage] for stage in stages), console.width - width_of(names + removed_by)))
    split[-1] += removed_by
    for columns in split:
        table = draw_table(names + columns)
        table.rows[-2].end_section = True
        console.print()
        console.print(table)
    return [*names, *stages, TableColumn("kept", [], "tokens left after the stage")]


def _marked_token(text: str, *, chosen: bool, followed: bool = False) -> Text:
    if chosen or followed:
        return Text(f"{'▸' if chosen else '?'} {token_label(text)}", "bold")
    return Text(f"  {token_label(text)}")


def is_removed(token: TokenFate, stage: StageResult, explanation: Explanation) -> bool:
    """Whether this stage or an earlier one removed the token."""
    names = [one.name for one in explanation.stages]
    return token.removed_by in names[: names.index(stage.name) + 1]


def probability_bar(probability: float, gone: bool) -> Text:
    if gone:
        return Text("     ✗", parts.REMOVED)
    return parts.bar(probability)


def candidate_columns(candidates: Sequence[Candidate], width: int) -> list[TableColumn]:
    columns = []
    if len({one.hypothesis for one in candidates}) > 1:
        columns.append(text_column("hypothesis", [_tail(one.hypothesis, width // 2) for one in candidates]))
    columns += [
        text_column("candidate", [_marked_token(one.text, chosen=one.chosen) for one in candidates]),
        *term_columns(list(candidates[0].terms), [one.terms for one in candidates]),
        TableColumn("score", [parts.number(one.score, 3) for one in candidates], "what the search ranks by"),
        text_column("result", [Text(one.fate, "dim" if one.fate == "pruned" else "") for one in candidates]),
    ]
    if "resembles" in candidates[0].terms:
        columns.append(text_column("most like", list(map(_most_like, candidates)), "that token"))
    return non_empty(columns)


def _tail(text: str, limit: int) -> str:
    text = inline(text)
    return text if len(text) < limit else "…" + text[2 - limit :]


def _most_like(candidate: Candidate) -> Text:
    context = inline(candidate.terms["resembles_context"])
    return Text.assemble((context, "dim"), f"[{inline(candidate.terms['resembles_text'])}]")
