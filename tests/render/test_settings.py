"""Every view of several profiles shows the settings in which they differ."""

import csv
import html
import io
import json
from pathlib import Path

import pytest

from decodecli import Workbench
from tests.support.command import decode

DIFFERENCES = [
    "strategy=top_p top_p=0.9 temperature=1.0 min_p=0.0",
    "strategy=sample temperature=1.2 min_p=0.1 top_p=1.0",
]


@pytest.fixture
def run(model, write):
    write("p.txt", "w4\nw5\n")

    def run(command, *more):
        fixed = [] if command.startswith("show") else ["-m", model, "--max-new-tokens", 3]
        return decode(*command.split(), *more, *fixed, columns=200)

    run("compare --prompts p.txt -p top_p -p min_p -o r.jsonl")
    return run


@pytest.mark.parametrize(
    "command",
    [
        *(f"compare w4 -p top_p -p min_p {flags}" for flags in ("", "--tree", "--format html")),
        *(f"score w4 --text w5 -p top_p -p min_p {flags}" for flags in ("", "--format html")),
        *(f"show r.jsonl {flags}" for flags in ("", "--id 2", "--id 2 --tree", "--format html")),
    ],
)
def test_a_default_is_shown_beside_the_value_that_another_profile_sets(run, command):
    shown = run(command).out
    assert [line for line in DIFFERENCES if line not in shown] == []


@pytest.mark.parametrize("command", ["compare --prompts p.txt -p top_p -p min_p", "show r.jsonl"])
def test_the_differences_follow_the_summary_of_many_prompts(run, command):
    ending = run(command).out.partition("mean logprob")[2]
    assert [line for line in DIFFERENCES if line not in ending] == []


@pytest.mark.parametrize("command", ["compare --prompts p.txt -p top_p -p min_p", "show r.jsonl"])
def test_plain_text_leaves_the_differences_to_notes(run, command):
    result = run(command, "--format", "text")
    assert ("=" in result.out, len(result.out.splitlines())) == (False, 4)
    assert result.err == f"note: top_p has {DIFFERENCES[0]}\nnote: min_p has {DIFFERENCES[1]}\n"


def test_strategies_are_left_out_if_every_name_gives_its_own(run):
    assert "strategy=" not in run("compare w4 -p top_p -p greedy --tree").out


def test_a_report_gives_the_strategy_of_every_cell_or_of_none(run):
    shown = decode("report", "r.jsonl", "--format", "table", columns=200).out
    assert ("strategy=top_p" in shown, "strategy=sample" in shown) == (True, True)


def test_csv_gains_a_last_column_of_settings(run):
    table = csv.DictReader(io.StringIO(run("show r.jsonl --id 1 --format csv").out))
    assert [json.loads(row["settings"]).get("temperature") for row in table] == [None, 1.2]
    assert table.fieldnames[-2:] == ["error", "settings"]


def test_run_and_a_notebook_show_the_settings_once(run, model):
    line = "strategy=sample temperature=1.2 min_p=0.1 chat=false max_new_tokens=3"
    assert run("run --prompts p.txt -p min_p --format table").out.count(line) == 1
    assert line in next(Workbench(model).generate("w4", "min_p", max_new_tokens=3))._repr_html_()


def test_long_values_keep_every_part_in_which_they_differ(run, write):
    for name, middle in {"a": "FIRST and then ONE", "b": "OTHER and then ONE", "c": "OTHER and then TWO"}.items():
        write(f"{name}.yaml", f"strategy: greedy\nstop_strings: [{'x' * 300} {middle} {'y' * 300}]")
    shown = html.unescape(run("compare w4 -p a.yaml -p b.yaml -p c.yaml --format html").out)
    for middle in ("FIRST and then ONE", "OTHER and then ONE", "OTHER and then TWO"):
        assert f"stop_strings=…{'x' * 11} {middle} {'y' * 11}…" in shown


def test_seeds_are_a_difference_only_if_they_differ(run, write):
    write("a.yaml", "extends: top_p\nseed: 1")
    write("b.yaml", "extends: top_p\nseed: 2")
    shown = run("compare w4 -p a.yaml -p b.yaml --tree").out
    assert ("a  seed=1" in shown, "b  seed=2" in shown) == (True, True)
    assert "seed=" not in run("compare w4 -p a.yaml -p greedy --tree").out


@pytest.mark.parametrize("flags", ["", "--tree", "--format html"])
@pytest.mark.parametrize("prompts", ["w4", "--prompts p.txt"])
def test_two_files_that_use_one_name_for_other_settings_are_told_apart(run, prompts, flags):
    run(f"run {prompts} -p top_p --seed 1 -o a.jsonl")
    run(f"run {prompts} -p top_p --seed 1 --temperature 0.5 -o b.jsonl")
    shown = run(f"show a.jsonl b.jsonl {flags}").out
    assert [word for word in ("top_p-2", "temperature=1.0", "temperature=0.5") if word not in shown] == []


def test_the_keys_of_a_plug_in_that_is_not_loaded_are_compared_too(run, write):
    records = [json.loads(line) for line in Path("r.jsonl").read_text().splitlines()[:2]]
    for number, record in enumerate(records):
        record["settings"]["watermark"] = number
    shown = run("show", write("own.jsonl", "\n".join(map(json.dumps, records)))).out
    assert [word for word in ("watermark=0", "watermark=1", "temperature=1.2") if word not in shown] == []
    assert "dry_base" not in shown
