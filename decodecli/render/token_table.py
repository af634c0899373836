"""The table of per-token scores."""

import math
from collections.abc import Mapping, Sequence

from rich.table import Table
from rich.text import Text

from decodecli.records.output import Token
from decodecli.render import parts
from decodecli.render.safe import inline, token_label

_FOLD_ABOVE = 24  # rows
_KEPT_WHEN_FOLDED = 16
_NARROWEST_ALTERNATIVES = 12  # With less room than this, they go under the token instead of in a column.
_GAP = 2
_MOST_LISTED = 4  # Of a term that is a list.

_TERM_TITLES = {
    "beam_sum": "sum",
    "confidence": "conf.",
    "degeneration_penalty": "penalty",
    "contrastive_score": "score",
    "other_logprob": "other",
    "dola_layer": "layer",
    "adaptive_aim": "aim",
    "adaptive_p": "p before",
    "special_before": "special",
    "special_after": "→ after",
}
_NOT_IN_A_LINE = {"taken_back_ids", "resembles", "resembles_context", "resembles_text", "mass_before"}
_SHOWN_ELSEWHERE = {"taken_back_ids", "resembles", "mass_before", "removed_by", "possible"}


def token_table(
    tokens: Sequence[Token], width: int, *, full: bool, verdicts: Mapping[str, list[str]] | None = None
) -> Table:
    """`verdicts` are further columns, by title. Rows that have one are never folded away."""
    verdicts = verdicts or {}
    terms = list(dict.fromkeys(term for token in tokens for term in token.terms if term not in _SHOWN_ELSEWHERE))
    term_titles = [f">{term_title(term)}" for term in terms]
    table = parts.table(">#", "token", ">prob", ">logprob", ">rank", ">entropy", ">kept", *term_titles, *verdicts)
    rows = {}
    for at in _shown_positions(tokens, verdicts, full=full):
        rows[at] = _cells(at, tokens[at], terms)
        rows[at] += [Text(inline(column[at]), "color(202)") for column in verdicts.values()]

    room = width - _width(table, list(rows.values()))
    has_column = room >= _NARROWEST_ALTERNATIVES and any(token.alternatives for token in tokens)
    if has_column:
        table.add_column(Text("alternatives"), overflow="fold")
    for at, cells in rows.items():
        others = _alternatives(tokens[at], math.inf if full else room)
        if has_column:
            cells.append(others)
        elif others:
            cells[1] = Text.assemble(cells[1], "\n", others)
        parts.add_row(table, *cells)
    if hidden := len(tokens) - len(rows):
        table.caption = Text(
            f"the most surprising steps; --full shows {parts.counted(hidden, 'more row')}", "dim italic"
        )
        table.caption_justify = "left"
    return table


def _shown_positions(tokens: Sequence[Token], verdicts: Mapping[str, list[str]], *, full: bool) -> Sequence[int]:
    """A long table keeps its least probable tokens, its last, and those with a verdict, all in their order."""
    every = range(len(tokens))
    if full or len(tokens) <= _FOLD_ABOVE:
        return every
    surprising = sorted(every, key=lambda at: tokens[at].logprob)[:_KEPT_WHEN_FOLDED]
    judged = [at for at in every if any(column[at] for column in verdicts.values())]
    returned_to = [at for at in every if "taken_back" in tokens[at].terms]
    return sorted({*surprising, *judged, *returned_to, every[-1]})


def _width(table: Table, rows: Sequence[Sequence[str | Text]]) -> int:
    total = 0
    for at, column in enumerate(table.columns):
        cells = [str(column.header), *(row[at] for row in rows)]
        total += max(map(len, cells)) + _GAP
    return total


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


def terms_line(terms: Mapping[str, object]) -> str:
    cells = {name: term_cell(name, value) for name, value in terms.items() if name not in _NOT_IN_A_LINE}
    return inline(" · ".join(f"{name} {cell}" for name, cell in cells.items() if cell))


def term_title(name: str) -> str:
    return _TERM_TITLES.get(name, inline(name).replace("_", " "))


def term_cell(name: str, value: object) -> str:
    if value is None:
        return ""
    if name == "drafted":
        return "✓" if value else ""
    if isinstance(value, list):
        more = [f"and {len(value) - _MOST_LISTED} more"] if len(value) > _MOST_LISTED else []
        return ", ".join([*(token_label(str(one)) for one in value[:_MOST_LISTED]), *more])
    if not isinstance(value, float):
        return str(value)
    if name.startswith("special") and 0 < value < 1e-3:  # A tiny chance of stopping is not the same as none.
        return f"{value:.0e}"
    return parts.number(value, 3)


def _alternatives(token: Token, room: float) -> Text:
    """As many as fit on one line, and always the likeliest."""
    others = [other for other in token.alternatives if other.id != token.id]
    entries = [f"{token_label(other.text)} {parts.percent(other.logprob)}" for other in others]
    line = "".join(entries[:1])
    for entry in entries[1:]:
        longer = f"{line}  {entry}"
        if len(longer) > room:
            break
        line = longer
    return Text(line, "dim")
