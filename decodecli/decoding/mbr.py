"""The utility for minimum Bayes risk (MBR) decoding: chrF between all pairs of candidates, computed at once."""

import unicodedata
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from decodecli.errors import needs_extra
from decodecli.models.arrays import Floats

_LONGEST_NGRAM = 6
_RECALL_WEIGHT = 4  # This is the square of chrF's beta.


def mean_chrf(texts: Sequence[str]) -> list[float]:
    """Each text's mean chrF, with every other one as the reference."""
    texts = [unicodedata.normalize("NFC", text) for text in texts]
    copies = Counter(texts)
    if not copies:
        return []
    others = np.array(list(copies.values())) - np.eye(len(copies))  # [text, reference]
    weighted = others * _chrf(list(copies))
    totals = {text: sum(row) for text, row in zip(copies, weighted.tolist(), strict=True)}
    return [totals[text] / max(len(texts) - 1, 1) for text in texts]


def _chrf(texts: Sequence[str]) -> Floats:
    """sacrebleu's sentence score for each pair, as [text, reference]. Each text's n-grams are counted once."""
    count_ngrams = needs_extra("sacrebleu.metrics.helpers", "metrics").extract_all_char_ngrams
    precision = np.zeros((len(texts), len(texts)))
    orders = np.zeros_like(precision)  # The number of n-gram orders that both texts are long enough for.
    for ngrams in zip(*(count_ngrams(text, _LONGEST_NGRAM) for text in texts), strict=True):
        shared = _shared(ngrams)
        sizes = shared.diagonal()
        precision += shared / np.maximum(sizes, 1)[:, None]
        orders += np.outer(sizes, sizes) > 0
    precision /= np.maximum(orders, 1)
    recall = precision.T
    divisor = _RECALL_WEIGHT * precision + recall
    return 100 * ((1 + _RECALL_WEIGHT) * precision * recall / np.where(divisor > 0, divisor, 1))


def _shared(ngrams: Sequence[Counter[str]]) -> Any:
    """How many n-grams each pair of texts has in common.

    The k-th occurrence of an n-gram has a column of its own, so a dot product of two rows sums the smaller counts.
    """
    from scipy.sparse import csr_array

    columns: dict[tuple[str, int], int] = {}
    filled: list[int] = []
    row_ends = [0]
    for counts in ngrams:
        for ngram, count in counts.items():
            filled.extend(columns.setdefault((ngram, occurrence), len(columns)) for occurrence in range(count))
        row_ends.append(len(filled))
    table = csr_array((np.ones(len(filled)), filled, row_ends), shape=(len(ngrams), len(columns)))
    return (table @ table.T).toarray()
