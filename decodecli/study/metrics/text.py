"""Metrics that need no reference: length, repetition, likelihood and cost."""

from collections.abc import Iterable, Sequence
from functools import partial

import numpy as np

from decodecli.models.arrays import Floats
from decodecli.study.collection import Sample
from decodecli.study.metrics.metric import Metric, Value, having, per_output, per_prompt, pooled, proportion, ratio
from decodecli.study.words import Split, count_repeats, ngrams

_SIZES = (2, 3, 4)


def text_metrics(finish_reasons: Iterable[str], split: Split) -> list[Metric]:
    logprob = pooled(lambda sample: sample.logprob, lambda sample: sample.tokens)
    seconds = pooled(lambda sample: sample.seconds, lambda sample: sample.tokens)
    tokens = per_prompt(lambda samples: sum(sample.spent_tokens for sample in samples))
    rows = per_prompt(lambda samples: sum(sample.rows for sample in samples))
    repeats = partial(_repeat_counts, split)
    return [
        Metric("length", per_output(lambda sample: sample.tokens), ratio(), None, having("tokens")),
        Metric("words", per_output(lambda sample: len(split(sample.text))), ratio()),
        *map(_finish_metric, finish_reasons),
        proportion("loops", per_output(lambda sample: sample.loops), "lower", "loops", with_failures=False),
        *(Metric(f"rep_{size}", repeats, _repeated_percent(size), "lower") for size in _SIZES),
        Metric("diversity", repeats, _diversity, "higher"),
        *(Metric(f"distinct_{size}", partial(_distinct_counts, size, split), ratio(100), "higher") for size in (1, 2)),
        Metric("mean_logprob", logprob, ratio(), "higher", having("logprob", "tokens")),
        Metric("perplexity", logprob, lambda sums: np.exp(-ratio()(sums)), "lower", having("logprob", "tokens")),
        Metric("coherence", per_output(lambda sample: sample.coherence), ratio(), "higher", having("coherence")),
        Metric("tokens_per_second", seconds, lambda sums: 1 / ratio()(sums), "higher", having("seconds", "tokens")),
        Metric("tokens_per_prompt", tokens, ratio(), "lower", having("spent_tokens"), with_failures=True),
        Metric("rows_per_prompt", rows, ratio(), "lower", having("rows"), with_failures=True),
    ]


def _finish_metric(reason: str) -> Metric:
    sums = per_output(lambda sample: sample.finish_reason == reason)
    return proportion(f"finish_{reason}", sums, None, "finish_reason")


def _repeat_counts(split: Split, samples: Sequence[Sample]) -> list[int]:
    """For each n-gram size in turn, the number of repeated n-grams and then the number of all n-grams."""
    sums = []
    for size in _SIZES:
        counts = [count_repeats(sample.text, size, split) for sample in samples]
        sums.append(sum(repeated for repeated, _ in counts))
        sums.append(sum(total for _, total in counts))
    return sums


def _repeated_percent(size: int) -> Value:
    column = 2 * _SIZES.index(size)
    return lambda sums: 100 * sums[:, column] / np.maximum(sums[:, column + 1], 1)


def _diversity(sums: Floats) -> Floats:
    diversity = 100 * np.prod([1 - _repeated_percent(size)(sums) / 100 for size in _SIZES], axis=0)
    return np.where(sums[:, 1] > 0, diversity, np.nan)  # Diversity is undefined when there are no bigrams.


def _distinct_counts(size: int, split: Split, samples: Sequence[Sample]) -> tuple[int, int]:
    found = [ngram for sample in samples for ngram in ngrams(sample.text, size, split)]
    return len(set(found)), len(found)
