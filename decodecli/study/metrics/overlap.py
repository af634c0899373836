"""How much outputs overlap their references: BLEU, chrF, ROUGE-L and exact match."""

import math
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from decodecli.errors import DecodeError, log, needs_extra
from decodecli.models.arrays import Floats
from decodecli.study.cells import Sample
from decodecli.study.metrics.metric import PERCENT, Metric, having, per_output, proportion, ratio
from decodecli.study.words import bare_words, composed, is_unspaced, non_ascii_share, pattern

OVERLAP_METRICS = ("bleu", "chrf", "rouge_l", "exact_match")
TOKENIZERS = ("13a", "intl", "zh", "char", "none")  # sacrebleu's other tokenizers need a download.

_UNSPACED_REFERENCES = 0.1  # Above this share of unspaced references, BLEU must split characters.
_FOREIGN_IN_A_CORPUS = 0.005  # Names and loan words bring up to this share of non-ASCII letters to English.
_FOREIGN_IN_A_TEXT = 0.2


def choose_tokenizer(references: Sequence[str], requested: str) -> str:
    """Choose BLEU's tokenizer. sacrebleu's default splits at spaces, which makes one word of a Chinese sentence."""
    if requested != "auto":
        return requested
    unspaced = [reference for reference in references if is_unspaced(reference)]
    if len(unspaced) <= _UNSPACED_REFERENCES * len(references):
        return "13a"
    # Japanese mixes Han with kana, which the Chinese tokenizer leaves in one piece.
    other_script = pattern(r"[^\P{L}\p{Han}\p{Latin}]")
    chinese = [reference for reference in unspaced if not other_script.search(reference)]
    return "zh" if len(chinese) >= (1 - _UNSPACED_REFERENCES) * len(unspaced) else "char"


def overlap_metrics(references: Sequence[str], tokenize: str) -> list[Metric]:
    exact_match = proportion("exact_match", per_output(_equals), "higher", "references", with_failures=False)
    try:
        sacrebleu = needs_extra("sacrebleu", "metrics")
        rouge = needs_extra("rouge_score.rouge_scorer", "metrics")
    except DecodeError as error:
        log.warning("BLEU, chrF and ROUGE-L are left out: %s", error)
        return [exact_match]
    return [
        _corpus_metric("bleu", sacrebleu.BLEU(force=True, tokenize=choose_tokenizer(references, tokenize))),
        _corpus_metric("chrf", sacrebleu.CHRF()),
        _rouge_l(rouge, in_english=non_ascii_share(list(map(composed, references))) < _FOREIGN_IN_A_CORPUS),
        exact_match,
    ]


def _texts(sample: Sample) -> tuple[str, list[str]]:
    """A sample's answer and references, in one Unicode form."""
    return composed(sample.answer), [composed(reference) for reference in sample.references or ()]


def _equals(sample: Sample) -> bool:
    text, references = _texts(sample)
    return any(text.strip() == reference.strip() for reference in references)


def _rouge_l(rouge: Any, *, in_english: bool) -> Metric:
    """rouge-score's own tokenizer sees only a to z and digits. English keeps it, to match published figures."""
    # Without a tokenizer, the scorer logs through absl, which adds a root handler that would repeat our notes.
    english = rouge.RougeScorer(["rougeL"], tokenizer=rouge.tokenizers.DefaultTokenizer())
    any_script = rouge.RougeScorer(["rougeL"], tokenizer=SimpleNamespace(tokenize=bare_words))

    def best_f1(sample: Sample) -> float:
        text, references = _texts(sample)
        foreign = max(non_ascii_share([one]) for one in (text, *references))
        scorer = english if in_english and foreign < _FOREIGN_IN_A_TEXT else any_script
        return float(scorer.score_multi(references, text)["rougeL"].fmeasure)

    return Metric("rouge_l", per_output(best_f1), ratio(100), "higher", having("references"), bounds=PERCENT)


def _corpus_metric(name: str, scorer: Any) -> Metric:
    """Wrap a corpus-level score, using the two private methods that sacrebleu's own bootstrap uses."""

    def statistics(text: str, references: list[str]) -> Any:
        return scorer._extract_corpus_statistics([text], [[reference] for reference in references])[0]

    def summed(samples: Sequence[Sample]) -> list[float]:
        each = [statistics(*_texts(sample)) for sample in samples] or [statistics("", [""])]
        return list(np.sum(each, axis=0))

    def value(sums: Floats) -> Floats:
        scores = [scorer._compute_score_from_stats(row).score if any(row) else math.nan for row in sums.tolist()]
        return np.array(scores)

    return Metric(name, summed, value, "higher", having("references"), bounds=PERCENT)
