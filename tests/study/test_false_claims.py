"""How often a report claims a difference that is not there, and how often it finds one that is."""

import csv
import io
import math
import tracemalloc

import numpy as np
import pytest
from scipy import stats

import decodecli
from decodecli.study import differences
from decodecli.study.grading import Grade
from decodecli.study.metrics.accuracy import majority_at
from tests.study.simulation import KINDS, false_claims, power
from tests.support.command import decode

# Each function draws the results of equal cells.
SHAPES = {
    "normal": lambda rng, size: rng.normal(size=size),
    "uniform": lambda rng, size: rng.random(size),
    "skewed": lambda rng, size: rng.lognormal(size=size),
    "heavy-tailed": lambda rng, size: rng.standard_cauchy(size),
    "discrete": lambda rng, size: rng.integers(3, size=size).astype(float),
}


def excludes_zero(estimate):
    return not estimate.low <= 0 <= estimate.high


def lengths(**cells):
    """Records with these numbers of words, one for each prompt."""
    return [{"profile": name, "id": at, "text": "a " * n} for name, own in cells.items() for at, n in enumerate(own)]


def samples(right, count, profile="a", **more):
    """One prompt's samples, of which the first `right` are right."""
    return [
        {"profile": profile, "id": "q", "index": at, "text": "1" if at < right else "2 " * (1 + at % 3), "reference": 1}
        | more
        for at in range(count)
    ]


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("prompts", [5, 12])
def test_one_comparison_seldom_errs(shape, prompts):
    ours, theirs = SHAPES[shape](np.random.default_rng(0), (2, 1000, prompts))
    assert np.mean([excludes_zero(differences.paired_means(gains)) for gains in ours - theirs]) <= 0.06


@pytest.mark.parametrize("prompts", [5, 8, 21])
def test_gains_of_one_size_are_judged_by_their_signs(prompts):
    """Student's t alone errs over 6% of the time at these sizes. The sum below is exact."""
    for interval in (differences.paired_means, lambda gains: differences.paired_shares(gains, gains.mean())):
        claims = [excludes_zero(interval(np.repeat([1.0, -1], [wins, prompts - wins]))) for wins in range(prompts + 1)]
        assert stats.binom.pmf(np.flatnonzero(claims), prompts, 0.5).sum() <= 0.05


@pytest.mark.slow
@pytest.mark.parametrize(
    ("prompts", "cells", "baseline", "trials"), [(5, 2, None, 40), (8, 4, "c0", 10), (5, 20, "c0", 3)]
)
def test_a_report_on_equal_cells_seldom_claims_any_difference(prompts, cells, baseline, trials):
    assert np.mean([false_claims(kind, prompts, cells, baseline, trials) for kind in KINDS]) <= 0.06


@pytest.mark.parametrize("kind", KINDS)
def test_a_real_lead_is_still_found(kind):
    assert power(kind, 40, 3, None, trials=4, gain=2) >= 0.75


def test_five_prompts_can_show_a_large_difference():
    report = decodecli.report(lengths(a=[60, 64, 57, 61, 66], b=[5, 4, 7, 5, 3]), sort="words")
    assert report.verdict.sentence.endswith("is beyond noise.")


def test_a_mean_gets_students_interval():
    ours, theirs = [12, 14, 16, 18, 20, 22], [10] * 6
    lead = decodecli.report(lengths(a=ours, b=theirs), sort="words").verdict.lead
    assert (lead.low, lead.high) == pytest.approx(stats.ttest_rel(ours, theirs).confidence_interval())


def test_changes_are_corrected_for_the_number_of_cells():
    def change(others):
        cells = {f"c{at}": [10] * 6 for at in range(others)}
        report = decodecli.report(lengths(a=[12, 14, 16, 18, 20, 22], **cells), metrics="words", baseline="c0")
        return report.comparisons, report.profiles[0].differences["words"].within_noise

    assert (change(1), change(9)) == ((1, False), (9, True))


def test_the_leader_must_beat_every_cell_and_not_only_the_runner_up():
    report = decodecli.report(lengths(a=[20, 21] * 4, b=[18] * 8, erratic=[1, 33] * 4), sort="words")
    assert (report.verdict.runner_up, report.verdict.lead.within_noise) == ("b", True)
    assert ("over erratic" in report.verdict.sentence, "beyond noise" in report.verdict.sentence) == (True, False)


def test_a_baseline_that_is_clearly_beaten_does_not_weaken_the_lead_over_the_runner_up():
    records = lengths(a=[32, 34, 36, 38, 40, 42] * 2, b=[34] * 12, **{f"c{at}": [1] * 12 for at in range(8)})
    alone, with_baseline = (decodecli.report(records, sort="words", baseline=name).verdict for name in (None, "c0"))
    assert (with_baseline.lead, alone.lead.within_noise) == (alone.lead, False)


def test_a_cells_interval_covers_its_mean_on_five_prompts():
    draws = np.random.default_rng(0).normal(-9, 1, (150, 5))
    records = [
        {"profile": f"c{cell}", "id": at, "text": "", "token_ids": [1], "logprob": value}
        for (cell, at), value in np.ndenumerate(draws)
    ]
    estimates = [row.metrics["mean_logprob"] for row in decodecli.report(records, metrics="mean_logprob").profiles]
    assert np.mean([one.low <= -9 <= one.high for one in estimates]) >= 0.92


def test_an_interval_holds_only_possible_values():
    assert decodecli.report(lengths(a=[1, 1, 40])).profiles[0].metrics["words"].low == 0


def test_samples_of_one_prompt_get_a_binomial_interval(save):
    report = decodecli.report(samples(30, 100), grade="number")
    accuracy, exact = report.profiles[0].metrics["accuracy"], stats.binomtest(30, 100).proportion_ci()
    assert (accuracy.low, accuracy.high) == pytest.approx((100 * exact.low, 100 * exact.high))
    assert all(one.low < one.high for one in report.profiles[0].metrics.values())
    words = report.profiles[0].metrics["words"]
    assert words.high - words.low == pytest.approx(2 * 1.98 * 0.82 / 10, rel=0.15)
    save(samples(30, 100))
    for output_format in ("table", "json", "csv", "markdown", "latex", "html", "svg"):
        result = decode("report", "r.jsonl", "--grade", "number", "--format", output_format, columns=200)
        assert "prompt only" in result.out + result.err


def test_ranked_outputs_are_not_independent_samples():
    beams = samples(30, 100, schema=1, runtime={"model": "m"}, score=-1.0)
    accuracy = decodecli.report(beams, grade="number").profiles[0].metrics["accuracy"]
    assert (accuracy.low < 5, accuracy.high > 95) == (True, True)


@pytest.mark.parametrize("count", [1, 50])
def test_one_prompt_without_any_spread_has_no_interval(save, count):
    saved = save({"id": 1, "index": at, "text": "a b"} for at in range(count))
    first, *_ = csv.DictReader(io.StringIO(decode("report", saved, "--format", "csv").out))
    assert (first["value"], first["low"], first["high"]) == ("2.0", "", "")
    assert "inf" not in decode("report", saved, "--metrics", "all").out
    assert decode("report", saved, "--format", "svg").status == 0


def test_cells_are_compared_on_the_samples_of_one_prompt():
    def verdict(right):
        return decodecli.report(samples(right, 100) + samples(50, 100, "b"), grade="number").verdict

    assert (verdict(58).lead.within_noise, verdict(70).lead.within_noise) == (True, False)
    assert "For this one prompt only" in verdict(70).sentence


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("sizes", [(5, 5), (5, 100)])
def test_a_comparison_of_samples_seldom_errs(shape, sizes):
    ours, theirs = (SHAPES[shape](np.random.default_rng(at), (500, size)) for at, size in enumerate(sizes))
    estimates = map(differences.unpaired_means, ours, theirs, ours.mean(axis=1) - theirs.mean(axis=1))
    assert np.mean(list(map(excludes_zero, estimates))) <= 0.06


@pytest.mark.slow
def test_many_samples_of_one_prompt_take_no_more_memory_than_many_prompts():
    def peak(key):
        records = [{"id": 0, key: at, "text": str(at), "reference": 1} for at in range(600)]
        tracemalloc.start()
        try:
            decodecli.report(records, grade="number", metrics=["words", *["majority@512"] * (key == "index")])
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    decodecli.report(samples(1, 2), grade="number")  # The first report imports modules.
    assert peak("index") <= 1.1 * peak("id")


def test_a_vote_among_many_samples_has_its_exact_chance():
    grades = [Grade(1.0, "a")] * 180 + [Grade(0.0, "b")] * 120 + [Grade(0.0)] * 20
    draws = stats.multivariate_hypergeom([180, 120, 20], 3)
    wins = [(a, b, 3 - a - b) for a in range(1, 4) for b in range(min(a, 3 - a) + 1)]
    chance = math.fsum(draws.pmf(one) * (1 if one[0] > one[1] else 0.5) for one in wins)
    assert (majority_at(3, grades), majority_at(320, grades)) == (pytest.approx(chance, abs=0.04), 1)
