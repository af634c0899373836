"""Beam and contrastive search, against enumeration and slow loops written from their definitions."""

import math
from itertools import pairwise

import pytest
import torch

from tests.support import tiny
from tests.support.table import assert_fits, log, markov, one, outputs, sequences, table


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("penalty", "norm"), [(0, "power"), (1, "power"), (2, "gnmt"), (-1, "power")])
def test_exhaustive_beam_equals_enumeration(seed, penalty, norm):
    chain = markov(4, seed)
    scores = {
        tokens: total / (len(tokens) if norm == "power" else (5 + len(tokens)) / 6) ** penalty
        for tokens, total in sequences(chain, 0, 4, eos=[3]).items()
    }
    keys = {"num_beams": 128, "num_return_sequences": 128, "length_penalty": penalty, "length_norm": norm}
    found = outputs(table(chain, eos=[3]), (0,), "beam", max_new_tokens=4, **keys)
    assert {tuple(output.token_ids): output.score for output in found} == pytest.approx(scores, abs=1e-4)
    assert [output.score for output in found] == sorted((output.score for output in found), reverse=True)
    assert [output.index for output in found] == list(range(len(scores)))
    assert found[0].notes == [f"only {len(scores)} of the 128 outputs asked for exist"]


@pytest.mark.parametrize("length", [2, 200])
def test_the_prompt_is_no_part_of_the_length_penalty(length):
    bench = table(lambda tokens: log([0.5, 0.3, 0.2] if len(tokens) < length + 2 else [0.3, 0.2, 0.5]), eos=[2])
    output = one(bench, [0] * length, "beam", num_beams=2)
    assert (output.token_ids, output.score) == ([0, 0, 2], pytest.approx(-0.6931, abs=1e-4))


def test_early_stopping_rules():
    # Ending is likely at first, and hard later, when every further token is nearly free.
    bench = table(lambda tokens: log([0.2, 0.1, 0.7] if len(tokens) < 3 else [0.999, 0.0009, 0.0001]), eos=[2])
    lengths = {
        rule: len(one(bench, strategy="beam", num_beams=2, early_stopping=rule, max_new_tokens=30).tokens)
        for rule in (True, False, "never")
    }
    assert lengths == {True: 1, False: 1, "never": 30}


def test_beam_looks_further_down_when_stops_end_too_many():
    bench = table(log([0.3, 0.25, 0.2, 0.15, 0.06, 0.04]))
    keys = {"stop_strings": list("abcd"), "early_stopping": "never", "length_penalty": 3, "max_new_tokens": 3}
    assert one(bench, strategy="beam", num_beams=2, **keys).token_ids == [4, 4, 0]


def test_beam_penalises_log_probabilities_without_renormalising():
    output = one(table(log([0.6, 0.4])), (0,), "beam", num_beams=1, repetition_penalty=1.5, max_new_tokens=1)
    assert (output.token_ids, output.score) == ([0], pytest.approx(1.5 * math.log(0.6)))


def test_a_forced_token_adds_nothing_to_the_sum():
    output = one(table(log([0.9, 0.1])), (0,), "beam", prefix="b", max_new_tokens=2, length_penalty=0)
    assert output.score == pytest.approx(math.log(0.9))
    assert output.logprob == pytest.approx(math.log(0.09))


def test_a_sampled_beam_token_keeps_its_own_score():
    chain = markov(12, 0, spread=0.3)
    keys = {"do_sample": True, "num_beams": 2, "num_return_sequences": 2, "seed": 0, "max_new_tokens": 12}
    for output in outputs(table(chain), (0,), "beam", **keys):
        assert output.score * 12 == pytest.approx(output.logprob, abs=1e-4)


def test_beam_draws_differ_from_step_to_step():
    output = one(table([0.0] * 20), strategy="beam", do_sample=True, num_beams=1, seed=0, max_new_tokens=20)
    assert len(set(output.token_ids)) > 5


@pytest.mark.slow
def test_beam_sampling_draws_without_replacement_then_ranks():
    p, bench = [0.4, 0.3, 0.2, 0.1], table(log([0.4, 0.3, 0.2, 0.1]))
    expected, counts = [0.0] * 4, [0] * 4
    for first in range(4):
        for second in set(range(4)) - {first}:
            expected[min(first, second)] += p[first] * p[second] / (1 - p[first])
    for seed in range(600):
        counts[one(bench, strategy="beam", do_sample=True, num_beams=1, max_new_tokens=1, seed=seed).token_ids[0]] += 1
    assert_fits(counts, expected)


@pytest.mark.parametrize("do_sample", [False, True])
def test_penalties_apply_to_reordered_beams(do_sample):
    keys = {"num_beams": 4, "num_return_sequences": 4, "no_repeat_ngram_size": 2, "suppress_tokens": [4], "seed": 0}
    for output in outputs(table(markov(6, 2)), (0, 1), "beam", do_sample=do_sample, max_new_tokens=10, **keys):
        history = [0, 1, *output.token_ids]
        assert len(set(pairwise(history))) == 11
        assert 4 not in history


def test_contrastive_without_its_penalty_is_greedy():
    bench = tiny.tiny_bench("llama")
    assert one(bench, "w4 w5", "contrastive", penalty_alpha=0).token_ids == one(bench, "w4 w5").token_ids


@pytest.mark.parametrize("family", ["gpt2", "llama", "mamba", "t5", "bart"])
@pytest.mark.parametrize("layer", [-1, 0, 1])
def test_contrastive_follows_the_paper(family, layer):
    keys = {"hidden_layer": layer, "penalty_alpha": 0.4, "max_new_tokens": 6, "suppress_tokens": [tiny.EOS]}
    output = one(tiny.tiny_bench(family), "w4 w9 w20", "contrastive", **keys)
    model, history, source = tiny.reference(family), output.prompt_ids, ()
    if model.config.is_encoder_decoder:
        history, source = [model.generation_config.decoder_start_token_id], output.prompt_ids
    for token in output.tokens:
        logits = tiny.plain_forward(model, history, source)[0][-1].index_fill(0, torch.tensor(tiny.EOS), -math.inf)
        scores = {}
        for chance, candidate in zip(*logits.softmax(-1).topk(4), strict=True):
            hidden = tiny.plain_forward(model, [*history, int(candidate)], source)[1][layer]
            scores[int(candidate)] = float(0.6 * chance - 0.4 * torch.cosine_similarity(hidden[-1], hidden[:-1]).max())
        assert token.id == max(scores, key=scores.get)
        assert token.terms["contrastive_score"] == pytest.approx(scores[token.id], abs=1e-4)
        history = [*history, token.id]
    assert len(output.tokens) == 6


def test_a_group_that_reaches_a_dead_end_leaves_the_others_their_outputs():
    chain = log([[0, 0.9, 0.1], [0, 1, 0], [0, 0, 1]])
    keys = {"num_beams": 2, "num_beam_groups": 2, "diversity_penalty": 9.0, "max_new_tokens": 3}
    assert one(table(chain), "a", "beam", bad_words=[[1, 1]], **keys).text == "ccc"
    assert "no token is left" in one(table(chain), "a", "beam", bad_words=[[1, 1], [2, 2]], **keys).error
