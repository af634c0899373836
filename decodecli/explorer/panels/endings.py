"""The likeliest ways in which the output could end, given its tokens before the cursor."""

from functools import partial

from rich.text import Text

from decodecli import Outcomes, Output
from decodecli.explorer import editing, inspecting
from decodecli.explorer.panels.panel import Fetch, StepList, fit_width, title_bar
from decodecli.explorer.session import Session
from decodecli.records.output import common_prefix_length
from decodecli.render import parts
from decodecli.render.outcomes_view import share
from decodecli.render.safe import inline

Ids = tuple[int, ...]

_DELAY_SECONDS = 0.1  # The search starts once the cursor has rested this long.
_SHARED_TOKENS = 3  # An ending shows this many of the tokens that it shares with a likelier one.
_CHANCE = 8
_REASON = 8


class EndingsPanel(StepList[Ids]):
    """The items are the token ids of whole outputs."""

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._fetch = Fetch[Outcomes](self)

    def redraw(self) -> None:
        if not self.display:
            self._fetch.cancel()
        super().redraw()

    def items(self) -> list[Ids]:
        found = self._found()
        return [tuple(one.output.token_ids) for one in found.outcomes] if found else []

    async def enter(self) -> None:
        await editing.follow(self.session, self.selected())

    def draw(self, width: int, height: int) -> list[Text]:
        branch = self.session.current
        title = Text(f"likeliest endings from step {branch.step}", "bold")
        if not (found := self._found()):
            remark = self.remark(self._fetch.error, width, parts.REMOVED) if self._fetch.error else []
            return [title_bar(title, width), *(remark or self.remark("searching…" if branch.step else "", width))]

        is_resampled = found.record.settings["strategy"] != branch.output.settings["strategy"]
        facts = parts.facts(
            "if sampled" if is_resampled else None, f"{_chance(sum(one.probability for one in found.outcomes))} in all"
        )
        rows = [title_bar(title + " " + facts, width)]
        outputs = [one.output for one in found.outcomes]
        selected = self.selected_index(self.items())
        for index in self.visible_range(len(outputs), selected, first_row=1, height=height - 1):
            outcome = found.outcomes[index]
            mark = "▸" if outcome.output.token_ids == branch.output.token_ids else " "
            chance = Text(
                f"{mark}{_chance(outcome.probability):>{_CHANCE - 1}}", self.selected_style if index == selected else ""
            )
            text = fit_width(_abridged(outputs[: index + 1], branch.step), width - _CHANCE - _REASON - 1)
            reason = "cut off" if outcome.finish_reason in ("length", "context") else outcome.finish_reason
            rows.append(Text.assemble(chance, " ", text, (reason.rjust(_REASON), "dim")))
        if not outputs:
            return [*rows, *self.remark("the search finished no output", width)]
        return [*rows, Text(), *self.remark(_text(outputs[selected], branch.step - 1), width, "")]

    def _found(self) -> Outcomes | None:
        branch = self.session.current
        if not branch.step:
            self._fetch.cancel()
            return None
        search = partial(inspecting.endings, self.session, branch.output, branch.step)
        return self._fetch.get((branch, branch.output.token_ids[: branch.step - 1]), search, _DELAY_SECONDS)


def _abridged(outputs: list[Output], step: int) -> Text:
    """The last output's text from `step` on, without most of the start that it shares with another."""
    *others, own = outputs
    shared = max((common_prefix_length(own.token_ids, other.token_ids) for other in others), default=step - 1)
    start = max(shared - _SHARED_TOKENS, step - 1)
    return Text.assemble(("…" * (start >= step) + _text(own, start, shared), "dim"), _text(own, shared))


def _text(output: Output, start: int, stop: int | None = None) -> str:
    return inline("".join(map(parts.display_text, output.tokens[start:stop])).replace("\n", "↵"))


def _chance(probability: float) -> str:
    """Long endings are all unlikely, and a percentage would not tell them apart."""
    return f"{probability:.0e}" if 0 < probability < 1e-4 else share(probability)
