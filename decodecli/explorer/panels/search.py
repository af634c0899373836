"""A search at the cursor's step: the hypotheses that are live after it, and those that it dropped."""

from typing import NamedTuple

from rich.cells import cell_len
from rich.text import Text

from decodecli.explorer import editing
from decodecli.explorer.branch import Branch
from decodecli.explorer.panels.panel import StepList, fit_width, scroll_counts, title_bar
from decodecli.explorer.session import Session
from decodecli.records.explanation import Candidate
from decodecli.render import parts
from decodecli.render.explain_view import candidate_columns
from decodecli.render.safe import inline, token_label

Ids = tuple[int, ...]

_MIN_TEXT = 24
_SHOWN_OTHERWISE = ("hypothesis", "candidate", "result")  # These columns of `decode explain` are worded anew here.


class _Hypothesis(NamedTuple):
    ids: Ids
    candidate: Candidate  # The candidate that made this hypothesis.
    state: str  # "live", "finished", "dropped" or "pruned".
    fate: str


class SearchPanel(StepList[Ids]):
    """The items are the token ids of hypotheses."""

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._cached: tuple[object, list[_Hypothesis]] = None, []

    def items(self) -> list[Ids]:
        return [one.ids for one in self._hypotheses()]

    def first_selected(self) -> Ids:
        branch = self.session.current
        return tuple(branch.output.token_ids[: branch.step])

    async def enter(self) -> None:
        await editing.follow(self.session, self.selected())

    def draw(self, width: int, height: int) -> list[Text]:
        branch = self.session.current
        title = Text(f"search at step {branch.step}", "bold")
        if not (hypotheses := self._hypotheses()):
            why = "this step had only one hypothesis; press t and choose a strategy such as beam"
            if not branch.is_explained:
                why = "the hypotheses appear once the output is finished"
            elif branch.has_candidates:
                why = "the search made no choice at this step"
            return [title_bar(title, width), *self.remark(branch.explain_error or why, width)]

        states = [one.state for one in hypotheses]
        counts = parts.facts(*(f"{states.count(state)} {state}" for state in dict.fromkeys(states)))
        columns = [["fate", *(one.fate for one in hypotheses)]]
        for column in candidate_columns([one.candidate for one in hypotheses], width):
            cells = [column.title, *map(str, column.cells)]
            if column.title not in _SHOWN_OTHERWISE and sum(map(_width, [*columns, cells])) <= width - _MIN_TEXT:
                columns.insert(-1, [cell.rjust(_width(cells) - 2) for cell in cells])
        room = max(width - sum(map(_width, columns)), 6)
        room = min(room, max(cell_len(_spelled(one.candidate)) for one in hypotheses) + 12)

        def line(first: Text, index: int, style: str) -> Text:
            return fit_width(first, room) + Text("".join(f"  {column[index]}" for column in columns), style)

        selected = self.selected_index(self.items())
        visible = self.visible_range(len(hypotheses), selected, first_row=2, height=height - 2)
        rows = [title_bar(title + " " + counts, width, scroll_counts(visible, len(hypotheses)))]
        rows.append(line(Text("  hypothesis", "bold"), 0, "bold"))
        for index in visible:
            one = hypotheses[index]
            style = {"dropped": parts.REMOVED, "pruned": "dim"}.get(one.state, "")
            mark = "▸" if one.ids == self.first_selected() else "✗" if style else " "
            text = _spelled(one.candidate)
            first = Text(f"{mark} {text if len(text) <= room - 2 else '…' + text[3 - room :]}", style)
            first.stylize(self.selected_style if index == selected else "")
            rows.append(line(first, index + 1, style))
        return rows

    def _hypotheses(self) -> list[_Hypothesis]:
        branch = self.session.current
        key = branch, branch.step, branch.is_explained
        if self._cached[0] != key:
            self._cached = key, _hypotheses_at(branch, branch.step) if branch.is_explained else []
        return self._cached[1]


def _hypotheses_at(branch: Branch, step: int) -> list[_Hypothesis]:
    """A hypothesis is dropped at a step if it was live before that step, and none of its extensions is kept."""
    now = _candidates(branch, step)
    extended = {ids[:-1] for ids, one in now if one.fate != "pruned"}
    found = [_Hypothesis(ids, one, "live", _fate(branch, ids)) for ids, one in now if one.fate == "kept"]
    found += [_Hypothesis(ids, one, "finished", _fate(branch, ids)) for ids, one in now if one.fate == "finished"]
    for ids, one in _candidates(branch, step - 1) if now else ():
        if one.fate == "kept" and ids not in extended:
            found.append(_Hypothesis(ids, one, "dropped", "dropped here"))
    return found + [_Hypothesis(ids, one, "pruned", "not taken") for ids, one in now if one.fate == "pruned"]


def _candidates(branch: Branch, step: int) -> list[tuple[Ids, Candidate]]:
    explanation = branch.explanations.get(step)
    return [((*one.hypothesis_ids, one.id), one) for one in explanation.candidates] if explanation else []


def _fate(branch: Branch, ids: Ids) -> str:
    """What became of a hypothesis and of its extensions."""
    if tuple(branch.output.token_ids[: len(ids)]) == ids:
        return "in this output"
    for step in range(len(ids), len(branch.output.tokens) + 1):
        fates = {one.fate for own, one in _candidates(branch, step) if own[: len(ids)] == ids}
        if "kept" not in fates:
            return f"{'ends' if 'finished' in fates else 'dropped'} at step {step}"
    return "live at the end"


def _spelled(candidate: Candidate) -> str:
    is_visible = candidate.text.strip(" ")
    return (
        inline(candidate.hypothesis + candidate.text)
        if is_visible
        else inline(candidate.hypothesis) + token_label(candidate.text)
    )


def _width(cells: list[str]) -> int:
    """A column's width, with the gap before it."""
    return max(map(cell_len, cells)) + 2
