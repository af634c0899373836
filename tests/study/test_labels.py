"""The report for labels, whose figures are checked against scikit-learn's."""

import csv
import io
import json
from pathlib import Path

import numpy as np
import pytest
from scipy.special import softmax
from sklearn import metrics
from sklearn.calibration import calibration_curve

import decodecli
from decodecli import DecodeError
from decodecli.study.race import HOLDOUT, split
from tests.support.command import decode

LABELS = ["cat", "dog", "eel", "fox"]


def record(number, logprobs, reference, choices=LABELS, **fields):
    scored = zip(choices, map(float, logprobs), softmax(logprobs).tolist(), strict=False)
    scores = [dict(zip(("text", "logprob", "probability"), one, strict=True)) for one in scored]
    text = choices[np.argmax(logprobs)]
    return {"id": number, "text": f" {text}", "reference": reference, "choice_scores": scores, **fields}


def simulated(size=4, count=120, seed=0):
    """Log-probabilities [prompt, label] that lean to the first label, the true labels, and their records."""
    rng = np.random.default_rng(seed)
    true = rng.choice(size, count, p=softmax(np.arange(size) / 3))
    logprobs = rng.normal(size=(count, size)) + 1.5 * np.eye(size)[true] + 2 * np.eye(size)[0] - 9
    return logprobs, true, [record(at, logprobs[at], LABELS[true[at]]) for at in range(count)]


def first_row(records, **options):
    return decodecli.report(records, **options).profiles[0]


@pytest.mark.parametrize("calibrate", [False, True])
@pytest.mark.parametrize("size", [2, 4])
def test_the_figures_are_scikit_learns(size, calibrate):
    logprobs, true, records = simulated(size)
    row = first_row(records, calibrate=calibrate)
    probabilities = softmax(logprobs - calibrate * logprobs.mean(axis=0), axis=1)
    predicted, confidence = probabilities.argmax(axis=1), probabilities.max(axis=1)
    right = predicted == true
    accuracies, confidences = calibration_curve(right, confidence, n_bins=10)
    weights = np.histogram(confidence, 10, (0, 1))[0] / len(true)
    expected = {
        "accuracy": 100 * metrics.accuracy_score(true, predicted),
        "macro_f1": 100 * metrics.f1_score(true, predicted, average="macro"),
        "brier": metrics.brier_score_loss(true, probabilities),
        "ece": weights[weights > 0] @ np.abs(accuracies - confidences),
    }
    assert {name: row.metrics[name].value for name in expected} == pytest.approx(expected, abs=1e-9)
    assert all(row.metrics[name].low < value < row.metrics[name].high for name, value in expected.items())

    labels = row.labels
    matrix = np.zeros((size, size))
    for one in labels.confusion:
        matrix[LABELS.index(one.reference), LABELS.index(one.predicted)] = one.count
    assert (matrix == metrics.confusion_matrix(true, predicted)).all()
    ours = [(one.precision / 100, one.recall / 100, one.f1 / 100, one.support) for one in labels.classes]
    assert np.transpose(ours) == pytest.approx(np.array(metrics.precision_recall_fscore_support(true, predicted)))
    counts = np.bincount(true)
    assert (labels.majority_label, labels.majority_baseline) == (LABELS[counts.argmax()], 100 * counts.max() / 120)

    assert [point.coverage for point in labels.coverage] == list(range(100, 0, -10))
    for point in labels.coverage:
        kept = confidence >= point.threshold
        assert (point.outputs, point.accuracy) == (kept.sum(), pytest.approx(100 * right[kept].mean()))


def test_macro_f1_counts_only_the_labels_that_occur():
    true, predicted = [0, 0, 1, 1], [0, 2, 1, 0]
    records = [record(at, np.eye(4)[one], LABELS[true[at]]) for at, one in enumerate(predicted)]
    expected = 100 * metrics.f1_score(true, predicted, average="macro")
    assert first_row(records).metrics["macro_f1"].value == pytest.approx(expected)


@pytest.mark.parametrize("grade", [None, "exact", "choice"])
@pytest.mark.parametrize("spell", [LABELS.__getitem__, "ABCD".__getitem__, int, float, lambda at: f"({'abcd'[at]})"])
def test_a_reference_is_a_text_a_letter_or_an_index(caplog, spell, grade):
    _, true, records = simulated(count=30)
    respelled = [one | {"reference": spell(at)} for one, at in zip(records, true.tolist(), strict=True)]
    assert first_row(respelled, grade=grade).labels == first_row(records).labels
    assert caplog.messages == []


def test_readings_that_disagree_are_reported_and_the_one_that_fits_most_is_used(caplog):
    numbers = record(1, [0, 9, 0], 1, ["1", "2", "3"])
    assert first_row([numbers]).metrics["accuracy"].value == 0
    assert "'1' is read as '1' by its text, and not as '2' by its index; their prompts are 1" in caplog.text
    row = first_row([numbers, record(2, [0, 0, 9], 2, ["x", "y", "z"])])
    assert (row.metrics["accuracy"].value, [one.label for one in row.labels.classes]) == (100, ["B", "C"])
    assert "'1' is read as '2' by its index, and not as '1' by its text" in caplog.text


def test_a_reference_that_is_no_choice_is_wrong_and_reported(caplog):
    row = first_row([record(1, [0, 0, 0, 9], 4), record(2, [9, 0, 0, 0], ["eel", "Cat"])])
    assert row.metrics["accuracy"].value == 50
    assert "no choice's text, letter or index from 0" in caplog.text


def test_mixed_readings_and_a_rule_that_reads_none_are_reported(caplog):
    records = [record(1, [9, 0, 0, 0], "A"), record(2, [9, 0, 0, 0], "1")]
    first_row(records)
    assert "by letter in prompt 1, by index in prompt 2" in caplog.text
    assert first_row(records, grade="contains").labels is None
    assert "takes no reference for a choice's letter or index" in caplog.text


def test_a_failed_output_is_wrong_and_is_the_first_to_be_passed_on():
    settings = {"choices": LABELS, "choice_length": "none"}
    failed = {"id": 9, "text": "", "error": "too long", "reference": 1, "settings": settings}
    row = first_row([record(1, [9, 0, 0, 0], 0), failed])
    assert [tuple(vars(one).values()) for one in row.labels.confusion] == [("cat", "cat", 1), ("dog", None, 1)]
    assert [(one.coverage, one.accuracy) for one in row.labels.coverage] == [(100, 50), (50, 100)]


def test_generated_answers_are_labels_if_their_references_recur():
    true, predicted = list("aabbbc"), list("abbbxc")
    records = [{"text": text, "reference": reference} for text, reference in zip(predicted, true, strict=True)]
    row = first_row(records, grade="exact")
    assert row.metrics["macro_f1"].value == pytest.approx(100 * metrics.f1_score(true, predicted, average="macro"))
    assert ("brier" in row.metrics, row.labels.coverage) == (False, [])
    assert first_row(records[1::2], grade="exact").labels is None
    assert first_row(records[1::2], grade="exact", metrics="macro_f1").labels is not None


def test_a_methods_field_keeps_the_name_of_a_label_metric(caplog):
    records = [{"schema": 1, "runtime": {"model": "m"}, "text": "a", "ece": value} for value in (2, 4)]
    assert (first_row(records, metrics="ece").metrics["ece"].value, caplog.messages) == (3, [])


def test_calibration_uses_no_references_and_treats_each_cell_alone():
    logprobs, _, records = simulated(count=20)
    shifted = [record(at, own + np.arange(4), None, profile="shifted") for at, own in enumerate(logprobs)]
    rows = decodecli.report([*records, *shifted], calibrate=True).profiles
    assert list(rows[0].prior.values()) == pytest.approx(logprobs.mean(axis=0))
    assert list(rows[1].prior.values()) == pytest.approx(logprobs.mean(axis=0) + np.arange(4))


@pytest.mark.parametrize(
    ("records", "options", "message"),
    [
        ([{"text": "a"}], {}, "needs choice_scores"),
        ([record(1, [0, 1, 2, 3], 0)], {}, "only one prompt has the choice 'cat'"),
        ([record(1, [0, 1], 0, ["a", "b"]), record(2, [0, 1], 0, ["a", "c"])], {}, "share their choices"),
        (simulated(count=4)[2], {"grade": "contains"}, "graded by label"),
    ],
)
def test_a_calibration_that_would_mean_nothing_is_refused(records, options, message):
    with pytest.raises(DecodeError, match=message):
        decodecli.report(records, calibrate=True, **options)


@pytest.fixture
def job(write, model):
    rows = "".join(f"w{number} w{number + 9},{number % 3}\n" for number in range(4, 44))
    write("labels.yaml", "strategy: classify\nchoices: [w4, w5 w6, w7]\n")
    return "--prompts", write("p.csv", "prompt,reference\n" + rows), "-m", model


def reported(*arguments):
    return json.loads(decode("report", *arguments, "--format", "json").out)["profiles"][0]


@pytest.mark.parametrize("length", ["none", "characters"])
def test_a_saved_profile_keeps_the_calibration(job, length):
    assert decode("run", *job, "-p", f"labels.yaml,choice_length={length}", "-o", "raw.jsonl").status == 0
    calibrated = reported("raw.jsonl", "--calibrate", "--save", "saved.yaml")
    assert calibrated["labels"]["confusion"] != reported("raw.jsonl")["labels"]["confusion"]
    for before, after in (("saved", "again"), ("again", "last")):  # A second calibration finds nothing to remove.
        assert decode("run", *job, "-p", f"{before}.yaml", "-o", f"{before}.jsonl").status == 0
        row = reported(f"{before}.jsonl")
        assert row["labels"]["confusion"] == calibrated["labels"]["confusion"]
        assert row["metrics"]["brier"] == pytest.approx(calibrated["metrics"]["brier"], abs=1e-5)
        reported(f"{before}.jsonl", "--calibrate", "--save", f"{after}.yaml")


def test_tune_measures_the_prior_on_the_race_and_not_on_the_held_out_prompts(job):
    options = "-p", "labels.yaml", "--grid", "choice_length=none,tokens", "--metric", "brier", "--seed", 1
    tuned = decode("tune", *job, *options, "--calibrate", "--save", "saved.yaml", "-o", "race.jsonl", columns=300)
    assert (tuned.status, "calibrated" in tuned.out) == (0, True)
    held_out = split(list(map(str, range(1, 41))), 1, HOLDOUT).held_out
    records = decode("run", *job, "-p", "saved.yaml", "--format", "jsonl").records
    brier = first_row([one for one in records if one["id"] in held_out]).metrics["brier"].value
    assert f"{brier:.3f}" in tuned.out.partition("\n")[0]
    in_race = first_row([one for one in records if one["id"] not in held_out], calibrate=True).prior
    assert np.ptp(list(in_race.values())) < 1e-4


@pytest.mark.parametrize("ending", ["txt", "md", "tex", "html", "svg"])
def test_every_format_has_the_labels(write, ending):
    choices = ["<b>cat</b>", "$dog_1$", "e|l", "fox"]
    logprobs, true, _ = simulated(count=30)
    records = [record(at, logprobs[at], int(true[at]), choices) for at in range(30)]
    path = write("r.jsonl", "\n".join(map(json.dumps, records)))
    assert decode("report", path, "-o", f"out.{ending}").status == 0
    text = " ".join(Path(f"out.{ending}").read_text().split())
    words = ["majority baseline", "macro F1", "Brier", "ECE", "coverage", "reference", "fox"]
    assert [word for word in words if word not in text] == []
    assert ("<b>cat" in text) == (ending == "txt")


def test_csv_has_a_line_for_each_figure(write):
    records = simulated(count=30)[2]
    lines = csv.DictReader(
        io.StringIO(decode("report", write("r.jsonl", "\n".join(map(json.dumps, records))), "--format", "csv").out)
    )
    values = {line["metric"]: float(line["value"]) for line in lines}
    labels = first_row(records).labels
    assert sum(value for name, value in values.items() if name.startswith("confusion[")) == 30
    assert values['confusion["cat", "cat"]'] == labels.confusion[0].count
    assert values["majority_baseline"] == labels.majority_baseline
    assert values[f"accuracy_at[{labels.coverage[3].threshold}]"] == labels.coverage[3].accuracy


def test_two_thousand_labels_are_listed_as_their_commonest_mistakes(write):
    choices = [f"label {number}" for number in range(2000)]
    records = [record(at, 9 * np.eye(1, 2000, at)[0], at + at % 2, choices) for at in range(30)]
    shown = decode("report", write("r.jsonl", "\n".join(map(json.dumps, records)))).out
    assert ("has accuracy 50.0%" in shown, "The commonest mistakes, among 31 labels" in shown) == (True, True)
