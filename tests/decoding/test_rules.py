"""What every strategy shares: penalties, stops, forced tokens, limits and failures."""

import math

import numpy as np
import pytest

from decodecli import DecodeError
from tests.support.table import EVERY_STRATEGY, log, markov, one, outputs, table

every_strategy = pytest.mark.parametrize("profile", EVERY_STRATEGY.values(), ids=EVERY_STRATEGY)


def alphabet(**more):
    """A model that is all but sure that each letter follows the one before. The tenth is EOS."""
    return table(np.roll(np.eye(10), 1, axis=1) * 60, eos=[9], **more)


def test_repetition_penalty_divides_or_multiplies():
    assert one(table([2.0, 1.9, 0]), (0,), repetition_penalty=1.5, max_new_tokens=1).token_ids == [1]
    assert one(table([-1.0, -1.4, -9]), (0,), repetition_penalty=1.5, max_new_tokens=1).token_ids == [1]


def test_a_short_row_has_no_padding_in_its_history():
    bench = table([2.0, 1.9, 0], eos=[0])
    short, _ = bench.generate([[2], [2] * 9], {"strategy": "greedy", "repetition_penalty": 1.5})
    assert (short.token_ids, short.finish_reason) == ([0], "eos")


def test_no_repeat_ngram_removes_only_the_repeat():
    [token] = one(table([0, 1, 9, 2]), "abcab", no_repeat_ngram_size=3, max_new_tokens=1).tokens
    assert (token.id, token.kept) == (3, 3)


@every_strategy
def test_any_eos_ends_an_output_and_the_minimum_holds_all_back(profile):
    bench = table([0, 0.1, 0.2, 30, 30, 30], eos=[3, 4, 5])
    assert [(len(found.tokens), found.finish_reason) for found in bench.generate("a", profile)] == [(1, "eos")]
    output = next(bench.generate("a", profile, min_new_tokens=4))
    assert [token > 2 for token in output.token_ids] == [False] * 4 + [True]


@every_strategy
@pytest.mark.parametrize(
    ("keys", "text", "length", "reason"),
    [
        ({}, "cdefghi", 8, "eos"),
        ({"max_new_tokens": 2}, "cd", 2, "length"),
        ({"max_length": 5}, "cde", 3, "length"),
        ({"stop_strings": ["fg", "e"]}, "cd", 3, "stop"),
        ({"stop_strings": ["ab", "bc"]}, "cdefghi", 8, "eos"),
        ({"stop_strings": ["c", "de"], "prefix": "cd"}, "cdefghi", 8, "eos"),
        ({"stop_strings": ["d", "g"], "min_new_tokens": 3}, "cdef", 5, "stop"),
        ({"stop_token_ids": [4]}, "cde", 3, "stop"),
        ({"stop_token_ids": [[1, 2], [2, 4], [4, 5]]}, "cdef", 4, "stop"),
        ({"stop_token_ids": [[3, 4]], "prefix": "cd"}, "cdefghi", 8, "eos"),
        ({"prefix": "g", "suppress_tokens": [6]}, "ghi", 4, "eos"),
        ({"forced_eos_token_id": 9, "max_new_tokens": 3, "min_new_tokens": 3}, "cd", 3, "eos"),
    ],
)
def test_endings(profile, keys, text, length, reason):
    [output] = alphabet().generate("ab", profile, **keys)
    assert (output.text, len(output.tokens), output.finish_reason) == (text, length, reason)


@every_strategy
def test_a_prefix_is_scored_and_may_differ_by_prompt(profile):
    chain = markov(5, 0)
    prompts = [{"prompt": "a", "prefix": "ed"}, "a"]
    first, second = table(chain).generate(prompts, profile, prefix="b", max_new_tokens=4)
    assert (first.text[:2], second.text[:1]) == ("ed", "b")
    assert [token.logprob for token in first.tokens[:2]] == pytest.approx([chain[0, 4], chain[4, 3]], abs=1e-5)
    assert [token.forced for token in first.tokens] == [True, True, False, False]


@every_strategy
def test_a_full_window_ends_only_its_own_row(profile):
    found = table(markov(5, 0), window=16).generate(["a" * 12, "a", "a" * 16, "a" * 17], profile, max_new_tokens=10)
    full, short, exact, refused = found
    assert [(len(one.tokens), one.finish_reason) for one in (full, short, exact)] == [
        (4, "context"),
        (10, "length"),
        (0, "context"),
    ]
    assert all(word in refused.error for word in ("17", "16", "truncate='left'"))


@pytest.mark.parametrize(("side", "kept"), [("left", list(range(5, 17))), ("right", list(range(12)))])
def test_truncation_is_asked_for_and_reported(side, kept):
    [output] = table(np.zeros(20), window=16).generate([list(range(17))], truncate=side, max_new_tokens=4)
    assert (output.prompt_ids, len(output.tokens)) == (kept, 4)
    assert output.notes == [f"the prompt was cut on the {side}, from 17 tokens to 12"]


@every_strategy
@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_nan_names_the_prompt_step_and_dtype(profile, poison):
    bench = table(lambda tokens: [0, 1, 2, poison if tokens[0] == 1 and len(tokens) == 3 else 0])
    good, bad, also_good = bench.generate(["a", "b", "c"], profile, max_new_tokens=5)
    assert (bad.finish_reason, len(bad.tokens)) == ("error", 2)
    assert all(word in bad.error for word in ("prompt 2", "step 3", "NaN", "float32"))
    assert len(good.tokens) == len(also_good.tokens) == 5


@every_strategy
def test_running_out_of_tokens_names_the_step_and_the_cause(profile):
    [output] = table([0, 1, 2]).generate("a", profile, no_repeat_ngram_size=1)
    assert "step 3: no token is left after no_repeat_ngram_size" in output.error


@pytest.mark.parametrize(
    "keys", [{"suppress_tokens": [3]}, {"stop_token_ids": [[0, 3]]}, {"forced_eos_token_id": 3}, {"special_token": 3}]
)
def test_ids_outside_the_model_are_refused_at_the_call(keys):
    with pytest.raises(DecodeError, match="token id 3 is outside this model's range, 0 to 2"):
        table([0, 1, 2], eos=[2]).generate("a", {"strategy": "stratified", **keys})


def test_speed_counts_tokens_produced():
    output = one(alphabet(), "g", max_new_tokens=1000)
    seconds = output.timing.prefill_seconds + output.timing.decode_seconds
    assert output.timing.tokens_per_second * seconds == pytest.approx(3)


def test_an_impossible_score_is_null():
    [record] = (output.to_dict() for output in outputs(table(log([1, 0])), prefix="b", max_new_tokens=1))
    assert record["logprob"] is record["tokens"][0]["logprob"] is None
