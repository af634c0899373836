"""Sampling and stratified sampling, on tables whose probabilities are known."""

import math

import numpy as np
import pytest

from decodecli import DecodeError
from decodecli.decoding.draws import Draws, open_unit_interval
from decodecli.decoding.options import Options
from tests.support.table import assert_fits, drawn, log, markov, one, outputs, table

HALVING = log([0.5, 0.25, 0.125, 0.125])
SIX = np.array([0.05, 0.3, 0.1, 0.25, 0.2, 0.1])


def first_token(bench, strategy="sample", **keys):
    return one(bench, strategy=strategy, max_new_tokens=1, **{"seed": 0, **keys}).tokens[0]


@pytest.mark.parametrize(("top_p", "kept"), [(0, 1), (1e-9, 1), (0.74, 2), (0.76, 3), (1, 4)])
def test_top_p_keeps_tokens_while_the_mass_before_them_is_below_p(top_p, kept):
    assert first_token(table(HALVING), "top_p", top_p=top_p).kept == kept


def test_top_p_sees_what_top_k_left_renormalised():
    assert first_token(table(HALVING), top_k=2, top_p=0.6).kept == 1


def test_top_k_keeps_exactly_k_and_ties_go_to_the_lowest_id():
    bench = table([1, 5, 5, 5])
    assert drawn(bench, top_k=1, draws=50).tolist() == [0, 50, 0, 0]
    assert drawn(bench, top_k=2, draws=50).nonzero()[0].tolist() == [1, 2]
    assert first_token(bench, "greedy").id == 1


@pytest.mark.parametrize("top_k", [0, 4, 1000])
def test_top_k_can_be_off(top_k):
    assert first_token(table(HALVING), top_k=top_k).kept == 4


@pytest.mark.parametrize("temperature", [0, 1e-4, 1e-46])
def test_tiny_temperatures_pick_the_largest(temperature):
    bench = table(np.array([-100, -99, -101], np.float16))
    assert {first_token(bench, temperature=temperature, seed=seed).id for seed in range(20)} == {1}


@pytest.mark.parametrize("temperature", [-1, math.nan, math.inf])
def test_impossible_temperatures_are_refused(temperature):
    with pytest.raises(DecodeError, match="temperature"):
        first_token(table(HALVING), temperature=temperature)


def test_no_noise_revives_a_removed_token():
    extremes = open_unit_interval(np.array([0, 2**64 - 1], np.uint64))
    assert np.isfinite(np.log(-np.log(extremes))).all()
    options = Options.dense(np.array([-np.inf, -1e30], np.float32))
    assert {Draws(seed, [0], 0).choose(options, 0) for seed in range(100)} == {1}


def test_logprob_is_raw_and_final_logprob_is_what_was_drawn_from():
    found = outputs(table([0, math.log(3)]), (0,), "sample", temperature=0.5, seed=0, max_new_tokens=8)
    token = next(token for token in found[0].tokens if token.id == 1)
    assert (token.logprob, token.final_logprob) == pytest.approx((-0.2877, -0.1054), abs=1e-4)
    assert (token.rank, token.kept) == (1, 2)
    assert token.entropy == pytest.approx(-(0.25 * math.log(0.25) + 0.75 * math.log(0.75)))


def test_there_is_no_hidden_top_k():
    assert np.count_nonzero(drawn(table(np.zeros(200)), "top_p", top_p=0.9, draws=400)) > 50


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({}, SIX),
        ({"temperature": 2.0}, SIX**0.5),
        ({"top_k": 4}, SIX * [0, 1, 1, 1, 1, 0]),
        ({"top_p": 0.7}, SIX * [0, 1, 0, 1, 1, 0]),
        ({"top_p": 0.7, "temperature": 0.5}, SIX**2 * [0, 1, 0, 1, 0, 0]),
    ],
)
def test_draws_have_the_stated_probabilities(keys, expected):
    assert_fits(drawn(table(log(SIX)), **keys), expected)


def test_stratified_draws_have_the_stated_probabilities():
    share = 1 / (1 + (0.85 / 0.15) ** (1 / 3))
    others = np.array([0, 0.3, 0, 0.25, 0.2, 0]) ** 2
    expected = np.array([1 / 3, 0, 2 / 3, 0, 0, 0]) * share + others / others.sum() * (1 - share)
    keys = {"special_token": [0, "c"], "first_temperature": 3.0, "second_temperature": 0.5, "top_k": 3}
    assert_fits(drawn(table(log(SIX)), "stratified", **keys), expected)
    terms = first_token(table(log(SIX)), "stratified", **keys).terms
    assert terms == pytest.approx({"special_before": 0.15, "special_after": share})


@pytest.mark.parametrize(("special", "chosen"), [([1, 3], {1, 3}), ([0, 1], {2, 3, 4, 5})])
def test_stratified_at_temperature_zero_takes_the_likelier_stratum(special, chosen):
    counts = drawn(table(log(SIX)), "stratified", special_token=special, first_temperature=0, draws=200)
    assert set(counts.nonzero()[0]) == chosen


@pytest.mark.parametrize("suppressed", [1, 3])
def test_stratified_never_revives_a_suppressed_token(suppressed):
    keys = {"first_temperature": 10, "second_temperature": 10, "suppress_tokens": [suppressed]}
    counts = drawn(table(HALVING, eos=[3]), "stratified", draws=300, **keys)
    assert (counts == 0).nonzero()[0].tolist() == [suppressed]


def test_truncation_leaves_the_special_tokens_chance_alone():
    def chance(**keys):
        keys |= {"first_temperature": 10, "second_temperature": 10, "num_return_sequences": 20, "max_new_tokens": 1}
        found = outputs(table(HALVING, eos=[3]), (0,), "stratified", seed=0, **keys)
        return next(math.exp(output.tokens[0].final_logprob) for output in found if output.token_ids == [3])

    assert chance(top_k=1) == pytest.approx(chance()) == pytest.approx(1 / (1 + 7**0.1))


def test_neutral_stratified_equals_plain_sampling():
    bench, keys = table(markov(6, 1), eos=[5]), {"seed": 3, "num_return_sequences": 30}
    plain, stratified = (outputs(bench, (0,), strategy, **keys) for strategy in ("sample", "stratified"))
    assert [output.token_ids for output in plain] == [output.token_ids for output in stratified]


def test_profiles_with_one_seed_part_only_where_their_settings_do():
    bench = table(log(SIX))
    plain, cut = (one(bench, strategy="sample", seed=5, top_k=top_k).token_ids for top_k in (0, 5))
    assert 0 in plain
    assert [a == b for a, b in zip(plain, cut, strict=True)] == [token != 0 for token in plain]


def test_without_a_seed_each_prompt_gets_one_that_replays_it():
    bench = table(log(SIX))
    first, second = bench.generate(["a", "a"], {"strategy": "sample"})
    assert first.seed != second.seed
    assert next(bench.generate("a", first.settings)).token_ids == first.token_ids


def test_draws_are_pinned():
    """Saved seeds depend on these numbers. They must never change."""
    draws, ids = Draws(7, [464, 1266], 2), np.array([0, 1, 50256])
    assert draws.uniform(3, ids).tolist() == [0.3385968169643859, 0.9768819687298643, 0.1385896842381008]
    assert draws.uniform(3, ids, [5, 6]).tolist() == [0.6991497337652545, 0.29701566213729735, 0.4399477797387016]
    assert draws.uniform(3, ids, "xtc").tolist() == [0.83216343704421, 0.9280287116147677, 0.04405311173354176]
    assert one(table(log(SIX)), strategy="sample", seed=1, max_new_tokens=24).text == "abdcebbeedbcbdebdeddbceb"


@pytest.mark.parametrize(
    ("keys", "chances"),
    [
        ({}, [0.5, 0.25, 0.125, 0.125]),
        ({"top_k": 2}, [2 / 3, 1 / 3]),
        ({"temperature": 0.5, "min_p": 0.2}, [0.8, 0.2]),
        ({"temperature": 0}, [1]),
        ({"strategy": "greedy"}, [1]),
        ({"strategy": "beam", "num_beams": 2}, [1]),
    ],
)
def test_final_entropy_is_that_of_the_distribution_drawn_from(keys, chances):
    token = first_token(table(HALVING), **keys)
    assert token.final_entropy == pytest.approx(-sum(p * math.log(p) for p in chances), rel=1e-5, abs=0)
    assert token.to_dict()["final_entropy"] == token.final_entropy


def test_a_forced_or_scored_token_has_no_final_entropy():
    bench = table(HALVING)
    [scored] = bench.score([{"prompt": "a", "reference": "b"}])
    for token in first_token(bench, prefix="b"), scored.tokens[0]:
        assert "final_entropy" not in token.to_dict()
