"""Picking a record with `--id` and `--last`, and a step with `--at`."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

from decodecli import DecodeError
from decodecli.cli.commands.explain import _step_at
from decodecli.records import saved
from tests.support import tiny
from tests.support.command import decode
from tests.support.table import markov, one, table

pytestmark = pytest.mark.usefixtures("write")  # The tests write in the current folder.

OUTPUT = one(table(markov(3, 0)), max_new_tokens=1)


def save(*records):
    """Each record is given as its id, or as the fields in which it differs from `OUTPUT`."""
    fields = [{"id": record} if isinstance(record, str) else record for record in records]
    lines = [json.dumps(OUTPUT.to_dict() | own | {"line": line}) for line, own in enumerate(fields, 1)]
    Path("r.jsonl").write_text("\n".join(lines))


def shown(*flags):
    return [record["line"] for record in decode("show", "r.jsonl", "--format", "jsonl", *flags).records]


@pytest.mark.parametrize(
    ("ids", "wanted", "lines"),
    [(["10", "1", "11"], "1", [2]), (["ab", "b", "ab"], "a", [1, 3]), (["ab", "ac"], "ac", [2])],
)
def test_an_id_may_be_shortened_and_an_exact_one_wins(ids, wanted, lines):
    save(*ids)
    assert shown("--id", wanted) == lines


def test_a_prefix_must_leave_one_id():
    save("ab", {"id": "ac", "profile": "beam"}, "x", {"id": "xy", "profile": "beam"})
    for flags in ([], ["--last"]):
        decode("show", "r.jsonl", "--id", "a", *flags).refused("2 ids", "--id ab | ac")
    assert shown("--id", "a", "-p", "beam") == [2]
    assert "--id a is taken to mean ac" in decode("show", "r.jsonl", "--id", "a", "-p", "beam").err
    decode("show", "r.jsonl", "--id", "x", "-p", "beam").refused("no record")
    decode("show", "r.jsonl", "--id", "").refused("no record")


@pytest.mark.parametrize(
    ("times", "line"),
    [
        ([None, None], 2),
        (["2027-01-01T10:00:00.000Z", "2027-01-01T09:00:00.000Z"], 1),
        (["2027-01-01T10:00:00.000Z", "2027-01-01T10:00:00.000Z"], 2),
        (["2027-01-01T10:00:00.000Z", None], 2),
        ([5, 3], 2),
        (["soon", "later"], 2),
    ],
)
def test_last_picks_the_latest_time_or_else_the_last_line(times, line):
    save(*({"time": time} if time else {} for time in times))
    assert shown("--last") == [line]
    assert saved.pick("r.jsonl", None, None, None, last=True).extra["line"] == line


def test_last_picks_among_the_records_that_match():
    save({"id": "a", "profile": "beam"}, {"id": "b", "profile": "beam"}, "c")
    assert shown("--last", "-p", "beam") == [2]
    decode("show", "r.jsonl", "--last", "-p", "top_p").refused("no record")
    decode("explain", "r.jsonl", "--step", 1).refused("3 records", "--last")


def test_explain_and_outcomes_take_the_same_options(write):
    prompts = write("p.jsonl", '{"id": "first", "prompt": "w4"}\n{"id": "second", "prompt": "w5"}')
    flags = ["--prompts", prompts, "-p", "sample", "--seed", 0, "--max-new-tokens", 3, "-o", "r.jsonl"]
    assert decode("run", "-m", tiny.folder("llama"), *flags).status == 0
    tokens = saved.pick("r.jsonl", "s", None, None).tokens
    word = "".join(token.text for token in tokens[1:])
    expected = decode("explain", "r.jsonl", "--id", "second", "--step", 2, "--format", "json").out
    assert decode("explain", "r.jsonl", "--last", "--at", word, "--format", "json").out == expected
    decode("explain", "r.jsonl", "--last", "--at", "heron").refused("does not contain 'heron'", word)
    decode("explain", "r.jsonl", "--last", "--at", word, "--step", 1).refused("keep one")
    found = decode(
        "outcomes",
        "--from",
        "r.jsonl",
        "--last",
        "--grade",
        "exact",
        "--reference",
        "w",
        "--budget",
        20,
        "--format",
        "json",
    )
    assert [result["id"] for result in json.loads(found.out)] == ["second"]


PIECES = [("A", "A"), (" he", " he"), ("ron", "ron"), ("\n", "\n"), ("", "\ufffd"), ("é", "\ufffd"), (" he", " he")]
TOKENS = [replace(OUTPUT.tokens[0], text=text, label=label) for text, label in [*PIECES, ("", "</s>")]]


@pytest.mark.parametrize(
    ("text", "step"), [("A", 1), ("heron", 2), (" her", 2), ("on", 3), (r"\n", 4), ("é", 5), ("</s>", 8), ("he", 2)]
)
def test_at_finds_the_step_where_a_text_starts(capsys, text, step):
    assert _step_at(replace(OUTPUT, tokens=TOKENS), text) == step
    assert ("--step 7" in capsys.readouterr().err) == (text == "he")


def test_at_needs_some_text():
    with pytest.raises(DecodeError, match="empty"):
        _step_at(OUTPUT, "")
