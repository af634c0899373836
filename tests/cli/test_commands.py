"""`run` and `compare`: options, formats and tables."""

import csv
import io
import json
from pathlib import Path

import pytest
from rich.cells import cell_len

from decodecli.profiles.files import MAIN_SIX
from tests.support.command import decode, on_terminal

HOSTILE = "[/INST] x[i] :smile: \x1b[2J\r\x9b"
SHOWN = r"[/INST] x[i] :smile: \x1b[2J\r\x9b"


def test_a_record_has_every_field(model):
    [record] = decode("run", "w4 w5", "-m", model, "-p", "top_p", "--seed", 3, "--format", "jsonl").records
    fields = "schema id profile index sample prompt prompt_ids reference text token_ids finish_reason logprob score"
    assert set(record) == {*fields.split(), "tokens", "seed", "settings", "runtime", "timing", "notes", "error"}
    assert [record[key] for key in fields.split()[:8]] == [1, "1", "top_p", 0, 0, "w4 w5", [4, 5], None]
    assert "".join(token["text"] for token in record["tokens"]) == record["text"]
    assert sum(token["logprob"] for token in record["tokens"]) == pytest.approx(record["logprob"])
    assert {"final_logprob", "rank", "entropy", "kept", "alternatives"} < set(record["tokens"][0])


def test_piped_run_prints_the_text_alone(model):
    [record] = decode("run", "w4", "-m", model, "--format", "jsonl").records
    assert decode("run", "--prompt", "w4", "-m", model) == (0, record["text"] + "\n", "")


def test_text_lines_align_with_the_input(model, write):
    write("p.txt", "w4\n\n" + "w5 " * 200 + "\nw6\n\n")
    result = decode("run", "--prompts", "p.txt", "-m", model, "-p", "top_k", "-n", 2, "--set", "min_new_tokens=9")
    assert [bool(line) for line in result.out.splitlines()] == [1, 1, 0, 0, 0, 0, 1, 1, 0, 0]
    assert (result.status, result.err.count("error: prompt 2")) == (1, 1)


def test_flags_reach_the_settings(model):
    flags = "--strategy top-k --top-k 5 --top-p .5 --temperature 0.5 --max-new-tokens 3 --prefix w9 --no-chat"
    result = decode("run", "w4", "-m", model, *flags.split(), "--stop", r"\n", "--stop", "no", "--format", "json")
    [record] = json.loads(result.out)
    expected = {"top_k": 5, "top_p": 0.5, "temperature": 0.5, "prefix": "w9", "stop_strings": ["\n", "no"]}
    assert {key: record["settings"][key] for key in expected} == expected
    assert (record["profile"], record["token_ids"][0]) == ("top_k", 9)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("run a --prompt b", "keep one"),
        ("run a -p greedy -p beam", "decode compare"),
        ("run a --top-k 5", "would ignore top_k"),
        ("run a --set top_k", "KEY=VALUE"),
        ("run a --batch-size 0", "--batch-size"),
        ("run a --nonsense", "--nonsense"),
        ("run a --template nothing", "would be dropped"),
        ("run --prompts missing.txt", "missing.txt"),
        ("run a -o no/such/folder.json", "cannot write"),
        ("compare -p greedy,prompt=a -p beam,prompt=b", "disagree about the prompt"),
    ],
)
def test_bad_usage_is_one_line(arguments, words):
    decode(*arguments.split()).refused(words)


def test_the_format_follows_the_ending_and_nothing_is_overwritten_unasked(model, write):
    command = "run", "w4", "-m", model, "-o", "out.json"
    assert decode(*command) == (0, "", "")
    assert json.loads(Path("out.json").read_text())[0]["prompt"] == "w4"
    write("out.json", "precious")
    decode(*command).refused("--overwrite")
    decode(*command, "--overwrite", "-m", "./missing").refused("missing")
    assert Path("out.json").read_text() == "precious"
    assert decode(*command, "--overwrite").status == 0
    assert len(json.loads(Path("out.json").read_text())) == 1


@pytest.mark.parametrize("start", "=+-@")
def test_csv_text_is_never_a_formula(model, start):
    [row] = csv.DictReader(io.StringIO(decode("run", f"--prompt={start}1+1", "-m", model, "--format", "csv").out))
    assert row["prompt"] == f"'{start}1+1"
    assert float(row["logprob"]) < 0


def test_json_does_not_pass_through_the_console(model):
    [record] = decode("run", HOSTILE + "é" * 50, "-m", model, "--format", "jsonl", columns=20).records
    assert record["prompt"] == HOSTILE + "é" * 50


@pytest.mark.parametrize("command", ["run", "compare"])
def test_outside_text_is_shown_literally(model, write, command):
    write("p.yaml", f"strategy: greedy\nname: {json.dumps(HOSTILE)}")
    shown = decode(command, HOSTILE, "-m", model, "-p", "p.yaml", "--format", "table").out
    assert shown.count(SHOWN) >= 2
    assert not set(shown) & set("\x1b\r\x9b")
    assert SHOWN in decode(command, "a", "-p", HOSTILE).refused().replace("\\\\", "\\")


def test_long_words_are_folded_not_cut(model):
    shown = decode("compare", "w4", "-m", model, "-p", "greedy,name=" + "Z" * 100, "-p", "beam", columns=80).out
    assert shown.count("Z") == 200


@pytest.mark.parametrize("columns", [80, 120, 200])
def test_compare_shows_the_six_within_the_width(model, columns):
    shown = decode("compare", "w4 w5", "-m", model, "--seed", 0, columns=columns).out
    assert max(map(cell_len, shown.splitlines())) <= columns
    assert all(shown.count(name) >= 2 for name in MAIN_SIX)
    assert all(word in shown for word in ("▸", "mean logprob", "rep-3", "total"))
    assert "\x1b" not in shown


def test_the_engines_internals_are_shown_only_with_full(model):
    command = "compare", "w4", "-m", model, "--max-new-tokens", 4
    internals = ["share of rows", "forward passes", "runner"]
    plain, full = decode(*command).out, decode(*command, "--full").out
    assert [word for word in internals if word in plain] == []
    assert [word for word in internals if word in full] == internals


def test_isolate_times_each_profile_and_changes_no_output(model):
    command = "compare", "w4", "-m", model, "--seed", 0
    assert "tokens/s" in decode(*command, "--isolate").out
    shared, alone = (decode(*command, *more, "--format", "jsonl").records for more in ([], ["--isolate"]))
    assert [record["token_ids"] for record in shared] == [record["token_ids"] for record in alone]


def test_long_tables_fold_unless_asked(model):
    command = "run", "w4", "-m", model, "-p", "contrastive,min_new_tokens=64", "--format", "table"
    folded, full = decode(*command).out, decode(*command, "--full").out
    assert all(word in folded for word in ("more rows", "entropy", "penalty", "alternatives", "prefill", "tokens/s"))
    assert "more rows" not in full
    assert len(full.splitlines()) > len(folded.splitlines()) + 30


def test_a_terminal_gets_colour_and_its_cursor_back(model):
    shown = on_terminal("run", "w4", "-m", model, "-p", "beam", "-n", 3).out
    assert all(word in shown for word in ("\x1b[38;5;", "rank", "score"))
    assert shown.rindex("\x1b[?25h") > shown.rindex("\x1b[?25l")
    assert "38;5;" not in on_terminal("compare", "w4", "-m", model, env={"NO_COLOR": "1"}).out
