"""The cursor's step: the likeliest tokens, what the stages do to them, and the strategy's own terms."""

from dataclasses import replace
from functools import partial

from rich.text import Text

from decodecli import DecodeError, Explanation, Output
from decodecli.explorer import editing, inspecting
from decodecli.explorer.panels import distribution
from decodecli.explorer.panels.distribution import Distribution
from decodecli.explorer.panels.panel import Fetch, StepList, scroll_counts, title_bar
from decodecli.explorer.session import Session
from decodecli.render import parts
from decodecli.render.explain_view import final_probability
from decodecli.render.safe import inline, token_label
from decodecli.render.token_table import terms_line

_DELAY_SECONDS = 0.1  # While the model is busy, a step is explained only once the cursor has rested on it this long.
_HELD_CONTEXT = 24  # The title shows this many characters of a held text.


class StepPanel(StepList[int]):
    """The items are token ids."""

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._fetch = Fetch[Explanation](self)
        self._looked_up: tuple[object, list[str]] = None, []  # A context, and the texts that were looked up after it.
        self._last: Explanation | None = None

    def items(self) -> list[int]:
        output = self._subject()
        return [row.id for row in self._table(output, self._explanation(output)).rows] if output.tokens else []

    def first_selected(self) -> int | None:
        branch = self.session.current
        return branch.output.token_at(branch.step).id if branch.step and not self._held() else None

    async def enter(self) -> None:
        await take_token(self.session, self.selected())

    async def look_up(self, text: str) -> str:
        """Put the text's first token at the top of the table, with and without a space. Returns what was found."""
        branch = self.session.current
        branch.output.token_at(branch.step)
        branch.cursor = branch.step
        output, texts = self._subject(), inspecting.space_variants(text)
        explanation = await inspecting.explain_last(self.session, output, texts)
        self._looked_up = _context(output), texts
        self._fetch.put(self._key(output, texts), explanation)
        found = [token for token in explanation.tokens if token.followed]
        found.sort(key=lambda token: token.text.startswith(" ") != text.startswith(" "))
        self.select(found[0].id)
        return "found " + " and ".join(f"{token_label(token.text)} at rank {token.rank:,}" for token in found)

    def draw(self, width: int, height: int) -> list[Text]:
        output = self._subject()
        if not output.tokens:
            return [title_bar(Text("no token yet" if self.session.current.request else "no token", "dim"), width)]
        explanation = self._explanation(output)
        table = self._table(output, explanation)
        ids = [row.id for row in table.rows]
        selected = self.selected_index(ids)
        notes = self._notes(ids[selected], width)
        room = max(height - 2 - bool(table.cut_label) - len(notes), 1)
        indices = self.head_range(len(ids), selected, first_row=2, height=room)
        visible = range(indices[0], indices[0] + len(indices))
        order: list[int | None] = list(indices)  # None stands for the line of the cut.
        if table.cut_label:
            order.insert(sum(index < table.cut for index in indices), None)
        self.shown = {y: index for y, index in enumerate(order, 2) if index is not None}

        title = self._held_title(output, explanation) if self._held() else self._title(explanation)
        chosen = self.first_selected()
        rows = [title_bar(title, width, scroll_counts(visible, len(ids))), table.header(width)]
        for index in order:
            if index is None:
                is_below = order[-1] is None and table.keeps_more_than(indices)
                rows.append(table.cut_line(width, "↓" if is_below else "↑" if table.cut < visible.start else ""))
            else:
                mark = "▸" if ids[index] == chosen else "?" if table.rows[index].was_looked_up else " "
                rows.append(table.row(index, width, mark, self.selected_style if index == selected else ""))
        return rows + notes

    def _held(self) -> Output | None:
        """The output from before the settings changed, unless the new one reaches that step by the same tokens."""
        output, held = self.session.current.output, self.session.held
        if held is None or held.prompt_ids != output.prompt_ids:
            return None
        step = len(held.tokens)
        is_reached = len(output.tokens) >= step and _context(inspecting.up_to(output, step)) == _context(held)
        return None if is_reached else replace(held, settings=output.settings)

    def _subject(self) -> Output:
        """An output whose last step is the one to show."""
        return self._held() or inspecting.up_to(self.session.current.output, self.session.current.step)

    def _explanation(self, output: Output) -> Explanation | None:
        branch = self.session.current
        texts = self._looked_up[1] if self._looked_up[0] == _context(output) else []
        is_special = texts or output.tokens[-1].forced or self._held()
        found = None if is_special else branch.explanations.get(len(output.tokens))
        if found or branch.explain_error:
            self._fetch.cancel()
        else:
            is_urgent = self.session.held or branch.is_explained
            explain = partial(inspecting.explain_last, self.session, output, texts)
            found = self._fetch.get(self._key(output, texts), explain, 0 if is_urgent else _DELAY_SECONDS)
        if found is None and self.session.held and not (self._fetch.error or branch.explain_error):
            return self._last  # The old bars stay until the new ones are ready, so that they move and do not blink.
        self._last = found
        return found

    def _key(self, output: Output, texts: list[str]) -> object:
        return self.session.current, output.token_ids, texts

    def _table(self, output: Output, explanation: Explanation | None) -> Distribution:
        return distribution.explained(explanation) if explanation else distribution.recorded(output.tokens[-1])

    def _title(self, explanation: Explanation | None) -> Text:
        branch = self.session.current
        token = branch.output.token_at(branch.step)
        is_changed = token.forced or abs(token.final_logprob - token.logprob) > 1e-6
        entropies = _entropies(explanation) or _entropy_change(
            token.entropy, None if token.forced else token.final_entropy
        )
        details = parts.facts(
            f"{parts.percent(token.logprob)} raw", final_probability(token) if is_changed else None, entropies
        )
        return Text.assemble((f"step {branch.step}", "bold"), " ", details)

    def _held_title(self, held: Output, explanation: Explanation | None) -> Text:
        before = "".join(token.text for token in held.tokens[:-1])
        before = before if len(before) <= _HELD_CONTEXT else f"…{before[-_HELD_CONTEXT:]}"
        details = parts.facts(f"held after “{before}”" if before else None, _entropies(explanation))
        return Text.assemble((f"step {len(held.tokens)}", "bold"), " ", details)

    def _notes(self, selected: int, width: int) -> list[Text]:
        branch = self.session.current
        if error := branch.explain_error or self._fetch.error:
            return self.remark(f"cannot explain this branch: {error}", width, parts.REMOVED)[:2]
        if self._held():
            return []
        token = branch.output.token_at(branch.step)
        found = branch.explanations.get(branch.step)
        terms = token.terms if selected == token.id else {}
        if found and found.candidates:
            own = branch.output.token_ids[: branch.step - 1]
            terms = next(
                (one.terms for one in found.candidates if (one.id, one.hypothesis_ids) == (selected, own)), terms
            )
        facts = [terms_line(terms)]
        if "resembles_text" in terms:
            facts.append(f"most like {terms['resembles_context']}[{terms['resembles_text']}]")
        notes = self.remark(inline(" · ".join(facts)), width, "")[:2] if any(facts) or token.terms else []
        if found and not found.reproduced:
            notes += self.remark(f"the replay differs: {'; '.join(found.differences)}", width, parts.REMOVED)[:2]
        elif found and found.differences and abs(found.token.logprob - token.logprob) >= 0.01:
            notes += self.remark(found.differences[0], width)[:2]  # The table shows the replay.
        return notes


async def take_token(session: Session, token_id: int) -> None:
    if token_id == session.current.output.token_at(session.current.step).id:
        raise DecodeError("that is the chosen token", "select another with ↑ and ↓", "press i to type text")
    await editing.force(session, [token_id])


def _context(output: Output) -> object:
    """The tokens before the output's last step."""
    return output.prompt_ids, output.token_ids[:-1]


def _entropies(explanation: Explanation | None) -> str | None:
    if explanation is None:
        return None
    raw, *stages = explanation.stages
    return _entropy_change(raw.entropy, stages[-1].entropy if stages else None)


def _entropy_change(raw: float, final: float | None) -> str:
    return f"entropy {raw:.2f}" + ("" if final is None or final == raw else f" → {abs(final):.2f}")
