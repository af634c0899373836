"""The table of per-token scores, and the terms that stages and strategies record with each token."""

import math
from collections.abc import Mapping, Sequence

from rich.text import Text

from decodecli.plugin import Column
from decodecli.records.output import Alternative, Output, Token
from decodecli.render import parts
from decodecli.render.safe import inline, token_label
from decodecli.render.tables import TableColumn, TablePrinter, non_empty, text_column, width_of
from decodecli.render.thought import thought_of
from decodecli.study.metrics.catalog import declared_column

_FOLD_ABOVE = 24  # A table of more rows than this is folded.
_KEPT_WHEN_FOLDED = 16
_NARROWEST_ALTERNATIVES = 12  # With less room than this, alternatives go under the token instead of in a column.
_MAX_LISTED = 4  # A term that is a list shows this many items.

_SCORING_TERMS = {
    "mass_before": Column(None),
    "kl": Column("KL", "KL(first model ‖ this one), in nats"),
    "same_top": Column("same top", "both models rank one token first"),
}
_REMOVAL_TERMS = ("possible", "removed_by")  # The token table shows these terms through `removals`.


def token_columns(tokens: Sequence[Token], steps: Sequence[int]) -> list[TableColumn]:
    """The columns that every token has."""
    styled = [(token, parts.probability_style(token.logprob)) for token in tokens]
    kept = ["forced" if token.forced else parts.number(token.kept) for token in tokens]
    return [
        TableColumn("#", [str(step) for step in steps]),
        text_column("token", [Text(token_label(token.label), style) for token, style in styled]),
        TableColumn("prob", [Text(parts.percent(token.logprob), style) for token, style in styled]),
        TableColumn("logprob", [parts.number(token.logprob, 3) for token in tokens], "ln(prob), before the stages"),
        TableColumn("rank", [parts.number(token.rank) for token in tokens], "1 is likeliest"),
        TableColumn("entropy", [parts.number(token.entropy) for token in tokens], "uncertainty, in nats"),
        TableColumn("kept", kept, "tokens left by the stages"),
    ]


def print_tokens(
    tables: TablePrinter, output: Output, width: int, *, full: bool, removals: Sequence[TableColumn] = ()
) -> None:
    """`removals` are further columns, which say what would have removed each token."""
    tokens = output.tokens
    thought = thought_of(output)
    has_answer = any(token.text for token in tokens[thought.steps :])
    positions = _shown_positions(tokens, removals, thought.steps if has_answer else 0, full=full)
    shown = [tokens[at] for at in positions]
    steps, labels, *scores = token_columns(shown, [at + 1 for at in positions])
    columns = [steps, labels, *non_empty(scores)]  # A server reports only some of the scores.
    names = dict.fromkeys(name for token in tokens for name in token.terms if name not in _REMOVAL_TERMS)
    columns += term_columns(list(names), [token.terms for token in shown])
    columns += [text_column(one.title, [one.cells[at] for at in positions], one.meaning) for one in removals]

    room = width - width_of(columns)
    alternatives = [_alternatives(token, math.inf if full else room) for token in shown]
    if room >= _NARROWEST_ALTERNATIVES and any(token.alternatives for token in tokens):
        columns.append(text_column("alternatives", alternatives))
    else:
        pairs = zip(columns[1].cells, alternatives, strict=True)
        columns[1].cells = [Text.assemble(label, "\n", others) if others else label for label, others in pairs]
    remarks = []
    if thought.steps:
        remarks.append(f"steps 1 to {thought.steps} are the thought" if thought.steps > 1 else "step 1 is the thought")
    if hidden := len(tokens) - len(shown):
        which = "the answer's most surprising steps" if thought and has_answer else "the most surprising steps"
        remarks += [which, f"--full shows {parts.counted(hidden, 'more row')}"]
    tables.print(columns, "; ".join(remarks), dim_rows=sum(at < thought.steps for at in positions))


def _shown_positions(
    tokens: Sequence[Token], removals: Sequence[TableColumn], start: int, *, full: bool
) -> Sequence[int]:
    """From `start` on, a folded table keeps the least probable tokens, the last, and those with a removal or a list."""
    if full or len(tokens) <= _FOLD_ABOVE:
        return range(len(tokens))
    every = range(start, len(tokens))
    surprising = sorted(every, key=lambda at: tokens[at].logprob or 0)[:_KEPT_WHEN_FOLDED]
    removed = [at for at in every if any(column.cells[at] for column in removals)]
    with_lists = [at for at in every if any(isinstance(term, list) and term for term in tokens[at].terms.values())]
    return sorted({*surprising, *removed, *with_lists, every[-1]})


def term_column(name: str) -> Column:
    return _SCORING_TERMS.get(name) or declared_column(name)


def term_columns(names: Sequence[str], rows: Sequence[Mapping[str, object]]) -> list[TableColumn]:
    return [
        TableColumn(column.title, [_term_cell(terms.get(name)) for terms in rows], column.meaning)
        for name in names
        if (column := term_column(name)).title is not None
    ]


def terms_line(terms: Mapping[str, object]) -> str:
    """A token's terms, under the names that its record gives them."""
    cells = {name: _term_cell(value) for name, value in terms.items() if term_column(name).title is not None}
    return inline(" · ".join(f"{name} {cell}" for name, cell in cells.items() if cell))


def _term_cell(value: object) -> str:
    if value is None or isinstance(value, bool):
        return "✓" if value else ""
    if isinstance(value, list):
        more = [f"and {len(value) - _MAX_LISTED} more"] if len(value) > _MAX_LISTED else []
        return ", ".join([*(token_label(str(one)) for one in value[:_MAX_LISTED]), *more])
    if isinstance(value, float):
        return f"{value:.0e}" if 0 < abs(value) < 1e-3 else parts.number(value, 3)  # Tiny is not the same as zero.
    return str(value)


def is_chosen(other: Alternative, token: Token) -> bool:
    """Whether an alternative is the token itself. A server may give no ids."""
    if other.id is None or token.id is None:
        return (other.text, other.logprob) == (token.label, token.logprob)
    return other.id == token.id


def _alternatives(token: Token, room: float) -> Text:
    """As many alternatives as fit on one line, and always the likeliest."""
    others = [other for other in token.alternatives if not is_chosen(other, token)]
    entries = [f"{token_label(other.text)} {parts.percent(other.logprob)}" for other in others]
    line = "".join(entries[:1])
    for entry in entries[1:]:
        longer = f"{line}  {entry}"
        if len(longer) > room:
            break
        line = longer
    return Text(line, "dim")
