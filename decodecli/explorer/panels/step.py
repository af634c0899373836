"""The cursor's step: the likeliest tokens, what each stage made of them, and the strategy's own terms."""

import math
from typing import NamedTuple

from rich.text import Text

from decodecli import Explanation
from decodecli.explorer.line import Line
from decodecli.explorer.panels.panel import Menu, beyond, fitted, rule
from decodecli.explorer.session import Session
from decodecli.records.explanation import Candidate, StageResult
from decodecli.records.output import Token
from decodecli.render import parts
from decodecli.render.explain_view import REMOVED, candidate_table, final_probability, is_removed, probability_bar
from decodecli.render.safe import inline, token_label
from decodecli.render.token_table import terms_line

_RANK = 6
_TOKEN = 17
_VERDICT = 14
_WIDE_CELL = 17  # A percentage and its bar.
_NARROW_CELL = 8
_FEWEST_BESIDE_CANDIDATES = 14  # The rows that must be left for a search's candidates to get a table of their own.


class _Row(NamedTuple):
    id: int
    text: str
    rank: int
    cells: list[Text]  # One for each stage.
    verdict: Text


class StepPanel(Menu):
    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._mark: tuple[Line, int, int] | None = None  # A line, a step and a token's id.

    @property
    def marked(self) -> int:
        """A token's id. At a new step it is the chosen one."""
        line = self.session.current
        if self._mark and self._mark[:2] == (line, line.step):
            return self._mark[2]
        self._mark = None
        return line.output.token_at(line.step).id

    def mark(self, token: int) -> None:
        self._mark = self.session.current, self.session.current.step, token
        self.redraw()

    def move(self, by: int) -> None:
        if ids := [row.id for row in self._rows()]:
            self.mark(ids[(self._place(ids) + by) % len(ids)])

    def pick(self, place: int) -> None:
        self.mark(self._rows()[place].id)

    def draw(self, width: int, height: int) -> list[Text]:
        line = self.session.current
        if not line.step:
            return [rule(Text("no token yet" if line.recipe else "no token", "dim"), width)]
        token = line.output.token_at(line.step)
        explanation = line.explanations.get(line.step)
        stages = explanation.stages if explanation else [StageResult("raw", 0, token.entropy, [])]
        rows = self._rows()
        marked = self._place([row.id for row in rows])
        columns, cell = _columns(stages, width - _RANK - _TOKEN - _VERDICT)

        below = self._remarks(line, token, explanation, rows[marked].id, width)
        if explanation:
            below.insert(0, _table_row(" ", Text("  kept"), [Text(f"{stages[at].kept:>6}") for at in columns], cell))
            below[0].stylize("dim")
        if explanation and explanation.candidates and height > _FEWEST_BESIDE_CANDIDATES + len(explanation.candidates):
            below += [Text(), *self._candidate_rows(explanation, width)]
        places = self.window(len(rows), marked, first_row=2, height=height - 2 - len(below))
        titles = [Text(inline(stages[at].name).rjust(6)) for at in columns]
        header = _table_row("rank", Text("  token"), titles, cell)
        header.stylize("bold")
        drawn = [rule(_title(line, token), width, beyond(places, len(rows))), header]
        for place in places:
            row = rows[place]
            name = Text(f"{'▸' if row.id == token.id else ' '} {token_label(row.text)}")
            if "\ufffd" in row.text:  # Parts of characters all look alike.
                name.append(f" id {row.id}", "dim")
            name.stylize("bold reverse" if place == marked else "")
            drawn.append(_table_row(str(row.rank), name, [row.cells[at] for at in columns], cell) + row.verdict)
        return drawn + below

    def _place(self, ids: list[int]) -> int:
        return ids.index(self.marked) if self.marked in ids else 0

    def _rows(self) -> list[_Row]:
        """Until the step is explained, they are what its record holds."""
        line = self.session.current
        if not line.step:
            return []
        if explanation := line.explanations.get(line.step):
            return _explained_rows(explanation)
        token = line.output.token_at(line.step)
        found = {one.id: (one.text, rank, one.logprob) for rank, one in enumerate(token.alternatives, 1)}
        found[token.id] = token.label, token.rank, token.logprob
        return [
            _Row(one, text, rank, [probability_bar(math.exp(logprob), gone=False)], Text())
            for one, (text, rank, logprob) in found.items()
        ]

    def _remarks(self, line: Line, token: Token, found: Explanation | None, marked: int, width: int) -> list[Text]:
        terms = token.terms if marked == token.id else {}
        if found and (candidate := _candidates(found).get(marked)):
            terms = candidate.terms
        said = [terms_line(terms)]
        if "resembles_text" in terms:
            said.append(f"most like {terms['resembles_context']}[{terms['resembles_text']}]")
        remarks = [Text(inline(" · ".join(said)))] if any(said) or token.terms else []
        if line.trouble:
            remarks.append(Text(inline(f"cannot explain it: {line.trouble}"), REMOVED))
        elif found is None:
            remarks.append(Text("the stages follow once the text is written", "dim italic"))
        elif not found.reproduced:
            remarks.append(Text(inline(f"the replay differs: {'; '.join(found.differences)}"), REMOVED))
        return [row for remark in remarks for row in remark.wrap(self.app.console, width)[:2]]

    def _candidate_rows(self, explanation: Explanation, width: int) -> list[Text]:
        console = self.app.console
        table = candidate_table(explanation.candidates, width)
        lines = console.render_lines(table, console.options.update(width=width, height=None), pad=False)
        return [Text.assemble(*((segment.text, segment.style or "") for segment in line)) for line in lines]


def _title(line: Line, token: Token) -> Text:
    details = parts.facts(
        f"{parts.percent(token.logprob)} raw", final_probability(token), f"entropy {token.entropy:.2f}"
    )
    return Text.assemble((f"step {line.step}", "bold"), " ", details)


def _explained_rows(explanation: Explanation) -> list[_Row]:
    candidates = _candidates(explanation)
    rows = []
    for at, token in enumerate(explanation.tokens):
        cells = [
            probability_bar(one.tokens[at].probability, is_removed(token, one, explanation))
            for one in explanation.stages
        ]
        verdict = Text()
        if token.removed_by and not explanation.token.forced:
            verdict = Text(inline(f"✗ {token.removed_by}"), REMOVED)
        elif token.id in candidates:
            verdict = Text(candidates[token.id].fate, "dim")
        rows.append(_Row(token.id, token.text, token.rank, cells, verdict))
    return rows


def _candidates(explanation: Explanation) -> dict[int, Candidate]:
    """Those that a search weighed after the same text as the chosen token."""
    own = {one.hypothesis for one in explanation.candidates if one.chosen}
    return {one.id: one for one in explanation.candidates if one.hypothesis in own}


def _columns(stages: list[StageResult], room: int) -> tuple[list[int], int]:
    """Which stages are shown, and how wide. Bars go first, and then the stages just after the raw prediction."""
    most = max(room // _NARROW_CELL, 2)
    every = list(range(len(stages)))
    shown = every if len(stages) <= most else [0, *every[1 - most :]]
    return shown, max(min(room // len(shown), _WIDE_CELL + 2), _NARROW_CELL)


def _table_row(rank: str, token: Text, cells: list[Text], width: int) -> Text:
    row = Text.assemble(f"{rank:>{_RANK - 1}} ", fitted(token, _TOKEN - 1), " ")
    for cell in cells:
        is_bar = "%" in cell.plain
        row += fitted(cell[:6] if is_bar and width < _WIDE_CELL - 1 else cell, width - 1) + " "
    return row
