import math
from dataclasses import replace

import numpy as np
import pytest

from decodecli import DecodeError
from tests.support.table import log, markov, table

LENGTH = 64
FILLERS = 4  # The tokens a to d mean nothing. Then come these:
GOOD, BAD, RIGHT, WRONG = range(FILLERS, FILLERS + 4)
RULE = {"grade": "regex:[gh]$", "reference": "g"}


def planted(step, after_good=0.9, after_bad=0.1):
    """Only the token at `step` affects the answer, which is the last token."""

    def logits(tokens):
        row = np.zeros(FILLERS + 4)
        if len(tokens) == step:
            row[[GOOD, BAD]] = 0.9, 0.1
        elif len(tokens) == LENGTH:
            chance = after_good if GOOD in tokens else after_bad
            row[[RIGHT, WRONG]] = chance, 1 - chance
        else:
            row[:FILLERS] = 0.4, 0.3, 0.2, 0.1
        return log(row)

    return table(logits)


def wrong_output(bench, step, seed):
    tokens = np.random.default_rng(seed).integers(FILLERS, size=LENGTH).tolist()
    tokens[step - 1], tokens[-1] = BAD, WRONG
    [output] = bench.generate([0], "sample", seed=seed, max_new_tokens=LENGTH)
    return bench.branch(output, 1, tokens)


def examine(bench, output, **options):
    [result] = bench.outcomes(output, **options)
    assert result.error is None
    return result


def uniform_scan(step, tokens, random):
    """The step of the largest fall, if every step gets the same number of samples. The chances are `planted`'s."""
    chances = np.where(np.arange(LENGTH) < step, 0.82, 0.1)
    samples = math.ceil(tokens / sum(range(1, LENGTH + 1)))
    estimates = np.append(random.binomial(samples, chances) / samples, 0)
    return int((estimates[:-1] - estimates[1:]).argmax()) + 1


@pytest.mark.slow
def test_a_planted_turning_point_is_found_with_a_fifth_of_a_uniform_scan():
    random = np.random.default_rng(0)
    budget = 3000
    steps = random.integers(1, LENGTH, size=30).tolist()
    found = []
    for seed, step in enumerate(steps):
        bench = planted(step)
        result = examine(bench, wrong_output(bench, step, seed), budget=budget, **RULE)
        assert result.tokens_run <= budget
        found.append(result.turning_point == step)
        assert result.steps[-1].step == LENGTH
    assert np.mean(found) >= 0.95
    assert np.mean([uniform_scan(step, 5 * budget, random) == step for step in steps * 50]) < 0.95


def test_the_token_that_would_have_saved_it_is_named():
    bench = planted(50, after_good=1, after_bad=0)
    result = examine(bench, wrong_output(bench, 50, 0), **RULE)
    [other] = result.alternatives
    assert (result.turning_point, other.id, other.probability) == (50, GOOD, 1)
    assert other.token_probability == pytest.approx(0.9)


CHAIN = markov(4, seed=3, spread=1.0)
ENDS_IN_B = {"grade": "regex:.$", "reference": "b"}


def true_chances(output):
    """The chance that the last token is b, given each start of the output."""
    chain = np.exp(CHAIN.astype(np.float32).astype(np.float64))
    chain /= chain.sum(axis=1, keepdims=True)
    length = len(output.tokens)
    tokens = enumerate([0, *output.token_ids])
    return np.array([np.linalg.matrix_power(chain, length - step)[token, 1] for step, token in tokens])


@pytest.mark.parametrize("seed", range(4))
def test_a_small_tree_gives_every_step_exactly(seed):
    bench = table(CHAIN)
    [output] = bench.generate("a", "sample", seed=seed, max_new_tokens=4)
    result = examine(bench, output, **ENDS_IN_B)
    expected = true_chances(output)
    assert [one.step for one in result.steps] == list(range(5))
    for field in ("probability", "low", "high"):
        assert [getattr(one, field) for one in result.steps] == pytest.approx(expected, abs=1e-9)
    falls = -np.diff(expected)
    assert result.turning_point == (falls.argmax() + 1 if falls.max() > 0 else None)
    assert result.correct.probability == pytest.approx(expected[0], abs=1e-9)


@pytest.mark.slow
def test_the_steps_are_unbiased_and_their_intervals_cover():
    bench = table(CHAIN)
    [output] = bench.generate("a", "sample", seed=1, max_new_tokens=8)
    expected = true_chances(output)
    steps = [one for seed in range(120) for one in examine(bench, output, budget=200, seed=seed, **ENDS_IN_B).steps]
    assert all(one.at_least - 1e-9 <= expected[one.step] <= one.at_most + 1e-9 for one in steps)
    sampled = [one for one in steps if one.samples]
    errors = np.array([one.probability - expected[one.step] for one in sampled])
    assert len(errors) > 200
    assert abs(errors.mean()) < 3 * errors.std() / math.sqrt(len(errors))
    assert np.mean([one.low <= expected[one.step] <= one.high for one in sampled]) >= 0.93


@pytest.mark.parametrize("chance", [0, 1])
def test_a_chance_that_never_falls_has_no_turning_point(chance):
    bench = planted(30, chance, chance)
    [output] = bench.generate([0], "sample", seed=0, max_new_tokens=LENGTH)
    result = examine(bench, output, **RULE)
    assert (result.turning_point, result.alternatives) == (None, [])
    assert {round(one.probability, 9) for one in result.steps} == {chance}


@pytest.mark.parametrize("profile", ["greedy", "beam", "contrastive", "best_of_n"])
def test_a_record_that_was_not_sampled_is_examined_under_sampling(profile):
    bench = table(CHAIN)
    [output, *_] = bench.generate("a", profile, max_new_tokens=3)
    result = examine(bench, output, **ENDS_IN_B, **({"top_p": 1.0} if profile == "best_of_n" else {}))
    assert [one.probability for one in result.steps] == pytest.approx(true_chances(output), abs=1e-9)
    assert any("those of sampling" in note for note in result.notes) == (profile != "best_of_n")


def test_a_scored_text_is_examined_after_its_prefix():
    bench = table(CHAIN)
    [scored] = bench.score({"prompt": "a", "prefix": "c", "reference": "ad"}, max_new_tokens=3)
    whole = replace(scored, tokens=[replace(scored.tokens[0], id=2), *scored.tokens])
    result = examine(bench, scored, **ENDS_IN_B)
    assert {one.step: one.probability for one in result.steps} == pytest.approx(
        dict(enumerate(true_chances(whole)[1:]))
    )


@pytest.mark.parametrize("resumes", ["anywhere", "at_ends"])
def test_the_budget_holds_and_one_too_small_is_an_error(resumes):
    [output] = table(CHAIN).generate("a", "sample", seed=0, max_new_tokens=20)
    for budget in (20, 21, 60, 400):
        bench = table(CHAIN, resumes=resumes)
        result = examine(bench, output, budget=budget, **ENDS_IN_B)
        assert bench._model.runner.tokens_read <= result.tokens_run <= budget
    [result] = bench.outcomes(output, budget=19, **ENDS_IN_B)
    assert "takes 20 tokens, but the budget is 19" in result.error


def test_a_record_that_failed_does_not_stop_the_others():
    bench = table(CHAIN, window=6)
    outputs = list(bench.generate(["a" * 9, "a"], "sample", max_new_tokens=3))
    failed, good = bench.outcomes(outputs, **ENDS_IN_B)
    assert ("has no tokens" in failed.error, good.error) == (True, None)


def test_a_rule_and_a_reference_are_needed():
    bench = table(CHAIN)
    [output] = bench.generate("a", max_new_tokens=3)
    with pytest.raises(DecodeError, match="needs a rule"):
        bench.outcomes(output)
    assert "needs a reference" in next(bench.outcomes(output, grade="exact")).error
    assert (
        "would end after 2 of its 3" in next(bench.outcomes(output, **ENDS_IN_B, stop_strings=[output.text[:2]])).error
    )


@pytest.mark.parametrize("profile", ["sample", "beam,num_beams=4", "arithmetic"])
def test_several_branches_keep_the_start_and_can_be_explained(profile):
    bench = table(CHAIN)
    [output, *_] = bench.generate("a", profile, max_new_tokens=8)
    branches = list(bench.start_branch(output, 3, None, num_return_sequences=4))
    assert [one.index for one in branches] == [0, 1, 2, 3]
    assert {tuple(one.token_ids[:2]) for one in branches} == {tuple(output.token_ids[:2])}
    assert len({one.text for one in branches}) > 1
    assert all(bench.explain(one, 5).reproduced for one in branches)
