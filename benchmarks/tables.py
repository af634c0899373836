"""Rounds of measures to Markdown."""

from collections.abc import Iterable, Sequence
from itertools import chain
from statistics import median

from benchmarks.engines import Measures


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    for row in chain([header, ["---"] * len(header)], rows):
        print(f"| {' | '.join(row)} |", flush=True)
    print(flush=True)


def middle(rounds: Sequence[Measures], measure: str = "seconds") -> float:
    return float(median(one[measure] for one in rounds))


def ratio(theirs: Sequence[Measures], ours: Sequence[Measures], measure: str = "seconds") -> float:
    """The median over rounds, each of which compares runs made moments apart."""
    return float(median(a[measure] / b[measure] for a, b in zip(theirs, ours, strict=True)))


def against(theirs: Sequence[Measures] | None, ours: Sequence[Measures]) -> str:
    return f"{middle(theirs):.2f} s ({ratio(theirs, ours):.2f}x)" if theirs else ""
