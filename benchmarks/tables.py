"""Summarises the measurements of several rounds, and prints them as Markdown tables."""

from collections.abc import Iterable, Sequence
from itertools import chain
from statistics import median

from benchmarks.engines import Measures


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    for row in chain([header, ["---"] * len(header)], rows):
        print(f"| {' | '.join(row)} |", flush=True)
    print(flush=True)


def median_of(rounds: Sequence[Measures], measure: str = "seconds") -> float:
    return float(median(one[measure] for one in rounds))


def ratio(theirs: Sequence[Measures], ours: Sequence[Measures], measure: str = "seconds") -> float:
    """The median of each round's ratio. A round's two runs are moments apart, so the machine's drift cancels out."""
    return float(median(a[measure] / b[measure] for a, b in zip(theirs, ours, strict=True)))


def time_and_ratio(theirs: Sequence[Measures] | None, ours: Sequence[Measures]) -> str:
    return f"{median_of(theirs):.2f} s ({ratio(theirs, ours):.2f}x)" if theirs else ""
