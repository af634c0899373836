"""The colour of a probability."""

import math
from typing import NamedTuple

from rich.console import Console
from rich.text import Text


class _Band(NamedTuple):
    floor: float
    name: str
    style: str


# They run from blue to orange, which colour-blind readers can tell apart. The underline survives NO_COLOR.
_BANDS = (
    _Band(0.5, "≥50%", "color(33)"),
    _Band(0.2, "≥20%", "color(37)"),
    _Band(0.05, "≥5%", "color(178)"),
    _Band(0.01, "≥1%", "color(208)"),
    _Band(0.0, "<1%", "underline color(197)"),
)

BAND_NAMES = [one.name for one in _BANDS]


def band(logprob: float) -> int:
    """0 for the likeliest band."""
    probability = math.exp(logprob)
    return len([one for one in _BANDS if probability < one.floor])


def probability_style(logprob: float) -> str:
    return _BANDS[band(logprob)].style


def has_colour(console: Console) -> bool:
    return console.color_system is not None and not console.no_color


def legend() -> Text:
    names = (Text(one.name, one.style) for one in _BANDS)
    return Text.assemble(("probability ", "dim"), Text(" ").join(names))
