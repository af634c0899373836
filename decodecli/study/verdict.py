"""The verdict: a sentence or two that say which cell is best, and whether its lead is significant."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from decodecli.study.intervals import Difference
from decodecli.study.metrics.catalog import declared_column, format_value, title
from decodecli.study.metrics.metric import Metric
from decodecli.study.names import short_names
from decodecli.study.report import ReportSettings, Row, Verdict, best_first
from decodecli.study.stats import CellStats

_MAX_NAMED = 3


def rank(rows: Sequence[Row], metric: Metric) -> dict[str, int]:
    """Each cell's rank, counted from 1. Values that differ only by rounding share a rank."""
    sign = 1 if metric.better == "lower" else -1
    places = {row.name: sign * round(row.metrics[metric.name].value, 9) for row in rows if metric.name in row.metrics}
    first_at: dict[float, int] = {}
    for at, place in enumerate(sorted(places.values()), 1):
        first_at.setdefault(place, at)
    return {name: first_at[place] for name, place in places.items()}


def give_verdict(
    rows: Sequence[Row], stats: Mapping[str, CellStats], metric: Metric | None, settings: ReportSettings
) -> Verdict:
    ranked = [row for row in best_first(list(rows)) if row.rank]
    if metric is None or not ranked:
        return Verdict("There is nothing to measure: every output failed.", [])
    names = short_names(row.name for row in rows)
    first = ranked[0]
    estimate = first.metrics[metric.name]
    what = title(metric.name)
    value = with_unit(metric, estimate.value)
    if len(ranked) == 1:
        interval = f"{format_value(metric.name, estimate.low)} to {format_value(metric.name, estimate.high)}"
        return Verdict(f"{names[first.name]} has {what} {value} ({interval}).", [])

    leaders = [row.name for row in ranked if row.rank == 1]
    if len(leaders) == len(ranked):
        return Verdict(f"No cell wins: all {len(ranked)} tie, with {what} {value}.", [])
    best = leaders if metric.better else []
    top = f"the {'lowest' if metric.better == 'lower' else 'highest'} {what}, {value}"
    if len(leaders) > 1:
        return Verdict(f"{_joined([names[name] for name in leaders])} tie for {top}.", best)

    second = ranked[1]
    rivals = [second, *(row for row in ranked[2:] if row.name == settings.baseline)]
    ours = stats[first.name]
    leads = [ours.differences(stats[row.name], [metric.name], settings.seed).get(metric.name) for row in rivals]
    sentences = [f"{names[first.name]} has {top}."]
    for row, lead in zip(rivals, leads, strict=True):
        sentences.append(_comparison(lead, metric, names[row.name], ours, stats[row.name]))
    return Verdict(" ".join(sentences), best, second.name, leads[0])


def with_unit(metric: Metric, value: float) -> str:
    return format_value(metric.name, value) + ("%" if _is_percentage(metric) else "")


def describe_gain(metric: Metric, gain: Difference) -> str:
    """A gain with its interval, as in `5.0 points (1.2 to 8.8)`."""
    unit = " points" if _is_percentage(metric) else ""
    low, high = (format_value(metric.name, end) for end in (gain.low, gain.high))
    return f"{format_value(metric.name, gain.value)}{unit} ({low} to {high})"


def _is_percentage(metric: Metric) -> bool:
    return metric.is_proportion or declared_column(metric.name).percent_of is not None


def as_gain(metric: Metric, difference: Difference) -> Difference:
    """The difference, signed so that positive is better."""
    if metric.better != "lower":
        return difference
    return replace(difference, value=-difference.value, low=-difference.high, high=-difference.low)


def _comparison(difference: Difference | None, metric: Metric, other: str, ours: CellStats, theirs: CellStats) -> str:
    if difference is None:
        return f"It shares no prompt with {other}, so they cannot be compared."
    lead = as_gain(metric, difference)
    subject = "Its lead"
    if ours.prompt_ids != theirs.prompt_ids:
        overlap = len(ours.prompt_ids & theirs.prompt_ids)
        shared = f"the {overlap:,} prompts" if overlap > 1 else "the one prompt"
        if lead.value <= 0:
            return f"But on {shared} that both have, it does not lead {other}."
        subject = f"On {shared} that both have, its lead"

    return f"{subject} over {other}, {describe_gain(metric, lead)}, {noise_clause(lead)}."


def noise_clause(lead: Difference) -> str:
    if not lead.within_noise:
        return "is beyond noise"
    if lead.more_prompts is None:
        return "is within noise"
    prompts = "prompt" if lead.more_prompts == 1 else "prompts"
    return f"is within noise: it would take about {roughly(lead.more_prompts)} more {prompts} to tell"


def roughly(count: int) -> str:
    """Round to two significant digits, since an estimated sample size is not precise."""
    return f"{round(count, min(2 - len(str(count)), 0)):,}"


def _joined(names: Sequence[str]) -> str:
    if len(names) > _MAX_NAMED:
        return f"{names[0]} and {len(names) - 1} other cells"
    return f"{', '.join(names[:-1])} and {names[-1]}"
