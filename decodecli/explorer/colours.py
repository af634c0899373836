"""What the colours of the text show: a score of each token, or the divergence between two models at its step."""

from bisect import bisect_left

from rich.text import Text

from decodecli.explorer.branch import Branch
from decodecli.render import parts
from decodecli.render.thought import Thought

_KL = "KL"
_KL_CEILINGS = (0.01, 0.05, 0.2, 1.0)  # The ceiling of each band but the last, in nats.
_KL_BAND_NAMES = [*(f"≤{ceiling:g}" for ceiling in _KL_CEILINGS), f">{_KL_CEILINGS[-1]:g} nats"]
_KL_STYLES = [style.removeprefix("underline ") for style in parts.BAND_STYLES]  # An underline marks a disagreement.
_DISAGREEMENT = "underlined: the likeliest tokens differ"
_SURPRISING = 3  # A token counts as a surprise from this band on.


class Colouring:
    def __init__(self, *, has_second_model: bool) -> None:
        self._scales = [*([_KL] if has_second_model else []), *parts.SCALES]
        self.scale = self._scales[0]

    def cycle(self) -> None:
        self.scale = self._scales[(self._scales.index(self.scale) + 1) % len(self._scales)]

    @property
    def surprise(self) -> str:
        """What counts as a surprise, in words."""
        names = _KL_BAND_NAMES if self.scale == _KL else parts.SCALES[self.scale].band_names
        return f"{self.scale} {' or '.join(names[_SURPRISING:])}"

    def is_surprising(self, branch: Branch, step: int) -> bool:
        if self.scale == _KL:
            return bool(branch.paired and bisect_left(_KL_CEILINGS, branch.paired[step - 1].kl) >= _SURPRISING)
        return (parts.SCALES[self.scale].band_of(branch.output.tokens[step - 1]) or 0) >= _SURPRISING

    def style(self, branch: Branch, step: int, thought: Thought) -> str:
        token = branch.output.tokens[step - 1]
        if self.scale != _KL:
            return parts.token_style(token, self.scale, in_thought=step <= thought.steps)
        if not branch.paired:
            return ""
        paired = branch.paired[step - 1]
        marks = {"underline": paired.disagrees, "italic": token.forced, "dim": step <= thought.steps}
        return " ".join([_KL_STYLES[bisect_left(_KL_CEILINGS, paired.kl)], *(mark for mark in marks if marks[mark])])

    def legend(self, *, has_colour: bool) -> Text:
        if self.scale == _KL:
            bands = Text(" ").join(map(Text, _KL_BAND_NAMES, _KL_STYLES))
            key = Text.assemble(("KL ", "dim"), bands, "  ") if has_colour else Text()
            return Text.assemble(key, (_DISAGREEMENT, "dim"))
        if has_colour:
            return parts.colour_key(self.scale)
        return parts.facts(f"underlined: {self.scale} {parts.SCALES[self.scale].band_names[-1]}")
