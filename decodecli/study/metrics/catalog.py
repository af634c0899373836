"""Which metrics a collection has, and how each is named, ordered and printed."""

import re
from collections.abc import Container, Iterable, Sequence
from dataclasses import replace

from decodecli.errors import DecodeError, Option, suggest
from decodecli.plugin import Column, Method
from decodecli.profiles import catalog
from decodecli.study.collection import Collection
from decodecli.study.grading import JSON_FIELD, SCORE
from decodecli.study.intervals import UNKNOWN
from decodecli.study.metrics.accuracy import accuracy_metrics
from decodecli.study.metrics.labels import LABEL_METRICS, label_metrics
from decodecli.study.metrics.metric import Direction, Metric, per_output, pooled, ratio
from decodecli.study.metrics.overlap import overlap_metrics
from decodecli.study.metrics.scores import score_metrics
from decodecli.study.metrics.self_bleu import self_bleu_metrics
from decodecli.study.metrics.text import text_metrics
from decodecli.study.metrics.thinking import thinking_metrics
from decodecli.study.words import splitter

# The built-in metrics, in the order of a report. A name that ends in capitals stands for a family of metrics.
_BUILT_IN = {
    "accuracy": Column("accuracy"),
    "score.NAME": Column("{}"),
    "valid_json": Column("valid JSON", "% of outputs"),
    "field_accuracy": Column("field accuracy", "% of fields right"),
    "json.FIELD": Column("{}"),
    "macro_f1": Column("macro F1", "the labels' mean F1"),
    "brier": Column("Brier", "squared error of the probabilities; lower is better"),
    "ece": Column("ECE", "gap between confidence and accuracy; lower is better"),
    "answered": Column("answered", "% with an answer found"),
    "majority_at_K": Column("majority@{}", "% right by a vote of {}"),
    "pass_at_K": Column("pass@{}", "% right in any of {} tries"),
    "length": Column("tokens"),
    "words": Column("words"),
    "thinking_tokens": Column("thinking tokens", "mean per output"),
    "thinking_words": Column("thinking words", "mean per output"),
    "unfinished_thinking": Column("unfinished %", "never finished thinking"),
    "finish_REASON": Column("{} %", "finish reason is {}"),
    "finish_length": Column("cut off %", "hit the length limit"),
    "loops": Column("loops %", "ended in a loop"),
    **{f"rep_{n}": Column(f"rep-{n}", f"% of word {n}-grams that repeat") for n in (2, 3, 4)},
    "diversity": Column("diversity", "100 if no n-gram repeats"),
    **{f"distinct_{n}": Column(f"distinct-{n}", f"% of distinct {n}-grams") for n in (1, 2)},
    "self_bleu": Column("self-BLEU", "overlap between a prompt's samples; lower is more diverse"),
    "entropy": Column("entropy", "nats per token, after all stages"),
    "mean_logprob": Column("mean logprob", "log-probability per token"),
    "perplexity": Column("perplexity", "exp(-mean logprob)"),
    "coherence": Column("coherence", "the judge's mean logprob"),
    "bleu": Column("BLEU", "word overlap"),
    "chrf": Column("chrF", "character overlap"),
    "rouge_l": Column("ROUGE-L", "in-order overlap"),
    "exact_match": Column("exact match", "% equal to a reference"),
    "latency": Column("latency", "mean seconds per output"),
    "tokens_per_second": Column("tokens/s", "one output's speed, within its batch"),
    "tokens_per_prompt": Column("tokens/prompt", "all tokens generated"),
    "rows_per_prompt": Column("rows/prompt", "rows of logits computed; cells split those they share"),
}
# These metrics' titles would not read as nouns in a sentence. Each has a noun and a unit instead.
_IN_A_SENTENCE = {
    "brier": ("Brier score", ""),
    "ece": ("calibration error", ""),
    "answered": ("answer rate", ""),
    "length": ("mean length", "tokens"),
    "words": ("mean length", "words"),
    "thinking_tokens": ("mean thinking length", "tokens"),
    "thinking_words": ("mean thinking length", "words"),
    "unfinished_thinking": ("rate of unfinished thinking", ""),
    "finish_length": ("cut-off rate", ""),
    "loops": ("loop rate", ""),
    "valid_json": ("rate of valid JSON", ""),
    "latency": ("mean latency", "s"),
    "tokens_per_second": ("speed", "tokens/s"),
    "tokens_per_prompt": ("cost", "tokens/prompt"),
    "rows_per_prompt": ("cost", "rows/prompt"),
}
# A plug-in's field may be older than these metrics. If it has one of their names, it takes that metric's place.
_REPLACEABLE = (*LABEL_METRICS, "self_bleu", "entropy", "valid_json", "field_accuracy", "latency")
_SCORE_FAMILIES = {SCORE: "score.NAME", JSON_FIELD: "json.FIELD"}
_GRADED = ("accuracy", "answered", "majority_at_K", "pass_at_K", *_SCORE_FAMILIES.values())
_TWO_DECIMALS = ("mean_logprob", "coherence", "perplexity", "rep_2", "rep_3", "rep_4", "diversity")
_DIRECTIONS: dict[str, Direction] = {"max": "higher", "min": "lower"}


def available_metrics(collection: Collection, seed: int, tokenize: str | None) -> dict[str, list[Metric]]:
    """Each cell's metrics, by its name. Without `tokenize`, overlap metrics and their slow imports are skipped."""
    finish_reasons = {sample.finish_reason for sample in collection.every_sample() if sample.finish_reason}
    shared = [_method_metric(name) for name in collection.method_fields if not is_taken(name)]
    if tokenize and collection.references:
        shared += overlap_metrics(collection.every_reference(), tokenize)

    found = {}
    for name, cell in collection.cells.items():
        samples = cell.every_sample()
        split = splitter([sample.answer for sample in samples])
        metrics = [*text_metrics(finish_reasons, split), *self_bleu_metrics(cell, split)]
        if cell is not collection.reference_cell:
            metrics += thinking_metrics(samples, collection.thought_units)
        if collection.grader:
            with_answers = all(grader.extracts_answers for grader in collection.grader.main_graders)
            accuracy, *others = accuracy_metrics(cell, seed, with_answers=with_answers)
            metrics += [accuracy, *others, *score_metrics(collection.score_names), *label_metrics(samples)]
            if own_name := collection.grader.same_as_accuracy:  # Grading by label changes only the main score.
                metrics.append(replace(accuracy, name=own_name))
        by_name = in_order([*metrics, *shared])  # A method's field comes last, and so replaces a metric of its name.
        found[name] = [one for one in by_name.values() if any(one.usable([sample]) for sample in samples)]
    return found


def _method_metric(name: str) -> Metric:
    """The mean per output of a number that a method recorded, or its pooled percentage of another number."""
    column = declared_column(name)
    if whole := column.percent_of:
        sums = pooled(lambda sample: sample.numbers.get(name, 0), lambda sample: sample.numbers[whole])
        return Metric(name, sums, ratio(100), column.better, lambda sample: bool(sample.numbers.get(whole)))
    sums = per_output(lambda sample: sample.numbers[name])
    return Metric(name, sums, ratio(), column.better, lambda sample: name in sample.numbers, bounds=UNKNOWN)


def declared_column(name: str) -> Column:
    """The column that a stage or strategy declares for a term or field, or else one titled after its name."""
    return catalog.columns().get(name) or Column(name.replace("_", " "))


def is_plugin_metric(name: str, recorded: Container[str] = ()) -> bool:
    """`recorded` names the metrics that come from the records, here and in the functions below."""
    declared_by = [owner for owner in catalog.declarations() if name in owner.record_columns]
    return not _built_in_column(name, recorded) and all(map(_is_plugin, declared_by))


def _built_in_column(name: str, recorded: Container[str] = ()) -> Column | None:
    if name in _REPLACEABLE and (name in recorded or name in catalog.columns()):
        return None
    return _BUILT_IN.get(name) or _BUILT_IN.get(_family(name)[0])


def _is_plugin(owner: type) -> bool:
    return owner.__module__.partition(".")[0] != "decodecli"


def _family(name: str) -> tuple[str, str]:
    """Split `pass_at_8` into `pass_at_K` and `8`. A metric outside any family is a family of its own."""
    if match := re.fullmatch(r"((?:pass|majority)_at_)(\d+)", name):
        return f"{match[1]}K", match[2]
    for prefix, family in _SCORE_FAMILIES.items():
        if name.startswith(prefix):
            return family, name.removeprefix(prefix)
    return ("finish_REASON", name.removeprefix("finish_")) if name.startswith("finish_") else (name, "")


def _is_named_score(name: str) -> bool:
    return name.startswith(tuple(_SCORE_FAMILIES))


def is_graded(name: str) -> bool:
    return _family(name)[0] in _GRADED


def in_order(metrics: Iterable[Metric]) -> dict[str, Metric]:
    """The metrics by name, in a report's order. The numbers that methods record come just before the costs."""
    positions = {name: position for position, name in enumerate(_BUILT_IN)}

    def sort_key(metric: Metric) -> tuple[float, int, str]:
        family, member = _family(metric.name)
        position = positions.get(family, positions["tokens_per_second"] - 0.5)
        if _is_named_score(metric.name):  # These keep the order of their rules.
            return position, 0, ""
        return position, int(member) if member.isdecimal() else 0, metric.name

    return {metric.name: metric for metric in sorted(metrics, key=sort_key)}


def split_direction(typed: str) -> tuple[str, Direction | None]:
    """Split off a suffix that says which direction is better, as in `z_score:max`."""
    name, _, suffix = typed.strip().rpartition(":")
    return (name, _DIRECTIONS[suffix]) if name and suffix in _DIRECTIONS else (typed.strip(), None)


def built_in_name(typed: str) -> str | None:
    """The built-in metric that a name or a title stands for."""
    if typed.startswith("finish_") or _is_named_score(typed):
        return typed  # Another tool's finish reason may be spelled in any way, and so may a score's name.
    by_title = {_normalised(title(name)): name for name in _BUILT_IN if name.islower()}
    name = by_title.get(_normalised(typed), _normalised(typed))
    return name if _family(name)[0] in _BUILT_IN else None


def is_taken(field: str) -> bool:
    """Whether a method's field is left out of reports, because a built-in metric has its name."""
    return built_in_name(field) not in (None, *_REPLACEABLE)


def metric_name(typed: str, recorded: Iterable[str] = ()) -> str:
    """The metric that a user means by a name or a title."""
    typed = split_direction(typed)[0]
    titled = [*recorded, *(name for name, column in catalog.columns().items() if column.better)]
    known = [*titled, *catalog.columns()]
    loosely = {_normalised(title(name)): name for name in titled} | {_normalised(name): name for name in known}
    if typed in known and not is_taken(typed):
        return typed
    return built_in_name(typed) or loosely.get(_normalised(typed), typed)


def _normalised(typed: str) -> str:
    return typed.lower().removesuffix(" %").replace("@", "_at_").replace("-", "_").replace(" ", "_")


def check_metric(
    flag: str, typed: str, *, graded: bool, recorded: Iterable[str] | None = None, scores: Sequence[str] | None = None
) -> None:
    """Refuse an unknown metric. While `recorded` or the named `scores` are None, a plug-in or a grader may add any."""
    from_records = [*(recorded or ()), *(scores or ())]
    name = metric_name(typed, from_records)
    known = _known_names(from_records)
    if is_graded(name) and not graded:
        raise DecodeError(f"{flag} {typed} is computed from grades", Option("it needs {}", "grade", "RULE"))
    is_open = (graded and scores is None) or (recorded is None and _plugin_adds_fields())
    if (built_in_name(name) and not _is_named_score(name)) or name in (*known, *catalog.columns()) or is_open:
        return
    fix = suggest(name, [*known, *map(title, scores or ())]) or f"use {', '.join(known)}"
    raise DecodeError(f"{flag}: no metric is named {typed!r:.60}", fix, "name a profile" if flag == "--best" else "")


def _known_names(recorded: Iterable[str]) -> list[str]:
    declared = [name for name, column in catalog.columns().items() if column.better]
    return list(dict.fromkeys([*_BUILT_IN, *recorded, *declared]))


def _plugin_adds_fields() -> bool:
    methods = [stage for stage in catalog.all_stages() if issubclass(stage, Method) and _is_plugin(stage)]
    return any(method.summary is not Method.summary for method in methods)


def check_direction(flag: str, typed: str, recorded: Sequence[str] = ()) -> None:
    """Refuse to pick a winner by a metric for which neither higher nor lower is known to be better."""
    name = metric_name(typed, recorded)
    fixes = [f"write {name}:max or {name}:min"]
    if _built_in_column(name, recorded):
        every = [*text_metrics((), str.split), *thinking_metrics((), ("tokens", "words"))]
        undirected = [metric.name for metric in every if metric.better is None]
        has_direction = name not in undirected and not name.startswith("finish_")
    else:
        has_direction = declared_column(name).better is not None
        fixes.append("declare Column(better=...) for it in the method's record_columns")
    if not has_direction and split_direction(typed)[1] is None:
        other = suggest(name, set(_known_names(())) - {name}) if name not in _BUILT_IN else ""
        other = other or "choose a metric such as accuracy, chrf or diversity"
        raise DecodeError(f"{flag} {typed}: neither more nor less of it is known to be better", *fixes, other)


def title(metric: str) -> str:
    return describe(metric)[0]


def noun_and_unit(metric: str) -> tuple[str, str]:
    """The words for a metric in a sentence, such as `mean length` and `tokens`. Most metrics have no unit."""
    family, member = _family(metric)
    if _is_named_score(metric):
        return f"accuracy in {member}" if metric.startswith(JSON_FIELD) else f"{member} score", ""
    return _IN_A_SENTENCE.get(metric, (f"{member} rate" if family == "finish_REASON" else title(metric), ""))


def describe(metric: str, recorded: Container[str] = ()) -> tuple[str, str]:
    """A metric's title, and its meaning for a legend."""
    if column := _built_in_column(metric, recorded):
        member = _family(metric)[1]
        if _is_named_score(metric) and built_in_name(member):
            member = metric  # A field such as `length` must not pass for the built-in metric.
        return str(column.title).format(member), column.meaning.format(member)
    column = declared_column(metric)
    unit = "in %" if column.percent_of else "mean per output"
    return column.title or metric, f"{column.meaning}, {unit}" if column.meaning else unit


def format_value(metric: str, value: float) -> str:
    if metric in ("brier", "ece"):
        return format_fixed(value, 3)
    if (metric in ("entropy", "latency") or not _built_in_column(metric)) and not declared_column(metric).percent_of:
        return format_unknown_scale(value)
    return format_fixed(value, 2 if metric in _TWO_DECIMALS else 1)


def format_unknown_scale(value: float) -> str:
    """Keep at least three significant digits, so that a tiny value does not read as zero."""
    return f"{value:z#.3g}" if abs(value) < 10 else format_fixed(value, 1)


def format_fixed(value: float, digits: int) -> str:
    style = "e" if abs(value) >= 1e6 else "f"
    return f"{value:z.{digits}{style}}"
