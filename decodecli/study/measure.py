"""Building a report from a collection of records."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import fmean

from decodecli.errors import DecodeError, InputError, Option, log, suggest
from decodecli.records.saved import listed
from decodecli.study.collection import Cell, Collection, Sample
from decodecli.study.metrics import catalog
from decodecli.study.metrics.accuracy import outputs_per_prompt
from decodecli.study.metrics.metric import Direction, Metric
from decodecli.study.metrics.overlap import OVERLAP_METRICS, choose_tokenizer
from decodecli.study.names import find_baseline, find_cell, settings_of, swept_keys
from decodecli.study.report import ALL, Group, Miss, Report, ReportSettings, Row, best_first, likelihood_metric
from decodecli.study.stats import CellStats
from decodecli.study.verdict import give_verdict, rank

MAX_GROUPS = 100
NO_VALUE = "(none)"


def resolve_settings(collection: Collection, settings: ReportSettings) -> ReportSettings:
    """Expand the names of cells, and refuse all that can be refused before the slow judging and measuring."""
    cells = collection.cells
    if settings.baseline is not None:
        settings = replace(settings, baseline=find_baseline(settings.baseline, cells))
    if settings.best is not None:
        settings = replace(settings, best=find_cell(settings.best, cells) or settings.best)
    for flag, typed in settings.named_metrics(cells):
        catalog.check_metric(flag, typed, graded=bool(collection.grader), recorded=collection.method_fields)
        if flag == "--best":
            catalog.check_direction(flag, typed)

    samples = collection.every_sample()
    if collection.grader and not any(sample.grade for sample in samples):
        fixes = "give the prompts a `reference`", "grade by field:NAME or command:CMD"
        raise InputError(f"--grade {collection.grader.name}: no record has a reference to compare with", *fixes)
    if collection.by is not None:
        groups = {sample.group for sample in samples} - {None}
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
        name = catalog.metric_name(typed, collection.method_fields)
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
    _warn_of_caveats(collection, contenders)

    # The first requested metric leads the report.
    requested = [catalog.metric_name(typed, collection.method_fields) for _, typed in settings.named_metrics(cells)]
    requested += ["accuracy"] if collection.grader else []
    wanted = requested if settings.metrics and ALL not in settings.metrics else None
    stats, available = cell_stats(collection, settings, wanted)
    swept = swept_keys(contenders)
    rows = {name: _row(cell, stats[name], swept, settings.seed) for name, cell in cells.items()}
    metrics = catalog.in_order(stats[name].metrics[metric] for name, row in rows.items() for metric in row.metrics)
    if missing := [name for name in requested if name not in metrics]:
        others = ", ".join(name for name in available if name not in missing)
        raise DecodeError(f"these records have no value for the metric {missing[0]}", f"choose from {others}")

    contending = [rows[cell.name] for cell in contenders]
    leading = _leading_metric(requested, metrics, contending)
    if leading:
        for name, place in rank(contending, leading).items():
            rows[name].rank = place
    _mark_pareto_front(contending, likelihood_metric(metrics))
    if settings.baseline is not None:
        _add_differences(rows, stats, settings.baseline, settings.seed)
    if collection.by is not None:
        shown = [name for name in metrics if name in requested or metrics[name] is leading]
        for cell in contenders:
            own = [metric for name, metric in stats[cell.name].metrics.items() if name in shown]
            rows[cell.name].by = _groups(cell, own, settings.seed)
    if settings.wrong:
        baseline = next((cell for cell in contenders if cell.name == settings.baseline), None)
        for cell in contenders:
            rows[cell.name].wrong = None if cell is baseline else _misses(cell, baseline)

    asked = []
    for typed in settings.metrics:
        asked += list(metrics) if typed == ALL else [catalog.metric_name(typed, collection.method_fields)]
    leads_by_default = not requested and leading is not None and leading.name == "diversity"
    return Report(
        verdict=give_verdict(contending, stats, leading, settings),
        metric=leading.name if leading else None,
        profiles=best_first(list(rows.values())) if settings.sort else list(rows.values()),
        better={name: metric.better for name, metric in metrics.items()},
        baseline=settings.baseline,
        seed=settings.seed,
        grade=collection.grader.name if collection.grader else None,
        tokenizer=choose_tokenizer(collection.every_reference(), settings.tokenize) if "bleu" in metrics else None,
        swept=swept,
        by=collection.by,
        winner=_winner(collection, contending, metrics, settings.best),
        asked=list(dict.fromkeys(asked)),
        by_trade_off=leads_by_default and any(row.best_trade_off for row in contending),
        collection=collection,
    )


def _warn_of_caveats(collection: Collection, cells: Sequence[Cell]) -> None:
    for name in filter(catalog.built_in_name, collection.method_fields):
        log.warning("the field %s is left out, because a built-in metric has that name; rename the field", name)
    if len({frozenset(cell.samples) for cell in cells}) > 1:
        log.warning("the cells have different prompts; each is measured on its own, and compared on those shared")
    if not collection.grader:
        return
    grades = [(key, sample.grade) for cell in cells for key, own in cell.samples.items() for sample in own.values()]
    if ungraded := list(dict.fromkeys(key for key, grade in grades if grade is None)):
        log.warning("outputs without a reference are not graded; their prompts are %s", listed(ungraded))
    unanswerable = list(dict.fromkeys(key for key, grade in grades if grade and not grade.expected))
    if unanswerable and collection.grader.extracts_answers:
        problem = f"the rule {collection.grader.name} finds no answer in some references"
        log.warning("%s, so no output can be right for the prompts %s", problem, listed(unanswerable))
    for cell in cells:
        if len(sizes := outputs_per_prompt(cell)) > 1:
            span = f"{min(sizes)} to {max(sizes)} outputs for each prompt"
            log.warning("%s has %s, so pass@k and votes go no further than %d", cell.name, span, min(sizes))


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
        settings={key: settings.get(key) for key in swept},
    )


def _add_differences(rows: Mapping[str, Row], stats: Mapping[str, CellStats], baseline: str, seed: int) -> None:
    for name, row in rows.items():
        if name == baseline:
            continue
        row.differences = stats[name].differences(stats[baseline], seed=seed)
        if not row.differences and stats[name].metrics.keys() & stats[baseline].metrics.keys():
            log.warning("%s shares no prompt id with %s, so it has no differences", name, baseline)


def _groups(cell: Cell, metrics: Sequence[Metric], seed: int) -> dict[str, Group]:
    """The cell's metrics for each value of the field that `--by` names."""
    groups: dict[str, dict[str, list[Sample]]] = defaultdict(lambda: defaultdict(list))
    for prompt_id, samples in cell.by_prompt().items():
        for sample in samples:
            groups[NO_VALUE if sample.group is None else sample.group][prompt_id].append(sample)
    return {value: Group(len(own), CellStats(own, metrics).estimates(seed)) for value, own in sorted(groups.items())}


def _misses(cell: Cell, baseline: Cell | None) -> list[Miss]:
    """The prompts that a cell got wrong. Against a baseline, the cell's losses and then its wins."""
    if baseline is None:
        return [ours for ours in _prompt_results(cell) if ours.score < 1]
    theirs = {result.id: result for result in _prompt_results(baseline)}
    found = [
        replace(ours, baseline_score=other.score, baseline_answer=other.answer)
        for ours in _prompt_results(cell)
        if (other := theirs.get(ours.id)) and not math.isclose(ours.score, other.score)
    ]
    return sorted(found, key=lambda miss: miss.score > theirs[miss.id].score)


def _prompt_results(cell: Cell) -> list[Miss]:
    """Each graded prompt's mean score, with its commonest wrong answer, or else its right answer."""
    results = []
    for prompt_id, own in cell.samples.items():
        if grades := [sample.grade for sample in own.values() if sample.grade]:
            first = next(sample for sample in own.values() if sample.grade)
            wrong = [grade for grade in grades if grade.score < 1]
            [(answer, _)] = Counter(grade.answer for grade in wrong or grades).most_common(1)
            references = list(grades[0].expected or first.references or ())
            results.append(Miss(prompt_id, fmean(grade.score for grade in grades), answer, references, first.prompt))
    return results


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
    metric = metrics.get(catalog.metric_name(best, collection.method_fields))
    ranks = rank(rows, metric) if metric else {}
    leaders = [name for name, place in ranks.items() if place == 1]
    if not metric or not leaders:
        raise DecodeError("the references cannot win", Option("give {} a profile's name or another metric", "best"))
    if len(leaders) == len(ranks) > 1:
        log.warning("there is no winner: all %d cells tie on %s", len(ranks), catalog.title(metric.name))
        return None
    if len(leaders) > 1:
        log.warning("%s is tied with %s, and wins by coming first", leaders[0], listed(leaders[1:]))
    return leaders[0]
