"""Numbers and short facts, as people read them."""

import math

from rich.text import Text

from decodecli.render.safe import inline


def percent(logprob: float) -> str:
    """It has enough digits never to read as zero."""
    value = 100 * math.exp(logprob)
    if value >= 0.095:
        return f"{value:.1f}%"
    if value >= 0.0095:
        return f"{value:.2f}%"
    return "<0.01%"


def number(value: float | None, digits: int = 2) -> str:
    if value is None:
        return ""
    if isinstance(value, int):
        return str(value)
    if abs(value) < 1e6:
        return f"{value:z.{digits}f}"
    return f"{value:z.{digits}e}"


def seconds(value: float) -> str:
    if value < 1:
        return f"{value * 1000:.0f} ms"
    return f"{value:.2f} s"


def counted(count: int, noun: str) -> str:
    if count == 1:
        return f"1 {noun}"
    ending = "es" if noun.endswith("s") else "s"
    return f"{count:,} {noun}{ending}"


def facts(*items: str | None) -> Text:
    """One dim line of the items that are not empty."""
    return Text(inline(" · ".join(filter(None, items))), "dim")
