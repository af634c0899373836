"""Scores beside accuracy: those of several rules, of a JSON answer's fields, and of a grader that returns an object."""

import csv
import io
import json
import shlex
import sys

import pytest

import decodecli
from decodecli.errors import DecodeError
from tests.support.command import decode

INVOICE = {"vendor": "Acme", "total": 12, "address": {"city": "Oslo"}, "paid": True}


def values(records, **options):
    return {name: one.value for name, one in decodecli.report(records, **options).profiles[0].metrics.items()}


def invoices(**reference):
    answers = [
        json.dumps(INVOICE | {"total": 12.0}),
        json.dumps(INVOICE | {"total": "12", "paid": 1}),
        f"```json\n{json.dumps({'vendor': 'Acme', 'total': 12, 'paid': True, 'note': None})}\n```",
        '{"vendor": "Acme"',
    ]
    reference = reference or {"reference": INVOICE}
    return [{"id": at, "prompt": f"invoice {at}", "text": text, **reference} for at, text in enumerate(answers)]


@pytest.mark.parametrize(
    "reference",
    [{"reference": INVOICE}, {"reference": json.dumps(INVOICE)}, {"reference": None, "fields": {"reference": INVOICE}}],
)
def test_json_scores_each_field_and_the_whole(reference):
    found = values(invoices(**reference), grade="json")
    by_field = {"json.address.city": 50, "json.paid": 50, "json.total": 50, "json.vendor": 75}
    assert {name: value for name, value in found.items() if name.startswith("json.")} == by_field
    assert (found["accuracy"], found["valid_json"], found["field_accuracy"]) == (25, 75, 100 * 9 / 16)


def test_a_field_counts_only_where_the_reference_has_it():
    records = [{"text": '{"a": 1}', "reference": {"a": 1}}, {"text": '{"a": 2, "b": 1}', "reference": {"a": 1, "b": 1}}]
    records.append({"text": "", "error": "it failed", "reference": {"a": 1}})
    found = values(records, grade="json")
    assert (found["json.a"], found["json.b"]) == (pytest.approx(100 / 3), 100)


@pytest.mark.parametrize("reference", ["{'a': 1}", {"a": float("nan")}])
def test_a_reference_that_is_a_broken_object_gets_a_note(reference, caplog):
    assert values([{"id": "x", "text": '{"a": 1}', "reference": reference}], grade="json")["accuracy"] == 0
    assert "no output can be right for the prompts x" in caplog.text


def test_a_list_is_graded_only_as_a_whole():
    found = values([{"text": '[{"a": 1}]', "reference": [{"a": 1}]}], grade="json")
    assert (found["accuracy"], "json.a" in found) == (100, False)


def test_keys_that_are_data_do_not_flood_the_report(caplog):
    records = [{"text": "{}", "reference": {f"word {at}": 1, "kind": 1}} for at in range(80)]
    names = [name for name in values(records, grade="json") if name.startswith("json.")]
    assert (len(names) <= 50, "json.kind" in names, "commonest" in caplog.text) == (True, True, True)


def test_wrong_shows_the_fields_that_differ(save):
    shown = decode("report", save(invoices()), "--grade", "json", "--wrong").out
    listed = [line.split() for line in shown.partition("missed 3 of 4")[2].splitlines()[3:]]
    assert listed[:4] == [
        ["1", "0%", "paid", "1", "true", "invoice", "1"],
        ["total", '"12"', "12"],
        ["2", "0%", "address.city", "(absent)", '"Oslo"', "invoice", "2"],
        ["note", "null", "(absent)"],
    ]
    assert ("(not valid JSON)" in " ".join(listed[4]), "1 not valid JSON" in shown) == (True, True)
    row = decodecli.report(invoices(), grade="json", wrong=True).to_dict()["profiles"][0]
    assert row["wrong"][0]["fields"][1] == {"field": "total", "answer": '"12"', "reference": "12"}


@pytest.fixture
def two_cells(save):
    """`wordy` always mentions the answer, and `terse` gives just the answer half of the time."""
    texts = {"terse": lambda at: "7" if at % 2 else "8", "wordy": lambda at: f"It is 7, I think{'!' * at}"}
    return save(
        [
            {"profile": name, "id": at, "text": text(at), "reference": 7}
            for name, text in texts.items()
            for at in range(30)
        ]
    )


def test_several_rules_give_several_columns_and_the_last_is_accuracy(two_cells):
    report = decodecli.report(two_cells, grade=["exact", "contains"], baseline="terse")
    wordy = report.profiles[1]
    assert [wordy.metrics[name].value for name in ("score.exact", "score.contains", "accuracy")] == [0, 100, 100]
    assert (wordy.differences["score.exact"].value, report.verdict.best) == (-50, ["wordy"])
    shown = decode("report", two_cells, "--grade", "exact", "--grade", "contains")
    assert (shown.out.splitlines()[3].split(), shown.err) == (["profile", "accuracy", "95%", "exact"], "")


@pytest.mark.parametrize("typed", ["exact", "score.exact"])
def test_a_score_is_a_metric_everywhere(two_cells, typed):
    rules = "--grade", "exact", "--grade", "contains"
    assert decode("report", two_cells, *rules, "--sort", typed).out.startswith(
        "terse has the highest exact score, 50.0%"
    )
    lines = csv.DictReader(io.StringIO(decode("report", two_cells, *rules, "--metrics", typed, "--format", "csv").out))
    assert {line["metric"] for line in lines} == {"accuracy", "score.exact"}
    report = decodecli.report(two_cells, grade=["exact", "contains"], x=typed, y="contains", best=typed)
    assert (report.axes, report.winner) == (["score.exact", "score.contains"], "terse")
    decode("report", two_cells, *rules, "--sort", "exatc").refused("did you mean exact")


def test_a_rule_that_can_grade_nothing_is_refused(save):
    saved = save([{"text": "a", "ok": True}])
    decode("report", saved, "--grade", "exact", "--grade", "field:ok").refused(
        "--grade exact: no record has a reference"
    )


SCORES = [{"Fluent": 1, "length": 0.5, "why": "text", "score": 1}, {"Fluent": False, "length": None, "score": 0}]
PRINTS_SCORES = "import json, sys\nfor line in sys.stdin: print(json.dumps(json.loads(line)['judged']))"


@pytest.mark.parametrize(
    "grade",
    ["field:judged", lambda record: record["judged"], f"command:{shlex.join([sys.executable, '-c', PRINTS_SCORES])}"],
)
def test_a_grader_may_return_named_scores(grade):
    records = [{"text": "a b", "judged": one} for one in SCORES]
    found = values(records, grade=grade)
    assert {name: found[name] for name in found if "score" in name} == {"score.Fluent": 50, "score.length": 50}
    assert found["accuracy"] == 50
    with_a_failure = values([*records, {"text": "", "error": "it failed", "judged": SCORES[0]}], grade=grade)
    assert with_a_failure["score.Fluent"] == pytest.approx(100 / 3)


def test_without_a_main_score_the_last_is_accuracy():
    assert values([{"text": "a"}], grade=lambda record: {"style": 1, "right": 0.25})["accuracy"] == 25
    with pytest.raises(DecodeError, match="from 0 to 1"):
        decodecli.report([{"text": "a"}], grade=lambda record: {"stars": 4})


def test_a_number_that_is_no_score_is_left_out_with_a_note(caplog):
    records = [{"text": "a", "judged": {"score": 1, "tokens": count}} for count in (1, 532)]
    assert "score.tokens" not in values(records, grade="field:judged")
    assert "score.tokens is left out" in caplog.text


def test_equal_names_stay_apart():
    graders = [lambda record: {"score": 1, "style": 1}, lambda record: {"score": 0, "style": 0}]
    found = values([{"text": "a"}], grade=graders)
    expected = {"score.lambda": 100, "score.lambda_2": 0, "score.style": 100, "score.lambda_2.style": 0}
    assert {name: found[name] for name in found if "score" in name} == expected


@pytest.fixture
def job(model, save):
    prompts = save([{"prompt": f"w{n}", "reference": {"total": n}} for n in range(4, 16)], "p.jsonl")
    return ["--prompts", prompts, "-m", model, "-p", "greedy", "-p", "sample", "--max-new-tokens", 2, "--grade", "json"]


@pytest.mark.parametrize("command", [["sweep", "--sort"], ["tune", "--metric"]])
def test_a_job_takes_objects_as_references_and_checks_a_fields_name_first(job, command):
    assert "accuracy in total 0.0%" in decode(*command, "total", *job, "-o", "r.jsonl").out
    job[3] = "./missing"
    decode(*command, "totl", *job).refused("did you mean total")


def test_csv_has_the_fields_that_differ_and_the_mean_over_tasks(write):
    rows = [("x", '{"a": 1}'), ("y", '{"a": 2}'), ("y", '{"a": 2}')]
    write("r.jsonl", "\n".join(json.dumps({"task": task, "text": text, "reference": {"a": 1}}) for task, text in rows))

    def lines(*flags):
        return list(
            csv.DictReader(decode("report", "r.jsonl", "--grade=json", "--format=csv", *flags).out.splitlines())
        )

    assert json.loads(lines("--wrong")[0]["fields"]) == [{"field": "a", "answer": "2", "reference": "1"}]
    means = {line["metric"]: line["value"] for line in lines("--by=task") if line["by"] == "(mean)"}
    assert float(means["accuracy"]) == 50
