"""Building a report from a collection of records."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

from decodecli.errors import DecodeError, Option, log, suggest
from decodecli.records.saved import listed
from decodecli.study.caveats import refuse_given_texts, warn_of_caveats
from decodecli.study.cells import Cell
from decodecli.study.collection import Collection
from decodecli.study.confusion import label_report
from decodecli.study.differences import Levels
from decodecli.study.intervals import UNKNOWN, Estimate, mean_of
from decodecli.study.metrics import catalog
from decodecli.study.metrics.metric import Direction, Metric
from decodecli.study.metrics.overlap import OVERLAP_METRICS, choose_tokenizer
from decodecli.study.mistakes import count_doubtful, misses
from decodecli.study.names import find_baseline, find_cell, shown_names
from decodecli.study.report import ALL, Group, Report, ReportSettings, Row, best_first, likelihood_metric
from decodecli.study.settings import settings_of, swept_keys
from decodecli.study.stats import CellStats
from decodecli.study.traffic import count_traffic, traffic_verdict
from decodecli.study.verdict import all_of, give_verdict, rank, without_a_winner

MAX_GROUPS = 100
NO_VALUE = "(none)"


def resolve_settings(collection: Collection, settings: ReportSettings) -> ReportSettings:
    """Expand the names of cells, and refuse all that can be refused before the slow judging and measuring."""
    cells = collection.cells
    names = [name for name in collection.names if name in cells]
    graded = bool(collection.grader)
    if settings.baseline is not None:
        settings = replace(settings, baseline=find_baseline(settings.baseline, names))
    if settings.best is not None:
        settings = replace(settings, best=find_cell(settings.best, names) or settings.best)
    for flag, typed in (*settings.named_metrics(cells), *settings.axes):
        catalog.check_metric(
            flag, typed, graded=graded, recorded=collection.method_fields, scores=collection.score_names
        )
        if flag == "--best":
            catalog.check_direction(flag, typed, collection.recorded)
        if catalog.metric_name(typed) in OVERLAP_METRICS:
            refuse_given_texts(collection, f"{flag} {typed}")

    if collection.by is not None:
        groups = {sample.group for sample in collection.every_sample()} - {None}
        if not groups:
            fix = suggest(collection.by, collection.field_names) or f"they have {listed(collection.field_names)}"
            raise DecodeError(f"--by: no record has the field {collection.by!r}", fix)
        if len(groups) > MAX_GROUPS:
            fix = f"choose a field with up to {MAX_GROUPS}"
            raise DecodeError(f"--by {collection.by} has {len(groups):,} values", fix)
    return settings


def cell_stats(
    collection: Collection, settings: ReportSettings, wanted: Sequence[str] | None
) -> tuple[dict[str, CellStats], dict[str, Metric]]:
    """Each cell's statistics for the `wanted` metrics, or for all of them; and the metrics that were available."""
    directions: dict[str, Direction] = {}
    for flag, typed in settings.named_metrics(collection.cells):
        name = catalog.metric_name(typed, collection.recorded)
        if (better := catalog.split_direction(typed)[1]) and directions.setdefault(name, better) != better:
            raise DecodeError(f"{flag} {typed}: the opposite direction is also given", "keep one")

    needs_overlap = wanted is None or any(name in OVERLAP_METRICS for name in wanted)
    available = catalog.available_metrics(collection, settings.seed, settings.tokenize if needs_overlap else None)
    stats = {}
    for name, cell in collection.cells.items():
        metrics = [one for one in available[name] if wanted is None or one.name in wanted]
        stats[name] = CellStats(
            cell.by_prompt(), [replace(one, better=directions.get(one.name, one.better)) for one in metrics]
        )
    return stats, catalog.in_order(metric for own in available.values() for metric in own)


def measure(collection: Collection, settings: ReportSettings) -> Report:
    """`settings` come from `resolve_settings`."""
    cells = collection.cells
    contenders = [cell for cell in cells.values() if cell is not collection.reference_cell]
    is_a_log = collection.is_a_log and not (collection.grader or settings.sort or settings.best or settings.baseline)
    warn_of_caveats(collection, contenders, are_compared=not is_a_log)

    # The first requested metric leads the report.
    requested = [catalog.metric_name(typed, collection.recorded) for _, typed in settings.named_metrics(cells)]
    requested += ["accuracy"] if collection.grader else []
    axes = [catalog.metric_name(typed, collection.recorded) for _, typed in settings.axes]
    wanted = [*requested, *axes] if settings.metrics and ALL not in settings.metrics else None
    stats, available = cell_stats(collection, settings, wanted)
    swept = swept_keys(contenders)
    rows = {name: _row(cell, stats[name], swept, settings.seed) for name, cell in cells.items()}
    metrics = catalog.in_order(stats[name].metrics[metric] for name, row in rows.items() for metric in row.metrics)
    if missing := [name for name in (*requested, *axes) if name not in metrics]:
        others = ", ".join(name for name in available if name not in missing)
        raise DecodeError(f"these records have no value for the metric {missing[0]}", f"choose from {others}")

    contending = [rows[cell.name] for cell in contenders]
    is_scored = any(sample.is_scored for sample in collection.every_sample())
    implied = ["latency"] if is_a_log else ["mean_logprob"] if is_scored else []
    leading = _leading_metric([*requested, *implied], metrics, contending)
    if is_a_log:
        for row in contending:
            row.traffic = count_traffic(cells[row.name].every_sample())
    else:
        for name, place in (rank(contending, leading) if leading else {}).items():
            rows[name].rank = place
        _mark_pareto_front(contending, likelihood_metric(metrics))
    compared = _baseline_comparisons(rows, settings.baseline)
    levels = _levels(compared, contending, leading, settings.baseline)
    for name, metric in compared:
        if difference := stats[name].difference(stats[str(settings.baseline)], metric, levels.of(metric)):
            rows[name].differences[metric] = difference
    for name in dict.fromkeys(name for name, _ in compared if not rows[name].differences):
        log.warning("%s shares no prompt id with %s, so it has no differences", name, settings.baseline)
    if collection.by is not None:
        shown = [name for name in metrics if name in requested or metrics[name] is leading]
        for cell in contenders:
            own = [metric for name, metric in stats[cell.name].metrics.items() if name in shown]
            rows[cell.name].by = _groups(cell, own, settings.seed)
        _add_means_over_groups(contending, shown)
    for cell in contenders if collection.grader else ():
        rows[cell.name].counts = count_doubtful(cell)
        rows[cell.name].labels = label_report(cell)
    if settings.wrong:
        baseline = next((cell for cell in contenders if cell.name == settings.baseline), None)
        for cell in contenders:
            rows[cell.name].wrong = None if cell is baseline else misses(cell, baseline)

    asked = []
    for typed in settings.metrics:
        asked += list(metrics) if typed == ALL else [catalog.metric_name(typed, collection.recorded)]
    # No metric of the text alone says which text is good: diversity would reward noise, and likelihood loops.
    is_undecided = not (requested or implied) and leading is not None and leading.name not in OVERLAP_METRICS
    traffic = count_traffic(collection.every_sample()) if is_a_log else None
    names = shown_names(collection.names)
    if traffic:
        verdict = traffic_verdict(traffic)
    elif leading and is_undecided and sum(row.rank is not None for row in contending) > 1:
        verdict = without_a_winner(contending, names, leading, has_references=bool(collection.references))
    else:
        verdict = give_verdict(contending, names, cells, stats, leading, settings.baseline, levels.leading)
    return Report(
        verdict=verdict,
        traffic=traffic,
        metric=leading.name if leading else None,
        profiles=best_first(list(rows.values())) if settings.sort else list(rows.values()),
        better={name: metric.better for name, metric in metrics.items()},
        baseline=settings.baseline,
        seed=settings.seed,
        comparisons=levels.comparisons,
        grade=collection.grader.name if collection.grader else None,
        tokenizer=choose_tokenizer(collection.every_reference(), settings.tokenize) if "bleu" in metrics else None,
        swept=swept,
        by=collection.by,
        winner=_winner(collection, contending, metrics, settings.best),
        asked=list(dict.fromkeys(asked)),
        axes=axes,
        by_trade_off=is_undecided and any(row.best_trade_off for row in contending),
        collection=collection,
    )


def _leading_metric(requested: Sequence[str], metrics: Mapping[str, Metric], rows: Sequence[Row]) -> Metric | None:
    """The metric that ranks the cells. A judge implies open-ended text, for which overlap says little."""
    overlap = () if "coherence" in metrics else ("chrf", "exact_match")
    for name in (*requested, *overlap, "diversity", "mean_logprob", "words"):
        if any(name in row.metrics for row in rows):
            return metrics[name]
    return None


def _row(cell: Cell, stats: CellStats, swept: Sequence[str], seed: int) -> Row:
    samples = cell.every_sample()
    settings = settings_of(cell)
    return Row(
        name=cell.name,
        prompts=len(cell.samples),
        outputs=len(samples),
        finish_reasons=dict(Counter(sample.finish_reason for sample in samples if sample.finish_reason)),
        metrics=stats.estimates(seed),
        model=cell.model,
        prior=cell.prior,
        settings={key: settings.get(key) for key in swept},
    )


def _baseline_comparisons(rows: Mapping[str, Row], baseline: str | None) -> list[tuple[str, str]]:
    """Each cell and metric that can be compared with the baseline."""
    if baseline is None:
        return []
    others = [row for row in rows.values() if row.name != baseline]
    return [(row.name, metric) for row in others for metric in row.metrics if metric in rows[baseline].metrics]


def _levels(
    compared: Sequence[tuple[str, str]], contending: Sequence[Row], leading: Metric | None, baseline: str | None
) -> Levels:
    """If the baseline is a ranked cell, the leader must beat it too, so the verdict needs no comparison of its own."""
    name = leading.name if leading else None
    ranked = [row.name for row in contending if row.rank]
    verdicts = len(ranked) > 1 and baseline not in ranked
    in_leading = sum(metric == name for _, metric in compared)
    return Levels(name, in_leading + verdicts, len(compared) - in_leading)


def _groups(cell: Cell, metrics: Sequence[Metric], seed: int) -> dict[str, Group]:
    """The cell's metrics for each value of the field that `--by` names."""
    groups = {NO_VALUE if value is None else value: part.by_prompt() for value, part in cell.by_group().items()}
    return {value: Group(len(own), CellStats(own, metrics).estimates(seed)) for value, own in sorted(groups.items())}


def _add_means_over_groups(rows: Sequence[Row], metrics: Sequence[str]) -> None:
    """Give each cell the metrics' means over the values of `--by`, unless it lacks a value that another cell has."""
    for name in metrics:
        values = {value for row in rows for value, group in row.by.items() if name in group.metrics}
        for row in rows:
            own = [group.metrics[name] for group in row.by.values() if name in group.metrics]
            if len(own) == len(values) > 1:
                mean = mean_of(own)
                if sum(group.prompts for group in row.by.values()) > row.prompts:  # The groups share prompts.
                    mean = Estimate(mean.value, *UNKNOWN)
                row.by_mean = (row.by_mean or {}) | {name: mean}


def _mark_pareto_front(rows: Sequence[Row], likelihood: str) -> None:
    def point(row: Row) -> tuple[float, float]:
        return row.metrics[likelihood].value, row.metrics["diversity"].value

    measured = [row for row in rows if likelihood in row.metrics and "diversity" in row.metrics]
    last_on_front = (math.inf, -math.inf)
    for row in sorted(measured, key=point, reverse=True):
        if point(row)[1] > last_on_front[1] or point(row) == last_on_front:
            row.best_trade_off = True
            last_on_front = point(row)


def _winner(collection: Collection, rows: Sequence[Row], metrics: Mapping[str, Metric], best: str | None) -> str | None:
    """`best` is the name of a metric or of a cell."""
    if best is None or any(row.name == best for row in rows):
        return best
    metric = metrics.get(catalog.metric_name(best, collection.recorded))
    ranks = rank(rows, metric) if metric else {}
    leaders = [name for name, place in ranks.items() if place == 1]
    if not metric or not leaders:
        raise DecodeError("the references cannot win", Option("give {} a profile's name or another metric", "best"))
    if len(leaders) == len(ranks) > 1:
        log.warning("there is no winner: %s cells tie on %s", all_of(len(ranks)), catalog.noun_and_unit(metric.name)[0])
        return None
    if len(leaders) > 1:
        log.warning("%s is tied with %s, and wins by coming first", leaders[0], listed(leaders[1:]))
    return leaders[0]
