from collections import Counter
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import sacrebleu
from sacrebleu.metrics import helpers

from decodecli import DecodeError
from decodecli.decoding import answers, selection
from decodecli.decoding.mbr import mean_chrf
from decodecli.decoding.selection import Selection
from tests.support.table import log, one, outputs, table

KEYS = {"strategy": "sample", "num_return_sequences": 9, "max_new_tokens": 2}


@pytest.mark.parametrize("seed", range(5))
def test_a_vote_returns_the_first_output_with_the_commonest_answer(seed):
    bench = table(log([0.6, 0.2, 0.2]))
    samples = outputs(bench, seed=seed, **KEYS)
    letters = [next((letter for letter in output.text[::-1] if letter != "a"), None) for output in samples]
    [(commonest, votes)] = Counter(filter(None, letters)).most_common(1)
    winner = one(bench, seed=seed, select="vote", answer="regex:[bc]", **KEYS)
    assert (winner.sample, winner.score) == (letters.index(commonest), votes / 9)


def test_a_vote_without_answers_says_so():
    winner = one(table(log([0.5, 0.5])), seed=0, select="vote", answer="number", **KEYS)
    assert winner.notes == ["the rule number found no answer to vote on in any candidate"]


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"answer": "number"}, "without select: vote"),
        ({"select": "vote", "answer": "numbr"}, "did you mean number"),
        ({"select": "vote", "answer": "math"}, "math cannot be used in a vote.*--grade math"),
        ({"select": "vote", "answer": "regex:((a{999}){999}){999}"}, "too large"),
        ({"select": "vote", "answer": "regex:(?i)" + "a" * 5000}, "longer than 500 characters"),
        ({"select": "vote", "answer": "regex:(?a)(?u)"}, "not a valid pattern"),
        ({"select": "vote", "answer": "command:true"}, "not a rule that extracts an answer"),
    ],
)
def test_a_bad_answer_rule_is_refused(keys, words):
    with pytest.raises(DecodeError, match=words):
        outputs(table(log([0.5, 0.5])), **KEYS, **keys)


def candidates(*after_thinking):
    """Outputs with the same thought, and these answers. None is a thought that never ended."""
    output = one(table(log([0.5, 0.5])), max_new_tokens=8)
    return [
        replace(output, sample=at, extra={"after_thinking": text or "", "thinking_finished": text is not None})
        for at, text in enumerate(after_thinking)
    ]


@pytest.mark.parametrize("select", ["vote", "mbr"])
def test_answers_are_compared_and_not_thoughts(select):
    best_of = Selection(select=select).best_of
    assert best_of(candidates(None, None, None, "Bergen", "Oslo", "Oslo"))[0].sample == 4
    assert best_of(candidates(None, None, "Oslo"))[0].sample == 2


@pytest.mark.parametrize("select", ["logprob", "mean_logprob"])
@pytest.mark.parametrize("is_finished", [False, True])
def test_a_likely_thought_without_an_answer_loses_to_an_answer(select, is_finished):
    empty, answered = candidates("", "42")
    fields = {"thinking": "hm" * is_finished, "after_thinking": "", "thinking_finished": is_finished}
    empty = replace(empty, tokens=[replace(empty.tokens[0], logprob=-0.01)], extra=fields)
    assert [output.answer for output in Selection(select=select, keep=2).best_of([empty, answered])] == ["42", ""]


def test_the_votes_of_a_profile_share_one_time_limit(monkeypatch):
    """On this clock, each text takes a twentieth of a second, which is far below the limit for one text."""
    ticks = iter(np.arange(0, 100, 0.05))
    for module in (answers, selection):
        monkeypatch.setattr(module, "thread_time", lambda: next(ticks))
    [large] = Selection(select="vote", answer="regex:.+").best_of(candidates(*map(str, range(128))))
    assert "takes too long" in large.error
    assert next(ticks) < 1.2

    best_of = Selection(select="vote", answer="regex:.+").best_of
    failed = [bool(best_of(candidates("1", "2"))[0].error) for _ in range(4)]
    assert (failed[0], failed[-1]) == (False, True)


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
