"""Two models' raw distributions at the cursor's step, side by side."""

from statistics import fmean

from rich.text import Text

from decodecli.explorer.panels.panel import StepList, bar_cell, bar_scale, fit_width, title_bar, token_cell
from decodecli.explorer.panels.step import take_token
from decodecli.jobs.model_pair import ModelPair, PairedStep
from decodecli.render import parts
from decodecli.render.safe import inline
from decodecli.study.names import short_model

_TOKEN = 17
_MAX_BAR_CELL = 48


class ModelsPanel(StepList[int]):
    """The items are token ids."""

    @property
    def _paired(self) -> PairedStep | None:
        branch = self.session.current
        return branch.paired[branch.step - 1] if branch.paired else None

    def items(self) -> list[int]:
        return [token.id for token in self._paired.tokens] if self._paired else []

    def first_selected(self) -> int | None:
        branch = self.session.current
        return branch.output.token_at(branch.step).id if branch.step else None

    async def enter(self) -> None:
        await take_token(self.session, self.selected())

    def draw(self, width: int, height: int) -> list[Text]:
        branch, paired = self.session.current, self._paired
        title = Text(f"step {branch.step}" if branch.step else "no token", "bold")
        if branch.pair_error:
            return [title_bar(title, width), *self.remark(f"cannot compare: {branch.pair_error}", width, parts.REMOVED)]
        if not (paired and branch.paired and self.session.pair):
            waiting = "the models are compared once the output is finished" if branch.request else "comparing…"
            return [title_bar(title, width), *self.remark(waiting if branch.paired is None else "", width)]

        title = Text.assemble(title, " ", parts.facts(f"KL {paired.kl:.3f}"))
        title.append(" the likeliest tokens differ" if paired.disagrees else "", parts.REMOVED)
        count = sum(step.disagrees for step in branch.paired)
        whole = parts.facts(
            f"mean KL {fmean(step.kl for step in branch.paired):.3f}", f"{count} of {len(branch.paired)} differ"
        )
        cell = min(max((width - _TOKEN) // 2, 8), _MAX_BAR_CELL)
        header = Text("  token".ljust(_TOKEN), "bold")
        for name in model_names(self.session.pair):
            header += fit_width(Text(inline(f" {name}")), cell - 1) + " "
        rows = [title_bar(title, width, whole), header]
        scale = bar_scale(max(paired.tokens[0].probabilities))
        selected = self.selected_index(self.items())
        for index in self.head_range(len(paired.tokens), selected, first_row=2, height=height - 2):
            token = paired.tokens[index]
            mark = "▸" if token.id == self.first_selected() else " "
            row = token_cell(token.text, token.id, mark, _TOKEN, self.selected_style if index == selected else "")
            for probability, likeliest, style in zip(
                token.probabilities, paired.likeliest, parts.BAND_STYLES[::2], strict=False
            ):
                bar = bar_cell(probability, scale, cell, style)
                bar.stylize("bold" if token.id == likeliest else "")
                row += bar
            rows.append(row)
        return rows


def model_names(pair: ModelPair) -> list[str]:
    short = list(map(short_model, pair.names))
    return short if short[0] != short[1] else list(pair.names)
