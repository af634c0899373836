"""Metrics that need no reference: length, repetition, likelihood and cost.

Those that count words describe the answer. Those that count tokens cover the whole output, with its thought.
"""

import math
from collections.abc import Iterable, Sequence
from functools import partial

import numpy as np

from decodecli.models.arrays import Floats
from decodecli.study.cells import Sample
from decodecli.study.metrics.metric import (
    PERCENT,
    Metric,
    Value,
    having,
    per_output,
    per_prompt,
    pooled,
    proportion,
    ratio,
)
from decodecli.study.words import Split, count_repeats, ngrams

_SIZES = (2, 3, 4)


def text_metrics(finish_reasons: Iterable[str], split: Split) -> list[Metric]:
    logprob = pooled(lambda sample: sample.logprob, lambda sample: sample.scored_tokens)
    entropy = pooled(lambda sample: sample.entropies[0], lambda sample: sample.entropies[1])
    seconds = pooled(lambda sample: sample.seconds, lambda sample: sample.tokens)
    tokens = per_prompt(lambda samples: sum(sample.spent_tokens for sample in samples))
    rows = per_prompt(lambda samples: sum(sample.rows for sample in samples))
    repeats = partial(_repeat_counts, split)
    distinct = {size: partial(_distinct_counts, size, split) for size in (1, 2)}
    percentage = partial(Metric, bounds=PERCENT)
    likelihood = partial(Metric, value=ratio(), better="higher", bounds=(-math.inf, 0))
    cost = partial(Metric, value=ratio(), better="lower", with_failures=True, samples_needed=None)
    has_logprob = having("logprob", "scored_tokens")
    return [
        Metric("length", per_output(lambda sample: sample.tokens), ratio(), None, having("tokens")),
        Metric("words", per_output(lambda sample: len(split(sample.answer))), ratio()),
        *map(_finish_metric, finish_reasons),
        proportion("loops", per_output(lambda sample: sample.loops), "lower", "loops", with_failures=False),
        *(percentage(f"rep_{size}", repeats, _repeated_percent(size), "lower") for size in _SIZES),
        percentage("diversity", repeats, _diversity, "higher"),
        *(percentage(f"distinct_{size}", distinct[size], ratio(100), "higher", samples_needed=None) for size in (1, 2)),
        likelihood("mean_logprob", logprob, applies_to=has_logprob),
        Metric("perplexity", logprob, lambda sums: np.exp(-ratio()(sums)), "lower", has_logprob, bounds=(1, math.inf)),
        Metric("entropy", entropy, ratio(), None, having("entropies")),
        likelihood("coherence", per_output(lambda sample: sample.coherence), applies_to=having("coherence")),
        Metric("latency", per_output(lambda sample: sample.logged.seconds), ratio(), "lower", _has_latency),
        Metric("tokens_per_second", seconds, lambda sums: 1 / ratio()(sums), "higher", having("seconds", "tokens")),
        cost("tokens_per_prompt", tokens, applies_to=having("spent_tokens")),
        cost("rows_per_prompt", rows, applies_to=having("rows")),
    ]


def _has_latency(sample: Sample) -> bool:
    return sample.logged is not None and sample.logged.seconds is not None


def _finish_metric(reason: str) -> Metric:
    sums = per_output(lambda sample: sample.finish_reason == reason)
    return proportion(f"finish_{reason}", sums, None, "finish_reason")


def _repeat_counts(split: Split, samples: Sequence[Sample]) -> list[int]:
    """For each n-gram size in turn, the number of repeated n-grams and then the number of all n-grams."""
    sums = []
    for size in _SIZES:
        counts = [count_repeats(sample.answer, size, split) for sample in samples]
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
    # Hashes take a tenth of the memory that the n-grams would, which matters if a prompt has thousands of samples.
    found = np.fromiter((hash(ngram) for sample in samples for ngram in ngrams(sample.answer, size, split)), np.int64)
    found.sort()
    return int(np.count_nonzero(found[1:] != found[:-1])) + bool(len(found)), len(found)
