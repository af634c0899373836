"""One text under several models: where the later ones depart from the first."""

from collections.abc import Sequence

from rich.table import Table
from rich.text import Text

from decodecli.records.output import Output, Token
from decodecli.render import parts
from decodecli.render.safe import token_label

FOLD_ROWS = 24


def departure_table(first: Output, later: Sequence[Output], letters: Sequence[str], *, full: bool) -> Table:
    """`letters` stand for `first` and then each of `later`, whose tokens have `kl`."""
    titles = [title for letter in letters[1:] for title in (f">{letter}", ">KL", "prefers")]
    table = parts.table(">#", "token", f">{letters[0]}", *titles)
    steps = range(len(first.tokens))
    largest_first = sorted(steps, key=lambda step: -max(output.tokens[step].terms["kl"] for output in later))
    shown = set(steps if full else largest_first[:FOLD_ROWS])
    for step, token in enumerate(first.tokens):
        if step in shown:
            cells = [cell for output in later for cell in _departure(output.tokens[step])]
            parts.add_row(table, str(step + 1), Text(token_label(token.label)), _chance(token), *cells)
        elif step == 0 or step - 1 in shown:
            parts.add_row(table, "⋮")
    if hidden := len(steps) - len(shown):
        table.caption = Text(f"{hidden} rows that depart less; --full shows them", "dim italic")
        table.caption_justify = "left"
    return table


def _chance(token: Token) -> Text:
    return Text(parts.percent(token.logprob), parts.probability_style(token.logprob))


def _departure(token: Token) -> list[Text]:
    kl = Text(parts.number(token.terms["kl"], 3), "bold" if token.terms["kl"] >= 1 else "")
    if token.terms["same_top"]:
        return [_chance(token), kl, Text()]
    preferred = token_label(token.alternatives[0].text) if token.alternatives else "another"
    return [_chance(token), kl, Text(preferred, "color(202)")]
