"""From a collection of records to a report."""

import logging
import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from decodecli.errors import DecodeError, suggest
from decodecli.records.saved import listed
from decodecli.study import misses
from decodecli.study.choices import ALL, Choices
from decodecli.study.collection import Cell, Collection, Sample
from decodecli.study.counts import Counts
from decodecli.study.metrics.accuracy import outputs_per_prompt
from decodecli.study.metrics.catalog import GRADED, Catalog, in_order, metric_name, title
from decodecli.study.metrics.metric import Metric
from decodecli.study.names import baseline_among, settings_of, swept_keys, whole_name
from decodecli.study.report import Part, Report, Row, best_first, likelihood_among
from decodecli.study.verdict import give_verdict, rank

log = logging.getLogger("decodecli")

MOST_PARTS = 100
NO_VALUE = "(none)"


def measure(collection: Collection, choices: Choices) -> Report:
    """`choices` have been through `checked`."""
    cells = collection.cells
    contenders = [cell for cell in cells.values() if cell is not collection.reference_cell]
    _note_what_limits_the_verdict(collection, contenders)

    chosen = _chosen(collection, choices)
    wanted = set(chosen.values()) if choices.metrics and ALL not in choices.metrics else None
    catalog = Catalog(collection, choices.seed, choices.tokenize, wanted)
    offered = {name: catalog.metrics_of(cell) for name, cell in cells.items()}
    counts = {
        name: Counts(cell.by_prompt(), [one for one in offered[name] if wanted is None or one.name in wanted])
        for name, cell in cells.items()
    }
    swept = swept_keys(contenders)
    rows = {name: _row(cell, counts[name], swept, choices.seed) for name, cell in cells.items()}
    metrics = in_order(counts[name].metrics[metric] for name, row in rows.items() for metric in row.metrics)
    _check_metrics(chosen, metrics, [one for own in offered.values() for one in own])

    contending = [rows[cell.name] for cell in contenders]
    leading = _leading(chosen, metrics, contending)
    if leading:
        for name, place in rank(contending, leading).items():
            rows[name].rank = place
    _mark_trade_offs(contending, likelihood_among(metrics))
    if choices.baseline is not None:
        _add_differences(rows, counts, choices.baseline, choices.seed)
    if collection.by is not None:
        shown = [name for name in metrics if name in chosen.values() or metrics[name] is leading]
        for cell in contenders:
            own = [metric for name, metric in counts[cell.name].metrics.items() if name in shown]
            rows[cell.name].by = _parts(cell, own, choices.seed)
    if choices.wrong:
        _add_misses(rows, collection, contenders, choices.baseline)

    asked = [name for typed in choices.metrics for name in (metrics if typed == ALL else [metric_name(typed)])]
    unguided = not chosen and leading is not None and leading.name == "diversity"
    return Report(
        verdict=give_verdict(contending, counts, leading, choices),
        metric=leading.name if leading else None,
        profiles=best_first(list(rows.values())) if choices.sort else list(rows.values()),
        better={name: metric.better for name, metric in metrics.items()},
        baseline=choices.baseline,
        seed=choices.seed,
        grade=collection.grader.name if collection.grader else None,
        tokenizer=catalog.tokenizer if "bleu" in metrics else None,
        swept=swept,
        by=collection.by,
        winner=_winner(contending, metrics, choices.best),
        asked=list(dict.fromkeys(asked)),
        by_trade_off=unguided and any(row.best_trade_off for row in contending),
        collection=collection,
    )


def checked(collection: Collection, choices: Choices) -> Choices:
    """With the cells' whole names. What can be refused before anything is measured or judged is refused here."""
    cells = collection.cells
    if choices.baseline is not None:
        choices = replace(choices, baseline=baseline_among(cells, choices.baseline))
    if choices.best is not None:
        choices = replace(choices, best=whole_name(choices.best, cells) or choices.best)
    samples = [sample for cell in cells.values() for sample in cell.every_sample()]
    if collection.grader and not any(sample.mark for sample in samples):
        cure = "give the prompts a `reference`, or grade by field:NAME or command:CMD"
        raise DecodeError(f"--grade {collection.grader.name}: no record has a reference to compare with", cure)
    if collection.by is not None:
        parts = {sample.part for sample in samples} - {None}
        if not parts:
            advice = suggest(collection.by, collection.field_names) or f"they have {listed(collection.field_names)}"
            raise DecodeError(f"--by: no record has the field {collection.by!r}", advice)
        if len(parts) > MOST_PARTS:
            raise DecodeError(
                f"--by {collection.by} has {len(parts):,} values", f"choose a field with up to {MOST_PARTS}"
            )
    return choices


def _note_what_limits_the_verdict(collection: Collection, cells: Sequence[Cell]) -> None:
    if len({frozenset(cell.samples) for cell in cells}) > 1:
        log.warning("the cells have different prompts; each is measured on its own, and compared on those shared")
    if not collection.grader:
        return
    marks = [(key, sample.mark) for cell in cells for key, own in cell.samples.items() for sample in own.values()]
    if ungraded := list(dict.fromkeys(key for key, mark in marks if mark is None)):
        log.warning("outputs without a reference are not graded; their prompts are %s", listed(ungraded))
    hopeless = list(dict.fromkeys(key for key, mark in marks if mark and not mark.expected))
    if hopeless and collection.grader.takes_answers:
        problem = f"the rule {collection.grader.name} finds no answer in some references"
        log.warning("%s, so no output can be right for the prompts %s", problem, listed(hopeless))
    for cell in cells:
        if len(sizes := outputs_per_prompt(cell)) > 1:
            span = f"{min(sizes)} to {max(sizes)} outputs for each prompt"
            log.warning("%s has %s, so pass@k and votes go no further than %d", cell.name, span, min(sizes))


def _chosen(collection: Collection, choices: Choices) -> dict[str, str]:
    """The metrics that were asked for, by how. The first one leads the report."""
    chosen = {}
    if choices.sort is not None:
        chosen[f"--sort {choices.sort}"] = metric_name(choices.sort)
    if choices.best is not None and choices.best not in collection.cells:
        chosen[f"--best {choices.best}"] = metric_name(choices.best)
    for typed in choices.metrics:
        if typed != ALL:
            chosen[f"--metrics {typed}"] = metric_name(typed)
    if collection.grader:
        chosen["--grade"] = "accuracy"
    return chosen


def _check_metrics(chosen: Mapping[str, str], measured: Mapping[str, Metric], offered: Sequence[Metric]) -> None:
    for how, name in chosen.items():
        for_best = how.startswith("--best")
        if name in measured and (measured[name].better or not for_best):
            continue
        others = [one.name for one in in_order(offered).values() if one.name != name and (one.better or not for_best)]
        if name.startswith(GRADED) and "accuracy" not in others:
            raise DecodeError(f"{how} needs --grade RULE")
        if for_best:
            raise DecodeError(f"{how}: choose a profile's name, or {', '.join(others)}")
        raise DecodeError(f"{how}: these records have no such metric", f"they have {', '.join(others)}")


def _leading(chosen: Mapping[str, str], metrics: Mapping[str, Metric], rows: Sequence[Row]) -> Metric | None:
    """The metric that matters. A judge means that the text is open-ended, and then overlap says little."""
    overlap = () if "coherence" in metrics else ("chrf", "exact_match")
    for name in (*chosen.values(), *overlap, "diversity", "mean_logprob", "words"):
        if any(name in row.metrics for row in rows):
            return metrics[name]
    return None


def _row(cell: Cell, counts: Counts, swept: Sequence[str], seed: int) -> Row:
    samples = cell.every_sample()
    reasons = Counter(sample.finish_reason for sample in samples if sample.finish_reason)
    settings = settings_of(cell)
    return Row(
        name=cell.name,
        prompts=len(cell.samples),
        outputs=len(samples),
        finish_reasons=dict(reasons),
        metrics=counts.estimates(seed),
        model=cell.model,
        settings={key: settings.get(key) for key in swept},
    )


def _add_differences(rows: Mapping[str, Row], counts: Mapping[str, Counts], baseline: str, seed: int) -> None:
    for name, row in rows.items():
        if name == baseline:
            continue
        row.differences = counts[name].differences(counts[baseline], seed=seed)
        if not row.differences and counts[name].metrics.keys() & counts[baseline].metrics.keys():
            log.warning("%s shares no prompt id with %s, so it has no differences", name, baseline)


def _add_misses(rows: Mapping[str, Row], collection: Collection, cells: Sequence[Cell], baseline: str | None) -> None:
    compared_with = None if baseline is None else collection.cells[baseline]
    for cell in cells:
        if compared_with is None or compared_with is collection.reference_cell:
            rows[cell.name].wrong = misses.missed(cell)
        elif cell is not compared_with:
            rows[cell.name].wrong = misses.disagreements(cell, compared_with)


def _parts(cell: Cell, metrics: Sequence[Metric], seed: int) -> dict[str, Part]:
    parts: dict[str, dict[str, list[Sample]]] = defaultdict(lambda: defaultdict(list))  # by value, and by prompt
    for prompt_id, samples in cell.by_prompt().items():
        for sample in samples:
            parts[NO_VALUE if sample.part is None else sample.part][prompt_id].append(sample)
    return {value: Part(len(own), Counts(own, metrics).estimates(seed)) for value, own in sorted(parts.items())}


def _mark_trade_offs(rows: Sequence[Row], likelihood: str) -> None:
    def place(row: Row) -> tuple[float, float]:
        return row.metrics[likelihood].value, row.metrics["diversity"].value

    placed = [row for row in rows if likelihood in row.metrics and "diversity" in row.metrics]
    last = (math.inf, -math.inf)  # the most diverse of the likelier cells
    for row in sorted(placed, key=place, reverse=True):
        if place(row)[1] > last[1] or place(row) == last:
            row.best_trade_off = True
            last = place(row)


def _winner(rows: Sequence[Row], metrics: Mapping[str, Metric], best: str | None) -> str | None:
    """`best` is a metric, or a cell's own name."""
    if best is None or any(row.name == best for row in rows):
        return best
    metric = metrics.get(metric_name(best))
    ranks = rank(rows, metric) if metric else {}
    leaders = [name for name, place in ranks.items() if place == 1]
    if not metric or not leaders:
        raise DecodeError(f"--best {best}: the references cannot win", "choose a profile's name, or a metric")
    if len(leaders) == len(ranks) > 1:
        log.warning("there is no winner: all %d cells tie on %s", len(ranks), title(metric.name))
        return None
    if len(leaders) > 1:
        log.warning("%s is tied with %s, and wins by coming first", leaders[0], listed(leaders[1:]))
    return leaders[0]
