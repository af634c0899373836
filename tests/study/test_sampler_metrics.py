"""The metrics by which samplers are compared: entropy after the stages, and self-BLEU."""

import random
from statistics import fmean
from typing import ClassVar

import pytest
import sacrebleu

import decodecli
from decodecli.plugin import Column, Method
from tests.support.command import decode


def record(*entropies, **fields):
    tokens = [{"text": "a", "label": "a", "final_entropy": one} for one in entropies]
    return {"schema": 1, "runtime": {"model": "m"}, "text": "a b", "tokens": tokens, **fields}


def value(records, metric, **options):
    return decodecli.report(records, **options).profiles[0].metrics[metric].value


def test_entropy_is_the_mean_over_the_tokens_that_have_one():
    records = [record(1.0, None, 2.0, 3.0), record(0), record(None), record(9.0, error="it failed")]
    assert value(records, "entropy") == 1.5
    assert decodecli.report(records).better["entropy"] is None


def test_records_without_a_final_entropy_have_no_such_metric(save):
    older = record() | {"tokens": [{"text": "a", "label": "a", "entropy": 3.0}]}
    decode("report", save([older]), "--sort", "entropy").refused("no value for the metric entropy")


def test_a_winner_by_entropy_needs_a_direction(save):
    saved = save([record(1.0, profile="low"), record(2.0, profile="high")])
    decode("report", saved, "--best", "entropy").refused("entropy:max")
    assert decodecli.report(saved, best="entropy:max").winner == "high"


def test_a_plugins_field_named_entropy_keeps_its_meaning(save, register):
    saved = save([record(1.0, profile="a", entropy=7), record(2.0, profile="b", entropy=5)])
    shown = decode("report", saved)
    assert (value(saved, "entropy"), shown.err) == (7, "")
    assert "entropy: mean per output" in shown.out

    class Spread(Method):
        key = "spread"
        order = 990
        record_columns: ClassVar = {"entropy": Column("spread", "of the words", "lower")}
        spread: bool = False

    register(Spread)
    assert decodecli.report(saved, best="entropy").winner == "b"
    assert "spread: of the words" in decode("report", saved).out


@pytest.mark.parametrize("seed", range(20))
def test_self_bleu_is_sacrebleus_sentence_bleu_against_the_other_samples(seed):
    rng = random.Random(seed)
    words = "abcdefghijklmnop"[: rng.choice([2, 4, 16])]
    prompts = [[" ".join(rng.choices(words, k=rng.randint(1, 12))) for _ in range(size)] for size in (2, 3, 7)]

    def expected(texts):
        others = ([*texts[:at], *texts[at + 1 :]] for at in range(len(texts)))
        return fmean(sacrebleu.sentence_bleu(*pair, tokenize="none").score for pair in zip(texts, others, strict=True))

    records = [{"id": n, "index": at, "text": text} for n, own in enumerate(prompts) for at, text in enumerate(own)]
    assert value(records, "self_bleu") == pytest.approx(fmean(map(expected, prompts)))


def test_self_bleu_needs_two_answers_to_a_prompt(save):
    alone = [{"id": 1, "text": "a b"}, {"id": 1, "text": " "}, {"id": 2, "text": "a b"}]
    decode("report", save(alone), "--sort", "self-BLEU").refused("no value for the metric self_bleu")
    equal = [{"id": 3, "index": at, "text": "c d e"} for at in range(2)]
    assert value([*alone, *equal], "self_bleu") == pytest.approx(100)
