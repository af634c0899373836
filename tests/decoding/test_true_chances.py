"""Methods that backtrack, look ahead or resample still draw each token with the probability that its record states."""

import math
from collections import Counter, defaultdict
from dataclasses import replace

import numpy as np
import pytest
from pydantic import Field
from scipy.stats import chi2

from decodecli.decoding import draws
from decodecli.plugin import Method
from tests.support.table import log, markov, one, outputs, pieces_table, table

UNIFORM = log([1 / 3] * 3)


def assert_follows_its_records(found, steps, size=3):
    """One chi-square test over all situations. A situation is the tokens before a step and those taken back there."""
    counts, stated = defaultdict(Counter), defaultdict(dict)
    for output in found:
        assert output.error is None
        for step in steps(output):
            token = output.tokens[step]
            situation = tuple(output.token_ids[:step]), frozenset(token.terms.get("taken_back_ids", ()))
            counts[situation][token.id] += 1
            assert stated[situation].setdefault(token.id, token.final_logprob) == pytest.approx(token.final_logprob)
    statistic = freedom = 0
    for situation, seen in counts.items():
        total = seen.total()
        expected = {token: total * math.exp(logprob) for token, logprob in stated[situation].items()}
        if total >= 30:
            never_drawn = total - sum(expected.values())
            statistic += sum((seen[token] - mean) ** 2 / mean for token, mean in expected.items()) + never_drawn
            freedom += len(expected) - (never_drawn < 1e-3)
    assert freedom >= size - 1
    assert chi2.sf(statistic, freedom) > 0.001


def after_the_last_retry(output):
    """Earlier tokens are conditioned on not having been rejected. In these tests, nothing rejects the later ones."""
    retried = [step for step, token in enumerate(output.tokens) if "retries" in token.terms]
    return range(retried[-1], len(output.tokens)) if retried else ()


@pytest.mark.parametrize("strategy", ["sample", "arithmetic", "mirostat"])
def test_the_token_after_a_ban_is_uniform(strategy):
    found = outputs(
        table(UNIFORM), "a", strategy, banned_strings=["ab"], max_new_tokens=2, num_return_sequences=3000, seed=0
    )
    assert sum("retries" in output.tokens[0].terms for output in found) == pytest.approx(3000 / 9, rel=0.15)
    assert_follows_its_records(found, after_the_last_retry)


@pytest.mark.parametrize(
    "keys",
    [
        {"top_k": 2},  # A ban lets a third token in, whose random number has not lost to the banned one's.
        {"strategy": "stratified", "special_token": 2, "first_temperature": 2.0},
        {"xtc_probability": 0.0, "temperature": 2.0, "prompt_lookup_num_tokens": 2},
    ],
    ids=str,
)
def test_a_retry_draws_afresh_under_other_stages(keys):
    settings = {"strategy": "sample", "banned_strings": ["aa", "ab"], "max_new_tokens": 2, "seed": 0} | keys
    found = table(log([0.5, 0.3, 0.2])).generate("abab", settings, num_return_sequences=1200)
    assert_follows_its_records(found, after_the_last_retry)


def test_a_plug_in_that_backtracks_gets_new_random_numbers(register):
    @register
    class OnceMore(Method):
        key = "once_more"
        needs_one_path = True
        once_more: bool = Field(False)

        def after_token(self, child):
            if child.text == "ab" and not child.job.memo.get("done"):
                child.job.memo["done"] = True
                return child.ancestor(0)
            return child

    found = outputs(table(UNIFORM), "a", "sample", once_more=True, max_new_tokens=2, num_return_sequences=1800, seed=0)
    assert_follows_its_records(found, after_the_last_retry)


@pytest.mark.parametrize(
    "keys",
    [
        {"prompt_lookup_num_tokens": 3},
        {"token_healing": True},
        {"strategy": "arithmetic"},
        {"strategy": "mirostat", "mirostat_tau": 1.0},
        {"adaptive_target": 0.3},
        {"guidance_scale": 2.0, "negative_prompt": "b"},
        {"regex": "[ab]c?[abc]*"},
    ],
    ids=str,
)
def test_methods_that_look_ahead_or_keep_a_state(keys):
    chain = np.pad(markov(3, 1, spread=0.7), (0, 1), constant_values=-50)
    settings = {"strategy": "sample", "max_new_tokens": 3, "seed": 0} | keys
    found = table(chain, eos=(3,)).generate("abcabca", settings, num_return_sequences=700)
    assert_follows_its_records(found, lambda output: range(len(output.tokens)))


def test_a_plug_in_that_backtracks_for_ever_is_stopped(register):
    @register
    class Never(Method):
        key = "never"
        never: bool = False

        def after_token(self, child):
            return child.parent

    assert "never backtracked 2,051 times" in one(table(UNIFORM), never=True).error


def test_a_record_that_reused_its_random_numbers_is_still_explained(monkeypatch):
    bench = table(UNIFORM)
    with monkeypatch.context() as patch:  # This is how version 0.1 decoded.
        patch.setattr(draws.Draws, "retry", lambda self, step: None)
        found = outputs(bench, "a", "sample", banned_strings=["ab"], max_new_tokens=6, num_return_sequences=20, seed=0)
    retried = [output for output in found if "taken_back" in output.tokens[0].terms]
    assert retried
    for output in retried:
        explanation = bench.explain(replace(output), 1)
        assert (explanation.reproduced, explanation.token) == (True, output.tokens[0])


WORDS = ["<end>", " States", " of", " America", " Nations", " New", " York", " Delhi", *" SNtaesofAmricYkwDlhn"]


@pytest.mark.parametrize("strategy", ["greedy", "sample", "arithmetic"])
@pytest.mark.parametrize(
    ("choices", "banned"), [([" States of America", " Nations"], "America"), ([" New York", " New Delhi"], "new york")]
)
def test_a_dead_end_makes_it_go_back_further(strategy, choices, banned):
    logits = np.zeros(len(WORDS))
    logits[[1, 2, 3, 5, 6]] = 20
    bench = table(logits, eos=(0,), letters=pieces_table(WORDS, logits, (0,))._model.tokenizer)
    shown = []
    keys = {"strategy": strategy, "choices": choices, "banned_strings": [banned], "seed": 0}
    [output] = bench.generate(" of", keys, watch=lambda found: shown.append(next(found).text))
    assert (output.text, output.error) == (choices[1], None)
    assert all(output.text.startswith(text) for text in shown)
    assert bench.explain(output, 1).reproduced
    [hopeless] = bench.generate(" of", keys | {"choices": choices[:1]})
    assert "no token is left after banned_strings" in hopeless.error
