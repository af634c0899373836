"""Every metric is a function of sums over prompts, so a resample costs one matrix product."""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from decodecli.errors import DecodeError, needs_extra
from decodecli.models.arrays import Floats
from decodecli.study.collection import Sample
from decodecli.study.repetition import ngrams, repeats

log = logging.getLogger("decodecli")

Counter = Callable[[Sequence[Sample]], Sequence[float]]


@dataclass(frozen=True)
class Metric:
    name: str
    count: Counter  # one prompt's samples to its part of the sums
    value: Callable[[Floats], Floats]  # [resamples, sums] to [resamples]
    better: Literal["higher", "lower"] | None = None
    needs: tuple[str, ...] = ()  # the fields that a sample must have to count
    with_failures: bool = False


def _ratio(scale: float = 1) -> Callable[[Floats], Floats]:
    return lambda sums: scale * sums[:, 0] / sums[:, 1]


def _mean(of: Callable[[Any], float]) -> Counter:
    return lambda samples: (sum(map(of, samples)), len(samples))


def _per_token(of: Callable[[Any], float]) -> Counter:
    return lambda samples: (sum(map(of, samples)), sum(one.tokens or 0 for one in samples))


def _repeats(samples: Sequence[Sample]) -> list[int]:
    """Repeated and all n-grams, for n = 2, 3 and 4."""
    return [
        sum(column)
        for size in (2, 3, 4)
        for column in zip((0, 0), *(repeats(one.text, size) for one in samples), strict=True)
    ]


def _rep(size: int) -> Callable[[Floats], Floats]:
    return lambda sums: 100 * sums[:, 2 * size - 4] / np.maximum(sums[:, 2 * size - 3], 1)


def _diversity(sums: Floats) -> Floats:
    diversity = 100 * np.prod([1 - _rep(size)(sums) / 100 for size in (2, 3, 4)], axis=0)
    return np.where(sums[:, 1] > 0, diversity, np.nan)  # with no two words in a row, there is nothing to measure


def _distinct(size: int) -> Counter:
    def count(samples: Sequence[Sample]) -> tuple[int, int]:
        found = [ngram for sample in samples for ngram in ngrams(sample.text, size)]
        return len(set(found)), len(found)

    return count


def _finish(reason: str) -> Metric:
    count = _mean(lambda one: one.finish_reason == reason)
    return Metric(f"finish_{reason}", count, _ratio(100), needs=("finish_reason",), with_failures=True)


def metrics_for(samples: Sequence[Sample]) -> list[Metric]:
    logprob, scored = _per_token(lambda one: one.logprob), ("logprob", "tokens")
    return [
        Metric("length", _mean(lambda one: one.tokens), _ratio(), needs=("tokens",)),
        Metric("words", _mean(lambda one: len(one.text.split())), _ratio()),
        *map(_finish, sorted({one.finish_reason for one in samples if one.finish_reason})),
        *(Metric(f"rep_{size}", _repeats, _rep(size), "lower") for size in (2, 3, 4)),
        Metric("diversity", _repeats, _diversity, "higher"),
        *(Metric(f"distinct_{size}", _distinct(size), _ratio(100), "higher") for size in (1, 2)),
        Metric("mean_logprob", logprob, _ratio(), "higher", scored),
        Metric("perplexity", logprob, lambda sums: np.exp(-_ratio()(sums)), "lower", scored),
        Metric("coherence", _mean(lambda one: one.judged), _ratio(), "higher", ("judged",)),
        *(_against_references() if any(one.reference is not None for one in samples) else ()),
        Metric(
            "tokens_per_second",
            _per_token(lambda one: one.seconds),
            lambda sums: 1 / _ratio()(sums),
            "higher",
            ("seconds", "tokens"),
        ),
    ]


def _against_references() -> Iterator[Metric]:
    needs = ("reference",)
    try:
        sacrebleu = needs_extra("sacrebleu", "metrics")
        rouge = needs_extra("rouge_score.rouge_scorer", "metrics")
    except DecodeError as error:
        log.warning("BLEU, chrF and ROUGE-L are left out: %s", error)
    else:
        yield _corpus_metric("bleu", sacrebleu.BLEU(force=True))
        yield _corpus_metric("chrf", sacrebleu.CHRF())
        scorer = rouge.RougeScorer(["rougeL"])
        rouge_l = _mean(lambda one: scorer.score(one.reference, one.text)["rougeL"].fmeasure)
        yield Metric("rouge_l", rouge_l, _ratio(100), "higher", needs)
    exact = _mean(lambda one: one.text.strip() == one.reference.strip())
    yield Metric("exact_match", exact, _ratio(100), "higher", needs)


def _corpus_metric(name: str, scorer: Any) -> Metric:
    """Through the two methods that sacrebleu's own bootstrap uses."""

    def count(samples: Sequence[Sample]) -> list[float]:
        texts, references = [one.text for one in samples] or [""], [one.reference for one in samples] or [""]
        return list(np.sum(scorer._extract_corpus_statistics(texts, [references]), axis=0))

    def value(sums: Floats) -> Floats:
        return np.array(
            [scorer._compute_score_from_stats(row).score if any(row) else math.nan for row in sums.tolist()]
        )

    return Metric(name, count, value, "higher", ("reference",))
