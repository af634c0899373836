"""Metrics of the thoughts that come before outputs' answers. An output without a thought counts as 0."""

from collections.abc import Collection, Sequence

from decodecli.study.cells import Sample
from decodecli.study.metrics.metric import Metric, per_output, proportion, ratio

THINKING_METRICS = ("thinking_tokens", "thinking_words", "unfinished_thinking")


def thinking_metrics(samples: Sequence[Sample], units: Collection[str]) -> list[Metric]:
    """`units` holds `tokens` if any thought in the report has a token count, and `words` if any has none."""
    tokens = per_output(lambda sample: sample.thought.tokens if sample.thought else 0)
    words = per_output(lambda sample: sample.thought.words if sample.thought else 0)
    unfinished = per_output(lambda sample: bool(sample.thought) and not sample.thought.is_finished)
    metrics = [proportion("unfinished_thinking", unfinished, "lower", "text", with_failures=False)] if units else []
    if "tokens" in units and all(sample.thought.tokens is not None for sample in samples if sample.thought):
        metrics.append(Metric("thinking_tokens", tokens, ratio()))
    if "words" in units:
        metrics.append(Metric("thinking_words", words, ratio()))
    return metrics
