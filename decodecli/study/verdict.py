"""Which cell is best, and whether that is more than luck, in a sentence or two."""

from collections.abc import Mapping, Sequence

from decodecli.study.counts import Counts
from decodecli.study.intervals import Difference
from decodecli.study.metrics.catalog import figure, title
from decodecli.study.metrics.metric import Metric
from decodecli.study.names import short_names
from decodecli.study.report import Row, Verdict, best_first

_MOST_NAMED = 3


def rank(rows: Sequence[Row], metric: Metric) -> dict[str, int]:
    """By name, from 1. Values that differ only by rounding share a rank."""
    sign = 1 if metric.better == "lower" else -1
    places = {row.name: sign * round(row.metrics[metric.name].value, 9) for row in rows if metric.name in row.metrics}
    first_at: dict[float, int] = {}
    for at, place in enumerate(sorted(places.values()), 1):
        first_at.setdefault(place, at)
    return {name: first_at[place] for name, place in places.items()}


def give_verdict(rows: Sequence[Row], counts: Mapping[str, Counts], metric: Metric | None, seed: int) -> Verdict:
    ranked = [row for row in best_first(list(rows)) if row.rank]
    if metric is None or not ranked:
        return Verdict("There is nothing to measure: every output failed.", [])
    names = short_names(row.name for row in rows)
    first = ranked[0]
    estimate = first.metrics[metric.name]
    what = title(metric.name)
    value = figure(metric.name, estimate.value) + ("%" if metric.is_proportion else "")
    if len(ranked) == 1:
        interval = f"{figure(metric.name, estimate.low)} to {figure(metric.name, estimate.high)}"
        return Verdict(f"{names[first.name]} has {what} {value} ({interval}).", [])

    leaders = [row.name for row in ranked if row.rank == 1]
    if len(leaders) == len(ranked):
        return Verdict(f"No cell wins: all {len(ranked)} tie, with {what} {value}.", [])
    best = leaders if metric.better else []
    top = f"the {'lowest' if metric.better == 'lower' else 'highest'} {what}, {value}"
    if len(leaders) > 1:
        return Verdict(f"{_joined([names[name] for name in leaders])} tie for {top}.", best)

    second = ranked[1]
    lead = counts[first.name].differences(counts[second.name], [metric.name], seed).get(metric.name)
    if lead is None:
        comparison = f"It shares no prompt with {names[second.name]}, so they cannot be compared."
    else:
        ours, theirs = (counts[row.name].prompt_ids for row in (first, second))
        comparison = _comparison(lead, metric, names[second.name], None if ours == theirs else len(ours & theirs))
    return Verdict(f"{names[first.name]} has {top}. {comparison}", best, second.name, lead)


def _comparison(lead: Difference, metric: Metric, other: str, overlap: int | None) -> str:
    """`overlap` is how many prompts the two share, if that is not all of them."""
    sign = -1 if metric.better == "lower" else 1
    subject = "Its lead"
    if overlap is not None:
        shared = f"the {overlap:,} prompts" if overlap > 1 else "the one prompt"
        if sign * lead.value <= 0:
            return f"But on {shared} that both have, it does not lead {other}."
        subject = f"On {shared} that both have, its lead"

    low, high = (figure(metric.name, end) for end in sorted([sign * lead.low, sign * lead.high]))
    size = figure(metric.name, sign * lead.value) + (" points" if metric.is_proportion else "")
    claim = f"{subject} over {other}, {size} ({low} to {high}),"
    if not lead.within_noise:
        return f"{claim} is beyond noise."
    if lead.more_prompts is None:
        return f"{claim} is within noise."
    return f"{claim} is within noise: it would take about {roughly(lead.more_prompts)} more prompts to tell."


def roughly(count: int) -> str:
    """To two digits, which is more than such an estimate knows."""
    return f"{round(count, min(2 - len(str(count)), 0)):,}"


def _joined(names: Sequence[str]) -> str:
    if len(names) > _MOST_NAMED:
        return f"{names[0]} and {len(names) - 1} other cells"
    return f"{', '.join(names[:-1])} and {names[-1]}"
