"""The report on a server's log."""

import json

import pytest

import decodecli
from tests.support.command import decode


def logged(number, **more):
    """A record of a request that took `number` seconds. Its settings vary under one profile's name."""
    return {
        **{"schema": 1, "id": f"chatcmpl-{number:024x}", "profile": "greedy", "runtime": {"model": "m"}},
        **{"text": f"a b c {number}", "finish_reason": "eos", "settings": {"max_new_tokens": number}},
        "timing": {"prefill_seconds": 0.25, "decode_seconds": 0.25, "request_seconds": number},
        "time": f"2025-03-01T10:00:{number:02}+00:00",
    } | more


@pytest.fixture
def log():
    records = [logged(number) for number in range(1, 19)]
    records += [logged(number, finish_reason="length", profile="top_p,top_p=0.5") for number in (19, 20)]
    return records + [logged(n, error=f"prompt chatcmpl-{n:024x}: step {n}: the logits are NaN") for n in (30, 31)]


def test_it_leads_with_errors_cut_off_outputs_and_latency(save, log):
    result = decode("report", save(log), columns=200)
    assert result.out.splitlines()[0] == (
        "Of 22 logged outputs, 2 (9.1%) failed and 2 (9.1%) were cut off. "
        "The median latency is 10.0 s, and 95% took at most 19.0 s."
    )
    assert (result.err, result.out.count("the logits are NaN"), "★" in result.out) == ("", 1, False)
    assert "2025-03-01T10:00:01+00:00 to 2025-03-01T10:00:31+00:00" in result.out


def test_its_cells_are_not_compared(save, log):
    found = json.loads(decode("report", save(log), "--format", "json").out)
    assert (found["verdict"]["best"], [row["rank"] for row in found["profiles"]]) == ([], [None, None])
    assert [row["traffic"]["cut_off"] for row in found["profiles"]] == [0, 2]
    assert [(one["error"], one["count"]) for one in found["traffic"]["errors"]] == [("the logits are NaN", 2)]
    assert found["profiles"][1]["metrics"]["latency"]["value"] == 19.5


@pytest.mark.parametrize("output_format", ["markdown", "latex", "html", "csv", "svg"])
def test_every_format_has_the_latency(save, log, output_format):
    assert "latency" in decode("report", save(log), "--format", output_format).out


def test_an_older_log_has_only_the_engines_time(save, log):
    for record in log:
        del record["time"], record["timing"]["request_seconds"]
    shown = " ".join(decode("report", save(log)).out.split())
    assert ("median latency is 0.500 s" in shown, "without the wait in the queue" in shown) == (True, True)


def test_the_table_has_the_busiest_settings(save):
    records = [logged(n, profile=f"greedy,max_new_tokens={min(n, 20)}") for n in range(1, 30)]
    shown = decode("report", save(records)).out
    assert (shown.count("greedy,"), "the 5 least used" in shown) == (15, True)
    assert shown.partition("greedy,")[2].split()[:2] == ["max_new_tokens=20", "10"]


def test_a_job_on_a_logs_prompts_is_no_log():
    assert decodecli.report([logged(1, job={})]).traffic is None


def test_a_rarely_used_setting_that_failed_is_in_the_table(save):
    busy = [logged(number, profile=f"greedy,top_k={number % 20}") for number in range(40)]
    result = decode("report", save([*busy, logged(41, profile="rare", error="the logits are NaN")]), columns=200)
    assert "\nrare " in result.out
