"""A number that a method adds to a record is a metric, and views present it from its declaration alone."""

import csv
import io
import json
from pathlib import Path
from typing import ClassVar

import pytest

import decodecli
from decodecli.plugin import Column, Method
from decodecli.render.sinks import CsvSink
from tests.support.command import decode


class Evens(Method):
    """Count the tokens whose ids are even."""

    key = "evens"
    order = 990
    record_columns: ClassVar = {
        "even_hits": Column("even share", "tokens with an even id", "higher", percent_of="even_tries"),
        "is_even": Column("even", "an even id", bold=True),
    }

    evens: bool = False

    def after_token(self, child):
        child.choice.terms.update(is_even=child.choice.token % 2 == 0, tiny_term=2e-7)
        if child.length == 3:
            child.choice.terms["tried"] = ["w8", "w9"]
        return child

    def summary(self, output):
        hits = sum(token % 2 == 0 for token in output.tokens())
        return {"even_hits": hits, "even_tries": output.length, "zScore": hits - output.length / 2}


@pytest.fixture
def plugin(register):
    register(Evens)


@pytest.fixture
def job(model, save):
    prompts = save([{"prompt": f"w{n}"} for n in range(4, 24)], "p.jsonl")
    return ["--prompts", prompts, "-m", model, "-p", "greedy", "-p", "sample", "--max-new-tokens", 4, "--seed", 1]


def records(**cells):
    """Records such as decode saves, from each cell's list of further fields."""
    own = {"schema": 1, "runtime": {"model": "m"}, "text": "a b"}
    return [{**own, "profile": name, "id": at, **one} for name, cell in cells.items() for at, one in enumerate(cell)]


@pytest.fixture
def saved(save):
    """Records whose plug-in is not loaded."""
    return save(
        records(plain=[{"zScore": at % 2} for at in range(30)], marked=[{"zScore": 4 + at % 2} for at in range(30)])
    )


def test_a_number_is_the_mean_per_output_with_an_interval_and_a_paired_difference(saved):
    marked = decodecli.report(saved, baseline="plain").profiles[1]
    estimate = marked.metrics["zScore"]
    assert 4 < estimate.low < estimate.value == 4.5 < estimate.high < 5
    assert (marked.differences["zScore"].value, marked.differences["zScore"].within_noise) == (4, False)


@pytest.mark.parametrize("output_format", ["table", "json", "csv", "markdown", "latex", "html"])
def test_every_format_shows_it_unasked(saved, output_format):
    shown = decode("report", saved, "--format", output_format, columns=50).out
    assert ("zScore" in shown, "4.5" in shown) == (True, True)


@pytest.mark.parametrize("typed", ["zScore", "zscore"])
def test_it_can_be_asked_for_and_sorted_by(saved, typed):
    assert list(decodecli.report(saved, metrics=typed).better) == ["zScore"]
    assert [row.name for row in decodecli.report(saved, sort=typed).profiles] == ["marked", "plain"]
    assert "zScore" in decode("report", saved, "--sort", typed, "--format", "svg").out
    decode("report", saved, "--sort", "zScroe").refused("did you mean zScore")


def test_a_winner_needs_a_direction(saved):
    decode("report", saved, "--best", "zScore").refused("zScore:max", "Column(better=")
    assert [decodecli.report(saved, best=f"zScore:{end}").winner for end in ("max", "min")] == ["marked", "plain"]
    decode("report", saved, "--best", "zScore:max", "--sort", "zScore:min").refused("opposite")


def test_names_that_differ_only_in_case_stay_apart():
    report = decodecli.report(records(a=[{"KL": 1, "Kl": 2}]), metrics="KL")
    assert {name: one.value for name, one in report.profiles[0].metrics.items()} == {"KL": 1}


def test_other_tools_logs_gain_no_metrics():
    foreign = [{"text": "a b", "latency": 3, "schema": {"type": "object"}, "runtime": {"model": "m"}}]
    assert "latency" not in decodecli.report(foreign).better


def test_values_that_are_not_finite_numbers_are_skipped():
    values = [2, 4.0, None, True, "6", float("nan"), float("inf"), 10**400]
    assert decodecli.report(records(a=[{"z": value} for value in values])).profiles[0].metrics["z"].value == 3


def test_a_tiny_mean_does_not_read_as_zero(save):
    assert "2.00e-07" in decode("report", save(records(a=[{"p_value": 2e-7}]))).out


@pytest.mark.parametrize("name", ["words", "BLEU", "finish_eos"])
def test_a_field_does_not_replace_a_built_in_metric(save, name):
    result = decode("report", save(records(a=[{name: 99}])), "--format", "json")
    metrics = json.loads(result.out)["profiles"][0]["metrics"]
    assert (metrics["words"]["value"], 99 in [one["value"] for one in metrics.values()]) == (2, False)
    assert f"the field {name} is left out" in result.err


@pytest.mark.parametrize("typed", ["drafts_stood", "drafts stood %", "acceptance rate"])
def test_the_acceptance_rate_is_pooled_and_keeps_its_released_name(save, typed):
    drafts = [{"drafts": 10, "drafts_stood": 1}, {"drafts": 30, "drafts_stood": 19}, {"drafts": 0, "drafts_stood": 0}]
    saved = save(records(a=drafts))
    assert decodecli.report(saved, sort=typed).profiles[0].metrics["drafts_stood"].value == 50
    assert decode("report", saved, "--sort", typed).out.startswith("a has acceptance rate 50.0%")


def test_a_sweep_reports_declared_and_undeclared_fields(plugin, job):
    shown = decode("sweep", *job, "--set", "evens=true", "--sort", "zScore", "-o", "r.jsonl").out
    tokens = [token for output in decodecli.load("r.jsonl") if output.profile == "sample" for token in output.token_ids]
    report = decodecli.report("r.jsonl", best="even share")
    share = 100 * sum(token % 2 == 0 for token in tokens) / len(tokens)
    assert report.profiles[1].metrics["even_hits"].value == pytest.approx(share)
    assert report.winner == max(report.profiles, key=lambda row: row.metrics["even_hits"].value).name
    assert ("zScore" in shown.splitlines()[0], "even share: tokens with an even id" in shown) == (True, True)


@pytest.mark.parametrize("metric", ["even_hits", "zscore:min"])
def test_tune_races_on_it(plugin, job, metric):
    shown = decode("tune", *job, "--set", "evens=true", "--metric", metric).out
    assert ("even share" if metric == "even_hits" else "zScore") in shown.partition("The race")[2]


@pytest.mark.parametrize("command", [["sweep", "--sort"], ["tune", "--metric"]])
def test_without_a_plugin_an_undeclared_name_is_refused_before_the_model_loads(job, command):
    job[3] = "./missing"
    decode(*command, "zScore:max", *job).refused("no metric is named")
    decode(*command, "drafts_stod", *job).refused("did you mean drafts_stood")


def test_with_a_plugin_an_undeclared_name_is_checked_against_the_records(plugin, job):
    job += ["--set", "evens=true"]
    decode("tune", *job, "--metric", "zScore").refused("zScore:max", "Column(better=")
    decode("tune", *job, "--metric", "zScroe:max").refused("did you mean zScore")
    decode("sweep", *job, "--sort", "zScroe", "-o", "r.jsonl").refused("did you mean zScore")
    assert len(Path("r.jsonl").read_text().splitlines()) == 40


@pytest.mark.parametrize("command", ["run", "run -n 2", "compare"])
@pytest.mark.parametrize("output_format", ["table", "html"])
def test_views_show_the_numbers(plugin, model, command, output_format):
    shown = decode(*command.split(), "w4", "-m", model, "-p", "sample,evens=true", "--format", output_format).out
    assert ("even share" in shown, "zScore" in shown) == (True, True)


def test_terms_follow_general_rules(plugin, model):
    shown = decode(
        "run", "w4", "-m", model, "-p", "sample,evens=true,min_new_tokens=64", "--seed", 1, "--format", "table"
    )
    expected = ["✓", "tiny term", "2e-07", "w8, w9", "more rows", "bold: an even id"]
    assert [word for word in expected if word not in shown.out] == []


def test_csv_has_a_column_for_each_number_of_the_first_outputs(plugin, model, caplog):
    outputs = list(
        decodecli.Workbench(model).generate("w4", ["greedy", "sample,evens=true,min_new_tokens=4"], max_new_tokens=4)
    )

    def rows(expected):
        written = []
        sink = CsvSink(written.append, expected=expected)
        for output in outputs:
            sink.add(output)
        sink.close()
        return list(csv.DictReader(io.StringIO("".join(written))))

    assert [row["even_tries"] for row in rows(2)] == [row["even_tries"] for row in rows(3)] == ["", "4"]
    assert ["even_tries" in row for row in rows(1)] == [False, False]
    assert "no column for even_tries" in caplog.text
