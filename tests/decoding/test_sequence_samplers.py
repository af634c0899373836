"""Stochastic beam search, arithmetic sampling, Mirostat and selection."""

import math
from collections import Counter

import numpy as np
import pytest
from sacrebleu import sentence_chrf

from tests.support.real import GPT2, real_bench
from tests.support.table import assert_fits, log, markov, one, outputs, sequences, table

CHAIN = markov(3, 4, spread=0.6)
CHANCES = {tokens: math.exp(total) for tokens, total in sequences(CHAIN, 0, 3, eos=[2]).items()}


def runs(strategy, count, seeds):
    bench, keys = table(CHAIN, eos=[2]), {"max_new_tokens": 3, "num_return_sequences": count}
    return [
        [tuple(output.token_ids) for output in outputs(bench, (0,), strategy, seed=seed, **keys)]
        for seed in range(seeds)
    ]


def tallied(found):
    counts = Counter(found)
    assert set(counts) <= set(CHANCES)
    return [counts[tokens] for tokens in CHANCES]


@pytest.mark.slow
def test_stochastic_beam_samples_without_replacement():
    found = runs("stochastic_beam", 2, 1500)
    assert all(first != second for first, second in found)
    assert_fits(tallied(first for first, _ in found), list(CHANCES.values()))
    seconds = [sum(q * p / (1 - q) for other, q in CHANCES.items() if other != tokens) for tokens, p in CHANCES.items()]
    assert_fits(tallied(second for _, second in found), seconds)


def test_a_wider_stochastic_beam_only_adds_outputs():
    [every], [few] = runs("stochastic_beam", 40, 1), runs("stochastic_beam", 3, 1)
    assert (sorted(every), every[:3]) == (sorted(CHANCES), few)


@pytest.mark.slow
def test_each_arithmetic_sample_is_an_ordinary_one():
    found = runs("arithmetic", 3, 700)
    for place in range(3):
        assert_fits(tallied(samples[place] for samples in found), list(CHANCES.values()))


def test_arithmetic_samples_are_evenly_spread():
    [found] = runs("arithmetic", 500, 1)
    assert tallied(found) == pytest.approx([500 * p for p in CHANCES.values()], abs=1)


def test_arithmetic_estimates_vary_less():
    def variance(strategy):
        return np.var([np.mean([tokens.count(1) for tokens in found]) for found in runs(strategy, 16, 60)])

    assert variance("arithmetic") < variance("sample") / 3


def test_arithmetic_codes_never_run_out_of_digits():
    output = one(table([0.0] * 4), strategy="arithmetic", seed=0, max_new_tokens=800)
    assert_fits(np.bincount(output.token_ids[100:]), [1] * 4)


def test_mirostat_follows_its_update_rule():
    chances, keys = np.array([0.5, 0.25, 0.125, 0.0625, 0.0625]), {"mirostat_tau": 1.2, "mirostat_eta": 0.7}
    output, mu = one(table(log(chances)), strategy="mirostat", seed=0, prefix="e", **keys), 2.4
    for token in output.tokens[1:]:
        head = chances[: max(1, (-np.log2(chances) <= mu).sum())]
        assert (token.kept, token.terms["mu"]) == (len(head), pytest.approx(mu, abs=1e-4))
        mu -= 0.7 * (-math.log2(chances[token.id] / head.sum()) - 1.2)


@pytest.mark.real
def test_mirostat_holds_its_target_on_a_real_model():
    profiles = [{"strategy": "mirostat", "mirostat_tau": tau} for tau in (2, 4, 6)]
    found = real_bench(GPT2).generate("The harbour", profiles, seed=0, min_new_tokens=250, max_new_tokens=250)
    bits = [-np.mean([token.final_logprob for token in output.tokens[50:]]) / math.log(2) for output in found]
    assert bits == pytest.approx([2, 4, 6], abs=0.3)


def test_later_groups_avoid_earlier_ones():
    keys = {"num_beams": 3, "num_beam_groups": 3, "num_return_sequences": 3, "max_new_tokens": 1}
    found = outputs(table(log([0.5, 0.3, 0.15, 0.05])), (0,), "beam", diversity_penalty=0.6, **keys)
    assert [output.text for output in found] == ["a", "b", "a"]
    assert found[2].score == pytest.approx(math.log(0.5) - 0.6)


def mean_chrf(output, pool):
    return np.mean([sentence_chrf(output.text, [other.text]).score for other in pool if other is not output])


@pytest.mark.parametrize("strategy", ["sample", "arithmetic", "stochastic_beam"])
@pytest.mark.parametrize(
    ("select", "merit"),
    [
        ("logprob", lambda output, pool: output.logprob),
        ("mean_logprob", lambda output, pool: output.logprob / len(output.tokens)),
        ("mbr", mean_chrf),
    ],
)
def test_selection_keeps_the_best_of_the_same_samples(strategy, select, merit):
    bench, keys = table(markov(5, 1, 0.7), eos=[4]), {"seed": 0, "num_return_sequences": 12, "max_new_tokens": 8}
    pool, best = outputs(bench, (0,), strategy, **keys), outputs(bench, (0,), strategy, select=select, keep=3, **keys)
    expected = sorted(pool, key=lambda output: -merit(output, pool))[:3]
    assert [output.index for output in best] == [0, 1, 2]
    assert [output.score for output in best] == pytest.approx([merit(output, pool) for output in expected])
    assert (best[0].text, best[0].sample) == (expected[0].text, expected[0].sample)
