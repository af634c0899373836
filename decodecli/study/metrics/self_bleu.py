"""Self-BLEU (Zhu et al., 2018): how much a prompt's samples resemble each other."""

import math
from collections import Counter
from collections.abc import Sequence
from statistics import fmean

from decodecli.study.cells import Cell, Sample
from decodecli.study.metrics.metric import PERCENT, Metric, ratio
from decodecli.study.words import Split

_MAX_ORDER = 4


def self_bleu_metrics(cell: Cell, split: Split) -> list[Metric]:
    """The metric, unless no prompt of the cell has two samples."""

    def sums(samples: Sequence[Sample]) -> tuple[float, int]:
        return (self_bleu([split(sample.answer) for sample in samples]), 1) if len(samples) > 1 else (0, 0)

    # An empty answer has a BLEU of 0, which would pass for diversity.
    metric = Metric(
        "self_bleu", sums, ratio(), "lower", lambda one: bool(one.answer.strip()), bounds=PERCENT, samples_needed=None
    )
    return [metric] if any(len(metric.usable(list(own.values()))) > 1 for own in cell.samples.values()) else []


def self_bleu(texts: Sequence[Sequence[str]]) -> float:
    """The mean sentence BLEU of each text against all the others. A library's BLEU would take quadratic time."""
    matches = zip(*(_matches(texts, order) for order in range(1, _MAX_ORDER + 1)), strict=True)  # [text, order]
    lengths = Counter(map(len, texts))
    # The brevity penalty uses the closest length among the other texts, and the shorter one of two.
    closest = {
        length: min((abs(other - length), other) for other in lengths if other != length or count > 1)[1]
        for length, count in lengths.items()
    }
    return fmean(_bleu(own, len(text), closest[len(text)]) for text, own in zip(texts, matches, strict=True))


def _matches(texts: Sequence[Sequence[str]], order: int) -> list[int]:
    """Each text's number of n-grams, with every n-gram's count clipped to its highest count in another text."""
    highest: dict[int, tuple[int, int, int]] = {}  # By hash: the highest count, the second, and the former's text.
    for place, text in enumerate(texts):
        ngrams = zip(*(text[start:] for start in range(order)), strict=False)
        for ngram, count in Counter(map(hash, ngrams)).items():
            first, second, owner = highest.get(ngram, (0, 0, place))
            highest[ngram] = (count, first, place) if count > first else (first, max(second, count), owner)
    # Clipping affects only the one text that has an n-gram most often.
    matches = [max(len(text) - order + 1, 0) for text in texts]
    for first, second, owner in highest.values():
        matches[owner] -= first - second
    return matches


def _bleu(matches: Sequence[int], length: int, reference_length: int) -> float:
    """Sentence BLEU with sacrebleu's defaults, which are exponential smoothing and no order longer than the text."""
    if not matches[0]:
        return 0.0
    log_precisions = []
    smoothed = 1.0
    for shorter_by, matched in enumerate(matches[:length]):
        smoothed /= 1 if matched else 2
        log_precisions.append(math.log((matched or smoothed) / (length - shorter_by)))
    return 100 * math.exp(min(1 - reference_length / length, 0) + fmean(log_precisions))
