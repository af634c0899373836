"""Metrics that need no reference: length, repetition, likelihood and cost."""

from collections.abc import Iterable, Sequence
from functools import partial

import numpy as np

from decodecli.models.arrays import Floats
from decodecli.study.collection import Sample
from decodecli.study.metrics.metric import Count, Metric, Value, per_output, per_prompt, per_token, proportion, ratio
from decodecli.study.repetition import ngrams, repeats
from decodecli.study.words import Split

_SIZES = (2, 3, 4)


def text_metrics(finish_reasons: Iterable[str], split: Split) -> list[Metric]:
    logprob = per_token(lambda sample: sample.logprob)
    repetition = partial(_repeats, split)
    return [
        Metric("length", per_output(lambda sample: sample.tokens), ratio(), needs=("tokens",)),
        Metric("words", per_output(lambda sample: len(split(sample.text))), ratio()),
        *map(_finish, sorted(finish_reasons)),
        proportion("loops", per_output(lambda sample: sample.loops), "lower", "loops", with_failures=False),
        *(Metric(f"rep_{size}", repetition, _repeated_percent(size), "lower") for size in _SIZES),
        Metric("diversity", repetition, _diversity, "higher"),
        *(Metric(f"distinct_{size}", _distinct(size, split), ratio(100), "higher") for size in (1, 2)),
        Metric("mean_logprob", logprob, ratio(), "higher", ("logprob", "tokens")),
        Metric("perplexity", logprob, lambda sums: np.exp(-ratio()(sums)), "lower", ("logprob", "tokens")),
        Metric("coherence", per_output(lambda sample: sample.judged), ratio(), "higher", ("judged",)),
    ]


def cost_metrics() -> list[Metric]:
    seconds = per_token(lambda sample: sample.seconds)
    tokens = per_prompt(lambda samples: sum(sample.spent_tokens for sample in samples))
    rows = per_prompt(lambda samples: sum(sample.rows for sample in samples))
    return [
        Metric("drafts_stood", _drafts, ratio(100), "higher", ("drafts",)),
        Metric("tokens_per_second", seconds, lambda sums: 1 / ratio()(sums), "higher", ("seconds", "tokens")),
        Metric("tokens_per_prompt", tokens, ratio(), "lower", ("spent_tokens",), with_failures=True),
        Metric("rows_per_prompt", rows, ratio(), "lower", ("rows",), with_failures=True),
    ]


def _drafts(samples: Sequence[Sample]) -> tuple[int, int]:
    return sum(sample.drafts_stood for sample in samples), sum(sample.drafts or 0 for sample in samples)


def _finish(reason: str) -> Metric:
    count = per_output(lambda sample: sample.finish_reason == reason)
    return proportion(f"finish_{reason}", count, None, "finish_reason")


def _repeats(split: Split, samples: Sequence[Sample]) -> list[int]:
    """For each size in turn, the n-grams that are repeats and then all n-grams."""
    sums = []
    for size in _SIZES:
        counts = [repeats(sample.text, size, split) for sample in samples]
        sums.append(sum(repeated for repeated, _ in counts))
        sums.append(sum(total for _, total in counts))
    return sums


def _repeated_percent(size: int) -> Value:
    column = 2 * _SIZES.index(size)
    return lambda sums: 100 * sums[:, column] / np.maximum(sums[:, column + 1], 1)


def _diversity(sums: Floats) -> Floats:
    diversity = 100 * np.prod([1 - _repeated_percent(size)(sums) / 100 for size in _SIZES], axis=0)
    return np.where(sums[:, 1] > 0, diversity, np.nan)  # With no two words in a row, there is nothing to measure.


def _distinct(size: int, split: Split) -> Count:
    def count(samples: Sequence[Sample]) -> tuple[int, int]:
        found = [ngram for sample in samples for ngram in ngrams(sample.text, size, split)]
        return len(set(found)), len(found)

    return count
