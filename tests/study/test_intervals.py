"""Seeded simulations with known accuracies."""

import numpy as np
import pytest

import decodecli
from decodecli.study import intervals

TRIALS = 1000


def graded(**cells):
    records = [
        {"profile": name, "id": at, "text": "", "ok": bool(right)}
        for name, marks in cells.items()
        for at, right in enumerate(marks)
    ]
    return decodecli.report(records, grade="field:ok")


def covers(estimates, truth):
    return np.mean([one.low <= truth <= one.high for one in estimates])


def test_all_right_is_not_certain():
    accuracy = graded(a=[1] * 30).profiles[0].metrics["accuracy"]
    assert (accuracy.low, accuracy.high) == pytest.approx((100 * 0.025 ** (1 / 30), 100))


@pytest.mark.parametrize("prompts", [10, 30, 200])
@pytest.mark.parametrize("accuracy", [0.02, 0.3, 0.5, 0.9])
@pytest.mark.parametrize(("samples", "evenness"), [(1, 1), (8, 0.5), (8, 50)])
def test_an_interval_covers_the_true_accuracy(prompts, accuracy, samples, evenness):
    """With little evenness, some prompts are easy and some hard, so a prompt's samples are correlated."""
    rng = np.random.default_rng(0)
    ease = rng.beta(evenness * accuracy, evenness * (1 - accuracy), (TRIALS, prompts))
    scores = rng.binomial(samples, ease) / samples
    assert covers(map(intervals.proportion, scores), accuracy) >= 0.93


@pytest.mark.parametrize("prompts", [10, 30, 200])
@pytest.mark.parametrize(("wins", "losses"), [(0.25, 0.25), (0.02, 0.02), (0.1, 0), (0.4, 0.1)])
def test_an_interval_covers_the_true_difference(prompts, wins, losses):
    gains = np.random.default_rng(0).choice([1, -1, 0], (TRIALS, prompts), p=[wins, losses, 1 - wins - losses])
    assert covers(map(intervals.paired_proportions, gains), wins - losses) >= 0.93


def test_the_prompts_that_it_asks_for_would_usually_tell():
    verdict = graded(a=[1] * 12 + [0] * 28, b=[0] * 8 + [1] * 8 + [0] * 24).verdict
    assert verdict.lead.within_noise
    assert "more prompts" in verdict.sentence
    prompts = 40 + verdict.lead.more_prompts
    gains = np.random.default_rng(0).choice([1, -1, 0], (TRIALS, prompts), p=[0.2, 0.1, 0.7])
    assert 0.75 < np.mean([intervals.paired_proportions(one).low > 0 for one in gains]) < 0.92
