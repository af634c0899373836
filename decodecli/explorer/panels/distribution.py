"""The table of a step's distribution: each token's bar before and after the stages, and the line of the cut."""

import math
from itertools import pairwise
from typing import NamedTuple

from rich.text import Text

from decodecli import Explanation, Token
from decodecli.explorer.inspecting import greedy_choice
from decodecli.explorer.panels.panel import PERCENT_WIDTH, bar_cell, bar_scale, fit_width, token_cell
from decodecli.render import parts
from decodecli.render.explain_view import is_removed
from decodecli.render.outcomes_view import share
from decodecli.render.safe import inline

# The widths of the columns.
_RANK = 6
_TOKEN_CELLS = 15, 19  # In a narrow table and in a wide one.
_CUMULATIVE = 7
_MIN_BAR_CELL = 17
_MAX_BAR_CELL = 48
_STAGE_CELLS = 8, 12  # A stage between the first and the last has no bar.
_WIDE = 100

_HEADROOM = 1.5  # A setting can raise the likeliest token this many times before its bar is full.
_BAR_STYLES = parts.BAND_STYLES[:2]  # Before and after the stages.


class Row(NamedTuple):
    id: int
    text: str
    rank: int
    probabilities: list[float | None]  # The token's probability after each stage, or None once it is removed.
    cumulative: float = 0.0
    removed_by: str | None = None
    was_looked_up: bool = False


class Distribution(NamedTuple):
    stages: list[str]
    rows: list[Row]  # The tokens that were looked up, and then the others by rank.
    scale: float  # The probability at which a bar fills its cell.
    cut: int = 0  # No token in the rows from this index on can be chosen.
    cut_label: str = ""
    last_kept: int = 0  # The lowest rank that the cut can be at, or 0 if nothing is cut.

    def keeps_more_than(self, indices: list[int]) -> bool:
        """Whether the cut falls further down than these rows."""
        return self.last_kept > self.rows[indices[-1]].rank

    def header(self, width: int) -> Text:
        header = Text(f"{'rank':>{_RANK - 1}} {'  token':<{_TOKEN_CELLS[width >= _WIDE]}}", "bold")
        for stage, cell in self._cells(width).items():
            header += fit_width(Text(inline(self.stages[stage]).rjust(PERCENT_WIDTH - 1)), cell - 1) + " "
        return header + ("cumul.".rjust(_CUMULATIVE) if self.cut_label else "")

    def row(self, index: int, width: int, mark: str, style: str) -> Text:
        row = self.rows[index]
        text = Text(f"{row.rank:>{_RANK - 1}} ") + token_cell(
            row.text, row.id, mark, _TOKEN_CELLS[width >= _WIDE], style
        )
        for stage, cell in self._cells(width).items():
            if (probability := row.probabilities[stage]) is None:
                by = row.removed_by if stage == len(self.stages) - 1 else ""
                text += fit_width(Text(inline(f"     ✗ {by}".rstrip()), parts.REMOVED), cell - 1) + " "
            elif 0 < stage < len(self.stages) - 1:
                text.append(f"{share(probability):>{PERCENT_WIDTH - 1}}".ljust(cell))
            else:
                text += bar_cell(probability, self.scale, cell, _BAR_STYLES[stage > 0])
        return text + Text(f"{share(row.cumulative):>{_CUMULATIVE}}" if row.cumulative else "", "dim")

    def cut_line(self, width: int, arrow: str) -> Text:
        label = inline(f"{self.cut_label} {arrow}".rstrip() + " ")
        return Text(f"{'╌' * _RANK} {label}".ljust(width, "╌"), parts.REMOVED if self.last_kept else "dim")

    def _cells(self, width: int) -> dict[int, int]:
        """The width of each stage that is shown. The first and the last get bars, and those between as fit."""
        room = width - _RANK - _TOKEN_CELLS[width >= _WIDE] - _CUMULATIVE
        cell = _STAGE_CELLS[width >= _WIDE]
        between = range(1, len(self.stages) - 1)[::-1][: max((room - 2 * _MIN_BAR_CELL) // cell, 0)]
        # Room for one such stage is always kept, so that the bars keep their scale when top-p joins temperature.
        bar = min(max((room - cell * max(len(between), 1)) // 2, PERCENT_WIDTH + 1), _MAX_BAR_CELL)
        return {0: bar} | dict.fromkeys(reversed(between), cell) | {len(self.stages) - 1: bar}


def recorded(token: Token) -> Distribution:
    """What the record itself holds, which is shown until the step has been explained."""
    found = {one.id: (one.text, rank, one.logprob) for rank, one in enumerate(token.alternatives, 1)}
    found[token.id] = token.label, token.rank, token.logprob
    rows = [Row(one, text, rank, [math.exp(value)]) for one, (text, rank, value) in found.items()]
    return Distribution(["raw"], rows, bar_scale(_HEADROOM * math.exp(max(value for *_, value in found.values()))))


def explained(explanation: Explanation) -> Distribution:
    stages = explanation.stages
    removing = [(before, after) for before, after in pairwise(stages) if after.kept < before.kept]
    # Top-p compares its threshold with the sum over the distribution that it is given, so that sum is the one shown.
    summed = removing[-1][0] if removing else stages[-1]
    rows = [
        Row(
            token.id,
            token.text,
            token.rank,
            [None if is_removed(token, one, explanation) else one.tokens[at].probability for one in stages],
            summed.tokens[at].cumulative,
            token.removed_by,
            token.followed,
        )
        for at, token in enumerate(explanation.tokens)
    ]
    rows.sort(key=lambda row: not row.was_looked_up)
    names = [stage.name for stage in stages]
    # The scale must not depend on the settings, or a bar could shrink while its probability grows.
    scale = bar_scale(_HEADROOM * max(token.probability for token in stages[0].tokens))
    if (best := greedy_choice(explanation)) is not None:
        cut = max(at for at, row in enumerate(rows, 1) if row.id == best or row.was_looked_up)
        return Distribution(names, rows, scale, cut, "greedy takes the likeliest token")
    cut = max((at for at, row in enumerate(rows, 1) if row.was_looked_up or not row.removed_by), default=0)
    label = ", then ".join(_removal(after.name, before.kept, after.kept) for before, after in removing)
    is_cut = any(row.removed_by for row in rows[cut:])
    last_kept = max(stages[-1].kept, rows[cut - 1].rank) if is_cut else 0
    return Distribution(names, rows, scale, cut, label or "no token is removed", last_kept)


def _removal(stage: str, before: int, after: int) -> str:
    verb, count = ("keeps", after) if after <= 100 * (before - after) else ("removes", before - after)
    return f"{stage} {verb} {parts.counted(count, 'token')}"
