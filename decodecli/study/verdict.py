"""The verdict: a few sentences that say which cell is best, how it differs, and whether its lead is significant."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache

from decodecli.study.caveats import constant_answer
from decodecli.study.cells import Cell
from decodecli.study.differences import reaching_zero
from decodecli.study.intervals import LEVEL, Difference, Estimate
from decodecli.study.metrics.catalog import declared_column, format_value, noun_and_unit
from decodecli.study.metrics.metric import Metric
from decodecli.study.report import Row, Verdict, best_first
from decodecli.study.settings import contrast, unnamed_keys
from decodecli.study.stats import CellStats

NO_WINNER = "No cell is called best"

_MAX_NAMED = 3
_SHORT_NAME = 20  # A longer name is not repeated.
_ONE_PROMPT = "That interval holds for this one prompt only."


def rank(rows: Sequence[Row], metric: Metric) -> dict[str, int]:
    """Each cell's rank, counted from 1. Values that differ only by rounding share a rank."""
    sign = 1 if metric.better == "lower" else -1
    places = {row.name: sign * round(row.metrics[metric.name].value, 9) for row in rows if metric.name in row.metrics}
    first_at: dict[float, int] = {}
    for at, place in enumerate(sorted(places.values()), 1):
        first_at.setdefault(place, at)
    return {name: first_at[place] for name, place in places.items()}


def without_a_winner(rows: Sequence[Row], names: Mapping[str, str], metric: Metric, *, has_references: bool) -> Verdict:
    """The verdict on cells that nothing ranks by quality. It gives only the range of the leading metric."""
    values = {names[row.name]: row.metrics[metric.name].value for row in rows if metric.name in row.metrics}
    low, high = (pick(values, key=values.__getitem__) for pick in (min, max))
    least, most = (with_unit(metric, values[name]) for name in (low, high))
    extent = f"is {least} in all of them" if least == most else f"runs from {least} for {low} to {most} for {high}"
    lacking = "a metric to rank by" if has_references else "a grade or a reference"
    return Verdict(f"{NO_WINNER} without {lacking}. Their {noun_and_unit(metric.name)[0]} {extent}.", [])


def give_verdict(
    rows: Sequence[Row],
    names: Mapping[str, str],
    cells: Mapping[str, Cell],
    stats: Mapping[str, CellStats],
    metric: Metric | None,
    baseline: str | None,
    level: float,
) -> Verdict:
    """`level` is the confidence level of one comparison in this metric, after the report's correction."""
    ranked = [row.name for row in best_first(list(rows)) if row.rank]
    if metric is None or not ranked:
        return Verdict("There is nothing to measure: every output failed.", [])
    leaders = [row.name for row in rows if row.rank == 1]
    first = ranked[0]
    estimate = next(row.metrics[metric.name] for row in rows if row.name == first)
    what = noun_and_unit(metric.name)[0]
    value = with_unit(metric, estimate.value)
    same_answer = same_answer_sentence([cells[name] for name in leaders])
    if len(ranked) == 1:
        scope = _ONE_PROMPT if len(stats[first].prompt_ids) == 1 and estimate.has_interval else ""
        result = f"{names[first]} has {what} {value}{_interval(metric, estimate)}."
        return Verdict(sentences(result, scope, same_answer), [])

    best = leaders if metric.better and len(leaders) < len(ranked) else []
    top = f"the {'lowest' if metric.better == 'lower' else 'highest'} {what}, {value}"
    if len(leaders) > 1:
        tie = f"{_joined([names[name] for name in leaders])} tie for {top}."
        if len(leaders) == len(ranked):
            tie = f"No cell wins: {all_of(len(ranked))} tie, with {what} {value}."
        keys = unnamed_keys([cells[name] for name in leaders])
        return Verdict(sentences(tie, same_answer, f"They differ in {_and(keys)}." if keys else ""), best)

    @cache
    def lead_over(name: str) -> Difference | None:
        # The leader must beat the baseline at the corrected level, so its other leads add no false claim of their own.
        is_gated = baseline in ranked[1:] and name != baseline and lead_over(baseline)
        return stats[first].difference(stats[name], metric.name, LEVEL if is_gated else level)

    # The leader was picked after seeing the data. Its lead counts only if it beats every other cell in a two-sided
    # test, and that rule needs no further correction for the number of cells (Gutmann and Maymin, 1987; Sood, 2025).
    runner_up = ranked[1]
    unbeaten = (name for name in ranked[1:] if (lead := lead_over(name)) and not _is_real_gain(metric, lead))
    rival = next(unbeaten, runner_up)
    rivals = [rival, *([baseline] if baseline in ranked[1:] and baseline != rival else [])]
    roles = {runner_up: "the runner-up", baseline: "the baseline"}
    briefly = {name: roles.get(name, names[name]) if len(names[name]) > _SHORT_NAME else names[name] for name in rivals}
    said = [f"{names[first]} has {top}.", same_answer]
    said.append(contrast_sentences(cells[first], {briefly[name]: cells[name] for name in rivals}))
    said.append(_comparison(lead_over(rival), metric, names[rival], stats[first], stats[rival]))
    for name in rivals[1:]:
        lead = lead_over(name)
        lead = lead and replace(lead, more_prompts=None)  # The table gives this number, so the verdict can stay short.
        said.append(_comparison(lead, metric, briefly[name], stats[first], stats[name]))
    lead = lead_over(runner_up)
    if lead and rival != runner_up:
        lead = Difference(**vars(reaching_zero(lead)), within_noise=True, more_prompts=None)
    return Verdict(sentences(*said), best, runner_up, lead)


def sentences(*parts: str) -> str:
    return " ".join(filter(None, parts))


def all_of(count: int) -> str:
    return "both" if count == 2 else f"all {count:,}"


def contrast_sentences(cell: Cell, others: Mapping[str, Cell]) -> str:
    """The settings in which a cell differs from some others, by name. Those that the names show are left out."""
    alike: dict[str, list[str]] = {}
    for name, other in others.items():
        if phrases := contrast(cell, other):
            alike.setdefault(_and(phrases), []).append(name)
    return sentences(*(f"It differs from {_and(names)} in {phrases}." for phrases, names in alike.items()))


def same_answer_sentence(cells: Sequence[Cell]) -> str:
    """A warning if the cells give one answer to every prompt, since their score then says nothing of their merit."""
    answers = set(map(constant_answer, cells))
    if len(answers) > 1 or None in answers:
        return ""
    return f"Every answer that {'it gives' if len(cells) == 1 else 'they give'} is the same: {answers.pop()}."


def with_unit(metric: Metric, value: float) -> str:
    text = format_value(metric.name, value)
    return f"{text}%" if _is_percentage(metric) else sentences(text, noun_and_unit(metric.name)[1])


def describe_gain(metric: Metric, gain: Difference) -> str:
    """A gain with its interval, as in `5.0 points (1.2 to 8.8)`."""
    unit = "points" if _is_percentage(metric) else noun_and_unit(metric.name)[1]
    return sentences(format_value(metric.name, gain.value), unit) + _interval(metric, gain)


def _interval(metric: Metric, estimate: Estimate) -> str:
    low, high = (format_value(metric.name, end) for end in (estimate.low, estimate.high))
    return f" ({low} to {high})" if estimate.has_interval else ""


def _is_real_gain(metric: Metric, difference: Difference) -> bool:
    return not difference.within_noise and as_gain(metric, difference).value > 0


def _is_percentage(metric: Metric) -> bool:
    return metric.is_proportion or metric.name == "macro_f1" or declared_column(metric.name).percent_of is not None


def as_gain(metric: Metric, difference: Difference) -> Difference:
    """The difference, signed so that positive is better."""
    if metric.better != "lower":
        return difference
    return replace(difference, value=-difference.value, low=-difference.high, high=-difference.low)


def _comparison(difference: Difference | None, metric: Metric, other: str, ours: CellStats, theirs: CellStats) -> str:
    if difference is None:
        return f"It shares no prompt with {other}, so they cannot be compared."
    lead = as_gain(metric, difference)
    shared = len(ours.prompt_ids & theirs.prompt_ids)
    prompts = f"the {shared:,} prompts" if shared > 1 else "the one prompt"
    if lead.value <= 0:  # A cell can lack a prompt, or have only failed outputs for it.
        return f"But on the prompts where both have a value, it does not lead {other}."
    subject = "Its lead"
    if ours.prompt_ids != theirs.prompt_ids:
        subject = f"On {prompts} that both have, its lead"
    elif shared == 1:
        subject = "For this one prompt only, its lead"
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
    return _and(names)


def _and(items: Sequence[str]) -> str:
    return items[0] if len(items) == 1 else f"{', '.join(items[:-1])} and {items[-1]}"
