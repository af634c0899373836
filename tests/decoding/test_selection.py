from collections import Counter
from unittest import mock

import numpy as np
import pytest
import sacrebleu
from sacrebleu.metrics import helpers

from decodecli import DecodeError
from decodecli.decoding.mbr import mean_chrf
from tests.support.table import log, one, outputs, table

KEYS = {"strategy": "sample", "num_return_sequences": 9, "max_new_tokens": 2}


@pytest.mark.parametrize("seed", range(5))
def test_a_vote_returns_the_first_output_with_the_commonest_answer(seed):
    bench = table(log([0.6, 0.2, 0.2]))
    samples = outputs(bench, seed=seed, **KEYS)
    answers = [next((letter for letter in output.text[::-1] if letter != "a"), None) for output in samples]
    [(commonest, votes)] = Counter(filter(None, answers)).most_common(1)
    winner = one(bench, seed=seed, select="vote", answer="regex:[bc]", **KEYS)
    assert (winner.sample, winner.score) == (answers.index(commonest), votes / 9)


def test_a_vote_without_answers_says_so():
    winner = one(table(log([0.5, 0.5])), seed=0, select="vote", answer="number", **KEYS)
    assert winner.notes == ["the rule number found no answer to vote on in any candidate"]


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"answer": "number"}, "without select: vote"),
        ({"select": "vote", "answer": "numbr"}, "did you mean number"),
        ({"select": "vote", "answer": "command:true"}, "not a rule that extracts an answer"),
    ],
)
def test_a_bad_answer_rule_is_refused(keys, words):
    with pytest.raises(DecodeError, match=words):
        outputs(table(log([0.5, 0.5])), **KEYS, **keys)


def test_agreement_is_sacrebleus_chrf():
    texts = ["the ferry left", "the ferry left", "a ferry has left the port", "", "aa aa aa", "渡轮离开了", "a"]
    expected = [
        np.mean([sacrebleu.sentence_chrf(text, [other]).score for other in texts[:at] + texts[at + 1 :]])
        for at, text in enumerate(texts)
    ]
    assert mean_chrf(texts) == pytest.approx(expected)


def test_each_texts_ngrams_are_counted_once():
    with mock.patch.object(helpers, "extract_all_char_ngrams", wraps=helpers.extract_all_char_ngrams) as counting:
        mean_chrf([f"ferry number {at}" for at in range(160)])
    assert counting.call_count == 160
