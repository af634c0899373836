"""Filters and penalties: against transformers where it has them, else against tables worked by hand."""

import math

import numpy as np
import pytest
import torch
import transformers as hf
from hypothesis import example, given
from hypothesis import strategies as st

from decodecli import DecodeError
from decodecli.profiles.resolve import resolve
from tests.support.table import final_chances, log, one, outputs, table

FIVE = np.array([0.4, 0.3, 0.15, 0.1, 0.05])

WARPERS = {
    "temperature": (hf.TemperatureLogitsWarper, [0.3, 1.7]),
    "top_h": (hf.TopHLogitsWarper, [0.1, 0.4, 0.9]),
    "top_k": (hf.TopKLogitsWarper, [1, 40, 700]),
    "top_p": (hf.TopPLogitsWarper, [0.1, 0.6, 0.95]),
    "min_p": (hf.MinPLogitsWarper, [0.01, 0.3, 1.0]),
    "typical_p": (hf.TypicalLogitsWarper, [0.05, 0.5, 0.9]),
    "epsilon_cutoff": (hf.EpsilonLogitsWarper, [3e-4, 0.02, 0.9]),
    "eta_cutoff": (hf.EtaLogitsWarper, [3e-4, 0.02, 0.9]),
}


def kept(probabilities, **keys):
    return final_chances(log(probabilities), **keys).nonzero()[0].tolist()


def change(logits, history, **keys):
    """What the penalties add to each value, taking the last token to be untouched."""
    after = np.log(final_chances(logits, history, **keys)) - logits
    return (after - after[-1]).tolist()


def check_against_transformers(keys, seed):
    logits = (np.random.default_rng(seed).normal(size=3000) * (1 + seed % 4)).astype(np.float32)
    scores = torch.tensor(logits)[None]
    for key, value in keys.items():
        scores = WARPERS[key][0](value)(None, scores)
    ours = final_chances(logits, **keys)
    assert (ours > 0).tolist() == scores[0].isfinite().tolist()
    np.testing.assert_allclose(ours, scores[0].softmax(-1), atol=1e-5)


@pytest.mark.parametrize(("key", "value"), [(key, value) for key, (_, values) in WARPERS.items() for value in values])
def test_each_filter_keeps_transformers_tokens(key, value):
    for seed in range(8):
        check_against_transformers({key: value}, seed)


@pytest.mark.parametrize("seed", range(20))
def test_the_default_order_is_transformers(seed):
    chance = np.random.default_rng(seed)
    check_against_transformers(
        {key: chance.choice(values).item() for key, (_, values) in WARPERS.items() if chance.random() < 0.5}, seed
    )


def test_top_a():  # the floor is a * 0.16
    assert [kept(FIVE, top_a=a) for a in (0.3, 0.5, 1)] == [[0, 1, 2, 3, 4], [0, 1, 2, 3], [0, 1]]


def test_top_n_sigma():  # the deviation of [4, 3, 1, 0] is 1.58; a removed token is no part of it
    values = [math.e**4, math.e**3, math.e, 1, 0]
    assert [kept(values, top_n_sigma=n) for n in (0.6, 0.7, 1.9, 2.6)] == [[0], [0, 1], [0, 1, 2], [0, 1, 2, 3]]


def test_tail_free():  # second differences 0.05, 0.1 and 0: shares 1/3, 1 and 1
    assert [kept(FIVE, tfs=z) for z in (0.3, 0.4, 0.99)] == [[0], [0, 1], [0, 1]]
    assert kept([0.6, 0.4], tfs=0.5) == [0, 1]


def test_xtc_leaves_the_least_likely_top_choice():
    assert [kept(FIVE, xtc_probability=1, xtc_threshold=t) for t in (0.12, 0.35)] == [[2, 3, 4], [0, 1, 2, 3, 4]]


def test_xtc_fires_by_its_own_draw():
    keys = {"xtc_probability": 0.3, "xtc_threshold": 0.12, "max_new_tokens": 1000, "seed": 0}
    output, plain = (one(table(log(FIVE)), strategy="sample", **keys | more) for more in ({}, {"xtc_probability": 0}))
    assert 250 < sum(token.kept == 3 for token in output.tokens) < 350
    assert all(a.id == b.id for a, b in zip(output.tokens, plain.tokens, strict=True) if a.kept == 5)


def test_dynamic_temperature():  # [1/2, 1/4, 1/4] holds 1.5 of a possible 1.585 bits
    temperature = 0.5 + 1.5 * (1.5 / math.log2(3)) ** 2
    expected = np.array([0.5, 0.25, 0.25]) ** (1 / temperature)
    found = final_chances(log([0.5, 0.25, 0.25]), dynatemp_low=0.5, dynatemp_high=2, dynatemp_exponent=2)
    assert found == pytest.approx(expected / expected.sum())


def test_frequency_and_presence():
    keys, zeros = {"frequency_penalty": 0.5, "presence_penalty": 0.2, "prefix": "bbc"}, np.zeros(4)
    assert change(zeros, "a", **keys) == pytest.approx([0, -1.2, -0.7, 0], abs=1e-6)
    assert change(zeros, "a", **keys, count_prompt=True) == pytest.approx([-0.7, -1.2, -0.7, 0], abs=1e-6)
    assert change(zeros, "a", **keys, count_window=2) == pytest.approx([0, -0.7, -0.7, 0], abs=1e-6)


def test_the_repetition_window():
    found = change(np.array([2.0, 2, -2, 0]), "abc", repetition_penalty=2, repetition_window=2)
    assert found == pytest.approx([0, -1, -2, 0], abs=1e-6)


@pytest.mark.parametrize(
    ("history", "keys", "expected"),
    [
        ("abcab", {}, [0, 0, -1, 0, 0]),
        ("abcdabc", {}, [0, 0, 0, -2, 0]),
        ("abcdbcaabc", {}, [-1, 0, 0, -2, 0]),
        ("aaaaa", {}, [-4, 0, 0, 0, 0]),
        ("abcb", {}, [0, 0, 0, 0, 0]),
        ("abcb", {"dry_allowed_length": 1}, [0, 0, -1, 0, 0]),
        ("abcdabc", {"dry_sequence_breakers": "a"}, [0, 0, 0, -1, 0]),
        ("abcdabc", {"dry_sequence_breakers": "d"}, [0, 0, 0, 0, 0]),
        ("abcdabc", {"dry_window": 6}, [0, 0, 0, -1, 0]),
    ],
)
def test_dry(history, keys, expected):
    assert change(np.zeros(5), history, dry_multiplier=1, dry_base=2, **keys) == pytest.approx(expected, abs=1e-6)


def test_logit_bias_by_id_or_text():
    assert change(np.zeros(4), "a", logit_bias={0: 1.5, "c": -2}) == pytest.approx([1.5, 0, -2, 0], abs=1e-6)
    with pytest.raises(DecodeError, match="not one token"):
        outputs(table([0, 0]), logit_bias={"ab": 1})


def test_bad_words_are_never_completed():
    words = ["abc", [3, 0], [1, 3], 4]
    assert final_chances(np.zeros(5), "ab", bad_words=words).nonzero()[0].tolist() == [0, 1]
    assert final_chances(np.zeros(5), "b", bad_words=words).nonzero()[0].tolist() == [0, 1, 2]


def test_order_matters():
    keys = {"temperature": 2, "min_p": 0.2}
    assert kept([0.6, 0.3, 0.1], **keys) == [0, 1, 2]
    assert kept([0.6, 0.3, 0.1], **keys, order=["min_p", "temperature"]) == [0, 1]
    keys = {"strategy": "stratified", "special_token": 3, "first_temperature": 0, "second_temperature": 2, "min_p": 0.2}
    assert kept([0.6, 0.3, 0.1, 0.1], **keys, order=["min_p", "temperature"]) == [0, 1]


def test_stages_that_order_leaves_out_keep_their_side():
    keys = {"repetition_penalty": 2, "dry_multiplier": 1, "top_k": 5, "temperature": 2, "min_p": 0.1, "regex": "a"}
    [profile] = resolve({"strategy": "sample", "order": ["min_p", "dry", "temperature"], **keys})
    expected = ["regex", "repetition_penalty", "min_p", "dry_multiplier", "temperature", "top_k"]
    assert [stage.name for stage in profile.active_stages] == expected


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"order": ["topk"]}, "did you mean top_k"),
        ({"order": ["xtc", "xtc_probability"]}, "twice"),
        ({"xtc_threshold": 0.2}, "ignored without xtc_probability"),
        ({"dynatemp_low": 2, "dynatemp_high": 1}, "swap"),
        ({"keep": 2, "num_return_sequences": 3}, "needs select"),
        ({"strategy": "beam", "num_beam_groups": 3}, "must divide"),
        ({"strategy": "beam", "diversity_penalty": 1}, "num_beam_groups"),
    ],
)
def test_settings_that_make_no_sense(keys, message):
    with pytest.raises(DecodeError, match=message):
        resolve({"strategy": "sample", **keys})


SHARE = st.floats(0, 1)
FILTERS = {
    **dict.fromkeys(("top_p", "min_p", "top_a", "tfs", "xtc_probability"), SHARE),
    **dict.fromkeys(("typical_p", "top_h"), st.floats(0, 1, exclude_min=True)),
    **dict.fromkeys(("epsilon_cutoff", "eta_cutoff"), st.floats(0, 1, exclude_max=True)),
    **dict.fromkeys(("temperature", "top_n_sigma", "dry_multiplier"), st.floats(0, 1e300)),
    **dict.fromkeys(("frequency_penalty", "presence_penalty"), st.floats(-1e6, 1e6)),
    "repetition_penalty": st.floats(1e-6, 1e6),
    "dynatemp_high": st.floats(0, 1e6),
    "top_k": st.integers(0, 9),
}


@given(
    logits=st.lists(st.floats(-1e4, 1e4) | st.sampled_from([0, 1, -math.inf]), max_size=8),
    keys=st.fixed_dictionaries({}, optional=FILTERS),
    order=st.permutations(list(FILTERS)),
    strategy=st.sampled_from(["sample", "mirostat", "arithmetic", "stochastic_beam"]),
)
@example([1.0], {"temperature": 5e-324, "dynatemp_high": 5e-324, "top_h": 1.0, "top_n_sigma": 1.0}, [], "sample")
def test_filters_never_leave_nothing(logits, keys, order, strategy):
    output = one(table([0, *logits]), strategy=strategy, max_new_tokens=4, seed=0, order=order, **keys)
    assert output.error is None
    assert all(token.kept >= 1 and -math.inf < token.final_logprob <= 1e-6 for token in output.tokens)
    assert all(token.logprob > -math.inf for token in output.tokens)


@pytest.mark.parametrize("size", [10, 20, 100, 1000])
def test_a_sum_that_is_at_the_edge_on_paper_has_reached_it(size):
    for tenths in range(1, 10):
        assert len(kept([1 / size] * size, top_p=tenths / 10)) == size * tenths // 10


@pytest.mark.parametrize("keys", [{"min_p": 0.25}, {"epsilon_cutoff": 0.1}, {"top_a": 0.625}])
def test_a_token_that_is_at_the_floor_on_paper_stays(keys):
    assert kept(FIVE, **keys) == [0, 1, 2, 3]


def shares(*weights):
    return pytest.approx(np.array(weights) / sum(weights), abs=1e-6)


def test_p_less_keeps_what_is_as_likely_as_a_collision():
    assert final_chances(log(FIVE), p_less=True) == shares(0.4, 0.3, 0, 0, 0)  # The squares sum to 0.285.


@pytest.mark.parametrize("size", [3, 7, 1000, 50257])
def test_p_less_keeps_all_of_a_flat_distribution(size):
    assert one(table(np.full(size, 1.3)), strategy="sample", p_less=True, max_new_tokens=1).tokens[0].kept == size


def test_smoothing_by_hand():
    logits = [3.0, 2.0, 1.0, -np.inf]
    assert final_chances(logits, smoothing_factor=0.5) == shares(*np.exp([0, -0.5, -2]), 0)
    assert final_chances(logits, smoothing_factor=0.5, smoothing_curve=2.0) == shares(*np.exp([0, -0.5, -3]), 0)
    assert final_chances(logits, smoothing_factor=0.5, temperature=2.0) == shares(*np.exp([0, -0.125, -0.5]), 0)


def test_adaptive_p_by_hand():
    # The distances from 0.3 are 1, 0 and 2/3 of the width, so the values are 0, 5 and 7/3.
    assert final_chances(log([0.6, 0.3, 0.1]), adaptive_target=0.3) == shares(*np.exp([0, 5, 7 / 3]))


def test_adaptive_p_steers_by_the_probabilities_from_before_it():
    chances = np.array([0.5, 0.25, 0.15, 0.1])
    keys = {"adaptive_target": 0.4, "adaptive_decay": 0.5, "top_k": 3, "seed": 1, "prefix": "d", "max_new_tokens": 30}
    total, weight = 0.8, 2.0
    for token in one(table(log(chances)), strategy="sample", **keys).tokens[1:]:
        assert token.terms["adaptive_aim"] == pytest.approx(np.clip(0.8 - total / weight, 0, 1), abs=1e-6)
        total, weight = chances[token.id] / 0.9 + total / 2, 1 + weight / 2
    with pytest.raises(DecodeError, match="would ignore adaptive_target"):
        resolve("mirostat,adaptive_target=0.4")
