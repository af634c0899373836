"""The race, in seeded simulations where a table of scores stands in for the model."""

import numpy as np
import pytest
from rich.console import Console

import decodecli
from decodecli.prompts.prompt import Prompt
from decodecli.records.saved import Saved
from decodecli.render import report_view
from decodecli.study import intervals
from decodecli.study.race import Race, split
from decodecli.study.study import Study
from decodecli.study.tuning import Tuning


class Table:
    def __init__(self, scores):
        self.scores = scores  # [cell, prompt]

    def value(self, cell):
        return self.scores[cell].mean()

    def lead(self, cell, other, level):
        gains = self.scores[cell] - self.scores[other]
        return intervals.as_difference(intervals.paired_proportions(gains, level=level), len(gains), level)


def raced(scores, seed=0, baseline=0):
    """Run a race, and return it with the share of a full sweep's outputs that it needed."""
    made = np.zeros(scores.shape, bool)

    def score(cells, prompts):
        assert made[np.ix_(cells, prompts)].all()
        return Table(scores[:, prompts])

    race = Race(range(len(scores)), baseline, split(range(scores.shape[1]), seed), score)
    for trial in race.trials():
        assert not made[np.ix_(*trial)].any()
        made[np.ix_(*trial)] = True
    return race, made.mean()


def simulated(accuracies, prompts, trials):
    rng = np.random.default_rng(0)
    for seed in range(trials):
        right = rng.random((len(accuracies), prompts)) < np.array(accuracies)[:, None]
        yield raced(right.astype(float), seed)


@pytest.mark.parametrize(("cells", "accuracy", "prompts"), [(24, 0.5, 30), (8, 0.5, 100), (8, 0.1, 100), (2, 0.9, 200)])
def test_equal_cells_seldom_give_a_real_gain(cells, accuracy, prompts):
    claims = [bool(race.gain and race.gain.low > 0) for race, _ in simulated([accuracy] * cells, prompts, 200)]
    assert np.mean(claims) <= 0.07


@pytest.mark.parametrize(
    ("accuracies", "prompts"), [([0.5] * 23 + [0.8], 100), ([*np.linspace(0.2, 0.55, 23), 0.7], 200)]
)
def test_a_clear_winner_among_24_is_found_cheaply(accuracies, prompts):
    races, costs = zip(*simulated(accuracies, prompts, 100), strict=True)
    assert np.mean([race.winner == 23 for race in races]) >= 0.95
    assert np.quantile(costs, 0.9) <= 0.4
    assert np.mean([bool(race.gain and race.gain.low > 0) for race in races]) > 0.5


def test_the_held_out_prompts_do_not_choose_the_winner():
    racing, held_out = split(range(100), 0)
    assert (sorted(racing + held_out), len(held_out)) == (list(range(100)), 30)
    assert split(range(100), 1).held_out != held_out
    scores = np.zeros((2, 100))
    scores[0, held_out] = 1
    scores[1, racing[:3]] = 1
    race, _ = raced(scores)
    assert (race.winner, race.gain.value) == (1, -1)


def test_a_tie_has_no_winner_and_the_baseline_keeps_its_place_among_equals():
    assert raced(np.ones((3, 40)))[0].winner is None
    assert raced(np.array([[1.0] * 40, [0.0] * 40, [1.0] * 40]), baseline=2)[0].winner == 2


def tuned(record_of, cells, prompts, seed=0, **options):
    study = Study(**options)
    tuning = Tuning(study, cells, seed)
    tuning.split_prompts(Prompt(str(at), reference="x") for at in range(prompts))
    for trial in tuning.trials():
        for cell in trial.cells:
            for prompt in trial.prompts:
                study.add(Saved("test", {"id": prompt, "profile": cell, "text": ""} | record_of(cell, int(prompt))))
    return tuning


def test_equal_cells_seldom_give_a_real_gain_in_a_mean_on_few_prompts():
    rng = np.random.default_rng(0)

    def record_of(cell, prompt):
        return {"token_ids": [1], "logprob": -rng.exponential()}

    gains = [tuned(record_of, ["a", "b"], 10, seed, sort="mean_logprob").race.gain for seed in range(100)]
    assert np.mean([bool(gain and gain.low > 0) for gain in gains]) <= 0.07


def test_the_race_drops_the_cells_that_the_last_release_dropped():
    """An unfinished job replays its rounds when it resumes. The expected rounds come from that release."""
    noise = np.random.default_rng(0).exponential(size=(8, 60))

    def record_of(cell, prompt):
        return {
            "token_ids": [1],
            "logprob": -noise[int(cell), prompt] - int(cell) / 8,
            "ok": noise[int(cell), prompt] > int(cell) / 8,
        }

    def dropped(**options):
        return ["".join(one.dropped) for one in tuned(record_of, list("01234567"), 60, **options).race.rounds]

    assert dropped(sort="mean_logprob") == ["4716", "532"]
    assert dropped(sort="accuracy", grade="field:ok") == ["4657", "", "3", "2", "1"]


def test_tune_names_the_winners_settings_and_claims_only_its_gain():
    def record_of(cell, prompt):
        return {"ok": cell != "a", "text": cell * prompt, "settings": {"temperature": 1 + "abc".index(cell) / 10}}

    tuning = tuned(record_of, ["a", "b", "c"], 40, grade="field:ok", sort="accuracy", wrong=True)
    report = tuning.report()
    assert report.verdict.sentence.endswith("It differs from the baseline in temperature (1.1 against 1.0).")
    assert report.ranked[0].differences == {"accuracy": tuning.race.gain}
    console = Console(width=120, record=True)
    report_view.show_race(console, tuning, 1, 1)
    race = console.export_text()
    assert ("temperature=1.2" in race, "dropped" in race, "beaten" in race) == (True, True, False)


def test_less_is_better_in_some_metrics():
    def record_of(cell, prompt):
        return {"token_ids": [1], "logprob": -1 - prompt % 3 / 10 - ("ab".index(cell) == 0)}

    report = tuned(record_of, ["a", "b"], 40, sort="perplexity").report()
    assert isinstance(report, decodecli.Report)
    assert (report.winner, "gain is real" in report.verdict.sentence) == ("b", True)


@pytest.mark.parametrize(
    ("right_when_held_out", "words"),
    [(12, "its gain is real"), (7, "is within noise: it would take about"), (6, "no gain"), (0, "no gain")],
)
def test_the_sentence_rests_on_the_held_out_prompts(right_when_held_out, words):
    held_out = split(range(40), 0).held_out

    def record_of(cell, prompt):
        if prompt not in held_out:
            return {"ok": cell == "b"}
        return {"ok": held_out.index(prompt) < (right_when_held_out if cell == "b" else 6)}

    sentence = tuned(record_of, ["a", "b"], 40, grade="field:ok", sort="accuracy").report().verdict.sentence
    assert words in sentence
    assert f"{right_when_held_out / 12:.1%} against 50.0% for the baseline a" in sentence
