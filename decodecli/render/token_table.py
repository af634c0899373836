"""The table of per-token scores."""

from collections.abc import Mapping, Sequence

from rich.table import Table
from rich.text import Text

from decodecli.records.output import Token
from decodecli.render import parts
from decodecli.render.safe import inline, token_label

FOLD_ROWS = 24

_TERM_TITLES = {
    "beam_sum": "sum",
    "confidence": "conf.",
    "degeneration_penalty": "penalty",
    "contrastive_score": "score",
    "special_before": "special",
    "special_after": "→ after",
}
_DETAIL = {"resembles", "mass_before", "removed_by", "possible", "same_top"}  # shown in other ways


def token_table(
    tokens: Sequence[Token], width: int, *, full: bool, verdicts: Mapping[str, list[str]] | None = None
) -> Table:
    """`verdicts` are further columns, by title. Rows that have one are never folded away."""
    verdicts = verdicts or {}
    terms = list(dict.fromkeys(term for token in tokens for term in token.terms if term not in _DETAIL))
    titles = [*(f">{term_title(term)}" for term in terms), *verdicts]
    table = parts.table(">#", "token", ">prob", ">logprob", ">rank", ">entropy", ">kept", *titles)
    folded = range(FOLD_ROWS - 8, len(tokens) - 6) if len(tokens) > FOLD_ROWS and not full else range(0)
    rows = {
        at: [*_cells(at, token, terms), *(Text(inline(column[at]), "color(208)") for column in verdicts.values())]
        for at, token in enumerate(tokens)
        if at not in folded or any(column[at] for column in verdicts.values())
    }

    widths = [
        max(len(str(column.header)), *(len(row[at]) for row in rows.values()))
        for at, column in enumerate(table.columns)
    ]
    room = width - sum(widths) - 2 * len(widths)
    below = room < 12  # too narrow for a column: the alternatives go under the token
    if any(token.alternatives for token in tokens) and not below:
        table.add_column(Text("alternatives"), overflow="fold")
    for at, token in enumerate(tokens):
        if at in rows:
            others = _alternatives(token, 10**6 if full else room)
            if below and others:
                rows[at][1] = Text.assemble(rows[at][1], "\n", others)
            parts.add_row(table, *rows[at], *([others] if others and not below else []))
        elif at - 1 in rows:
            parts.add_row(table, "⋮")
    if hidden := len(tokens) - len(rows):
        table.caption, table.caption_justify = Text(f"{hidden} more rows; --full shows them", "dim italic"), "left"
    return table


def _cells(at: int, token: Token, terms: list[str]) -> list[str | Text]:
    style = parts.probability_style(token.logprob)
    return [
        str(at + 1),
        Text(token_label(token.label), style),
        Text(parts.percent(token.logprob), style),
        parts.number(token.logprob, 3),
        str(token.rank),
        parts.number(token.entropy),
        "forced" if token.forced else str(token.kept),
        *(term_cell(term, token.terms.get(term)) for term in terms),
    ]


def term_title(name: str) -> str:
    return _TERM_TITLES.get(name, inline(name).replace("_", " "))


def term_cell(name: str, value: object) -> str:
    if not isinstance(value, float):
        return "" if value is None else str(value)
    return f"{value:.0e}" if name.startswith("special") and 0 < value < 1e-3 else parts.number(value, 3)


def _alternatives(token: Token, room: int) -> Text:
    """As many as fit on one line, and always the likeliest."""
    text = Text(style="dim")
    for other in token.alternatives:
        entry = f"{token_label(other.text)} {parts.percent(other.logprob)}"
        if other.id != token.id and (not text or len(text) + 2 + len(entry) <= room):
            text.append("  " * bool(text) + entry)
        elif other.id != token.id:
            break
    return text
