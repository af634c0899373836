"""Which metrics a collection has, and what each is called."""

import math
import re
from collections.abc import Container, Iterable

from decodecli.errors import DecodeError, suggest
from decodecli.study.collection import Cell, Collection
from decodecli.study.metrics.accuracy import accuracy_metrics
from decodecli.study.metrics.metric import Metric
from decodecli.study.metrics.overlap import OVERLAP_METRICS, choose_tokenizer, overlap_metrics
from decodecli.study.metrics.text import cost_metrics, text_metrics
from decodecli.study.words import splitter

GRADED = ("accuracy", "answered", "majority_at_", "pass_at_")  # how the names of graded metrics start

_TITLES = {
    "finish_length": "cut off %",
    "loops": "loops %",
    "drafts_stood": "drafts stood %",
    "bleu": "BLEU",
    "chrf": "chrF",
    "rouge_l": "ROUGE-L",
    "length": "tokens",
    "tokens_per_second": "tokens/s",
    "tokens_per_prompt": "tokens/prompt",
    "rows_per_prompt": "rows/prompt",
}
_ORDER = (
    *GRADED,
    *("length", "words", "finish_", "loops", "rep_", "diversity"),
    *("distinct_", "mean_logprob", "perplexity", "coherence", *OVERLAP_METRICS),
    *("drafts_stood", "tokens_per_second", "tokens_per_prompt", "rows_per_prompt"),
)
_TWO_DECIMALS = ("mean_logprob", "coherence", "perplexity", "rep_2", "rep_3", "rep_4", "diversity")


class Catalog:
    def __init__(
        self, collection: Collection, seed: int = 0, tokenize: str = "auto", wanted: Container[str] | None = None
    ) -> None:
        """Without an overlap metric among those `wanted`, their libraries are not loaded."""
        self._grader = collection.grader
        self._seed = seed
        self.tokenizer: str | None = None  # BLEU's

        samples = [sample for cell in collection.cells.values() for sample in cell.every_sample()]
        self._finish_reasons = {sample.finish_reason for sample in samples if sample.finish_reason}
        self._overlap: list[Metric] = []
        references = [reference for own in collection.references.values() for reference in own]
        if references and (wanted is None or any(name in wanted for name in OVERLAP_METRICS)):
            self.tokenizer = choose_tokenizer(references) if tokenize == "auto" else tokenize
            self._overlap = overlap_metrics(references, self.tokenizer)

    def metrics_of(self, cell: Cell) -> list[Metric]:
        """Those that its samples have the fields for."""
        samples = cell.every_sample()
        split = splitter([sample.text for sample in samples])
        metrics = [*text_metrics(self._finish_reasons, split), *self._overlap, *cost_metrics()]
        if self._grader:
            metrics = accuracy_metrics(cell, self._seed, with_answers=self._grader.takes_answers) + metrics
        return [metric for metric in metrics if any(metric.usable([sample]) for sample in samples)]


def in_order(metrics: Iterable[Metric]) -> dict[str, Metric]:
    """By name, in one order whichever cell brought them."""

    def place(metric: Metric) -> tuple[int, int, str]:
        family = next(at for at, start in enumerate(_ORDER) if metric.name.startswith(start))
        size = metric.name.rpartition("_")[2]
        return family, int(size) if size.isdecimal() else 0, metric.name

    return {metric.name: metric for metric in sorted(metrics, key=place)}


def metric_name(typed: str) -> str:
    """A metric's name, from that or from its title in a table."""
    typed = typed.strip()
    if typed.startswith("finish_"):
        return typed  # Another tool's finish reason may be spelled in any way.
    by_title = {title.lower(): name for name, title in _TITLES.items()}
    return by_title.get(typed.lower()) or typed.lower().replace("@", "_at_").replace("-", "_").replace(" ", "_")


def check_metric(flag: str, typed: str, *, graded: bool) -> None:
    """Refuses a name that no records could give, so that a slip costs no decoding."""
    name = metric_name(typed)
    known = ["accuracy", "answered", *OVERLAP_METRICS, *_plain_metrics()]
    if name not in known and not re.fullmatch(r"finish_.+|(pass|majority)_at_\d+", name):
        advice = suggest(name, known) or f"there are pass@K, majority@K, finish_REASON, {', '.join(known)}"
        raise DecodeError(f"{flag}: no metric is named {typed!r:.60}", advice)
    if name.startswith(GRADED) and not graded:
        raise DecodeError(f"{flag} {typed} needs --grade RULE")


def check_direction(flag: str, typed: str) -> None:
    name = metric_name(typed)
    plain = _plain_metrics().get(name)
    if name.startswith("finish_") or (plain and plain.better is None):
        raise DecodeError(
            f"{flag} {typed}: neither more nor less of it is better", "choose one such as accuracy or chrf"
        )


def _plain_metrics() -> dict[str, Metric]:
    """Those that need no grade and no reference."""
    return in_order([*text_metrics((), str.split), *cost_metrics()])


def title(metric: str) -> str:
    if metric in _TITLES:
        return _TITLES[metric]
    if metric.startswith("finish_"):
        return f"{metric.removeprefix('finish_')} %"
    gap = "-" if metric[-1].isdigit() else " "
    return metric.replace("_at_", "@").replace("_", gap)


def figure(metric: str, value: float) -> str:
    """The value, to as many digits as mean something."""
    digits = 2 if metric in _TWO_DECIMALS else 1
    style = "e" if math.isfinite(value) and abs(value) >= 1e6 else "f"
    return f"{value:z.{digits}{style}}"
