"""The cursor's step: the likeliest tokens, their probabilities after each stage, and the strategy's own terms."""

import math
from typing import NamedTuple

from rich.text import Text

from decodecli import Explanation, Token
from decodecli.explorer.branch import Branch
from decodecli.explorer.panels.panel import ListPanel, fit_width, scroll_counts, title_bar
from decodecli.explorer.session import Session
from decodecli.records.explanation import Candidate, StageResult
from decodecli.render import parts
from decodecli.render.explain_view import candidate_columns, final_probability, is_removed, probability_bar
from decodecli.render.safe import inline, token_label
from decodecli.render.tables import draw_table
from decodecli.render.token_table import terms_line

# The widths of the table's columns.
_RANK = 6
_TOKEN = 17
_VERDICT = 14
_WIDE_CELL = 17  # A percentage and its bar.
_NARROW_CELL = 8

_MIN_OTHER_ROWS = 14  # A search's candidates get their own table only if this many rows remain for the rest.


class _Row(NamedTuple):
    id: int
    text: str
    rank: int
    cells: list[Text]  # The token's probability after each stage.
    verdict: Text


class StepPanel(ListPanel):
    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._selection: tuple[Branch, int, int] | None = None  # A branch, a step and a token's id.

    @property
    def selected(self) -> int:
        """The id of the selected token. At a new step, the selection starts on the token that was chosen."""
        branch = self.session.current
        if self._selection and self._selection[:2] == (branch, branch.step):
            return self._selection[2]
        self._selection = None
        return branch.output.token_at(branch.step).id

    def select_token(self, token: int) -> None:
        self._selection = self.session.current, self.session.current.step, token
        self.redraw()

    def move(self, by: int) -> None:
        if ids := [row.id for row in self._rows()]:
            self.select_token(ids[(self._selected_index(ids) + by) % len(ids)])

    def pick(self, index: int) -> None:
        self.select_token(self._rows()[index].id)

    def draw(self, width: int, height: int) -> list[Text]:
        branch = self.session.current
        if not branch.step:
            return [title_bar(Text("no token yet" if branch.request else "no token", "dim"), width)]
        token = branch.output.token_at(branch.step)
        explanation = branch.explanations.get(branch.step)
        stages = explanation.stages if explanation else [StageResult("raw", 0, token.entropy, [])]
        rows = self._rows()
        selected = self._selected_index([row.id for row in rows])
        columns, cell = _columns(stages, width - _RANK - _TOKEN - _VERDICT)

        below = self._notes(branch, token, explanation, rows[selected].id, width)
        if explanation:
            below.insert(0, _table_row(" ", Text("  kept"), [Text(f"{stages[at].kept:>6}") for at in columns], cell))
            below[0].stylize("dim")
        if explanation and explanation.candidates and height > _MIN_OTHER_ROWS + len(explanation.candidates):
            below += [Text(), *self._candidate_rows(explanation, width)]
        visible = self.visible_range(len(rows), selected, first_row=2, height=height - 2 - len(below))
        titles = [Text(inline(stages[at].name).rjust(6)) for at in columns]
        header = _table_row("rank", Text("  token"), titles, cell)
        header.stylize("bold")
        drawn = [title_bar(_title(branch, token), width, scroll_counts(visible, len(rows))), header]
        for index in visible:
            row = rows[index]
            name = Text(f"{'▸' if row.id == token.id else ' '} {token_label(row.text)}")
            if "\ufffd" in row.text:  # Partial characters all look alike, so the id tells them apart.
                name.append(f" id {row.id}", "dim")
            name.stylize("bold reverse" if index == selected else "")
            drawn.append(_table_row(str(row.rank), name, [row.cells[at] for at in columns], cell) + row.verdict)
        return drawn + below

    def _selected_index(self, ids: list[int]) -> int:
        return ids.index(self.selected) if self.selected in ids else 0

    def _rows(self) -> list[_Row]:
        """The table's rows. Until the step has been explained, they come from the record's alternatives."""
        branch = self.session.current
        if not branch.step:
            return []
        if explanation := branch.explanations.get(branch.step):
            return _explained_rows(explanation)
        token = branch.output.token_at(branch.step)
        found = {one.id: (one.text, rank, one.logprob) for rank, one in enumerate(token.alternatives, 1)}
        found[token.id] = token.label, token.rank, token.logprob
        return [
            _Row(one, text, rank, [probability_bar(math.exp(logprob), gone=False)], Text())
            for one, (text, rank, logprob) in found.items()
        ]

    def _notes(self, branch: Branch, token: Token, found: Explanation | None, selected: int, width: int) -> list[Text]:
        terms = token.terms if selected == token.id else {}
        if found and (candidate := _candidates(found).get(selected)):
            terms = candidate.terms
        facts = [terms_line(terms)]
        if "resembles_text" in terms:
            facts.append(f"most like {terms['resembles_context']}[{terms['resembles_text']}]")
        notes = [Text(inline(" · ".join(facts)))] if any(facts) or token.terms else []
        if branch.explain_error:
            notes.append(Text(inline(f"cannot explain this branch: {branch.explain_error}"), parts.REMOVED))
        elif found is None:
            notes.append(Text("the stages appear once the output is finished", "dim italic"))
        elif not found.reproduced:
            notes.append(Text(inline(f"the replay differs: {'; '.join(found.differences)}"), parts.REMOVED))
        elif found.differences and abs(found.token.logprob - token.logprob) >= 0.01:  # The table shows the replay.
            notes.append(Text(inline(found.differences[0]), "dim italic"))
        return [row for note in notes for row in note.wrap(self.app.console, width)[:2]]

    def _candidate_rows(self, explanation: Explanation, width: int) -> list[Text]:
        console = self.app.console
        table = draw_table(candidate_columns(explanation.candidates, width))
        lines = console.render_lines(table, console.options.update(width=width, height=None), pad=False)
        return [Text.assemble(*((segment.text, segment.style or "") for segment in line)) for line in lines]


def _title(branch: Branch, token: Token) -> Text:
    details = parts.facts(
        f"{parts.percent(token.logprob)} raw", final_probability(token), f"entropy {token.entropy:.2f}"
    )
    return Text.assemble((f"step {branch.step}", "bold"), " ", details)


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
            verdict = Text(inline(f"✗ {token.removed_by}"), parts.REMOVED)
        elif token.id in candidates:
            verdict = Text(candidates[token.id].fate, "dim")
        rows.append(_Row(token.id, token.text, token.rank, cells, verdict))
    return rows


def _candidates(explanation: Explanation) -> dict[int, Candidate]:
    """The candidates that a search considered after the same hypothesis as the chosen token, by id."""
    own = {one.hypothesis for one in explanation.candidates if one.chosen}
    return {one.id: one for one in explanation.candidates if one.hypothesis in own}


def _columns(stages: list[StageResult], room: int) -> tuple[list[int], int]:
    """The stages to show, and the width of a cell. To save room, the bars are dropped, and then the early stages."""
    max_stages = max(room // _NARROW_CELL, 2)
    every = list(range(len(stages)))
    shown = every if len(stages) <= max_stages else [0, *every[1 - max_stages :]]
    return shown, max(min(room // len(shown), _WIDE_CELL + 2), _NARROW_CELL)


def _table_row(rank: str, token: Text, cells: list[Text], width: int) -> Text:
    row = Text.assemble(f"{rank:>{_RANK - 1}} ", fit_width(token, _TOKEN - 1), " ")
    for cell in cells:
        is_bar = "%" in cell.plain
        row += fit_width(cell[:6] if is_bar and width < _WIDE_CELL - 1 else cell, width - 1) + " "
    return row
