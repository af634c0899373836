"""The colour of a token, by its probability, its rank or the entropy at its step."""

import math
from bisect import bisect_left
from collections.abc import Callable
from typing import NamedTuple

from rich.console import Console
from rich.text import Text

from decodecli.records.output import Token

# They run from blue to orange, which colour-blind readers can tell apart. The underline survives NO_COLOR.
_STYLES = ("color(33)", "color(37)", "color(172)", "color(202)", "underline color(197)")

_PROBABILITIES = (0.5, 0.2, 0.05, 0.01)  # The floor of each band but the last.
_RANKS = (1, 3, 10, 100)  # The ceiling, likewise.
_ENTROPIES = (0.5, 1.5, 3.0, 4.5)


class Scale(NamedTuple):
    band_names: list[str]
    band_of: Callable[[Token], int]  # 0 for the least surprising.


def band(logprob: float) -> int:
    probability = math.exp(logprob)
    return len([floor for floor in _PROBABILITIES if probability < floor])


SCALES = {
    "probability": Scale(
        [*(f"≥{floor:.0%}" for floor in _PROBABILITIES), f"<{_PROBABILITIES[-1]:.0%}"],
        lambda token: band(token.logprob),
    ),
    "rank": Scale(
        [*(f"≤{ceiling}" for ceiling in _RANKS), f">{_RANKS[-1]}"],
        lambda token: bisect_left(_RANKS, token.rank),
    ),
    "entropy": Scale(
        [*(f"≤{ceiling:g}" for ceiling in _ENTROPIES), f">{_ENTROPIES[-1]:g} nats"],
        lambda token: bisect_left(_ENTROPIES, token.entropy),
    ),
}


def probability_style(logprob: float) -> str:
    return _STYLES[band(logprob)]


def token_style(token: Token, scale: str = "probability") -> str:
    style = _STYLES[SCALES[scale].band_of(token)]
    if token.forced:
        return f"{style} italic"
    return f"{style} bold" if token.terms.get("drafted") else style


def has_colour(console: Console) -> bool:
    return console.color_system is not None and not console.no_color


def legend(scale: str = "probability") -> Text:
    names = map(Text, SCALES[scale].band_names, _STYLES)
    return Text.assemble((f"{scale} ", "dim"), Text(" ").join(names))
