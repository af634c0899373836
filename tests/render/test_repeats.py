"""Repeated samples are shown once, with a count."""

import re
from collections import Counter

import pytest

from tests.support.command import decode

TIMES = "\N{MULTIPLICATION SIGN}"


@pytest.fixture
def options(model):
    return "w4", "-m", model, "-p", "top_k,top_k=2", "-n", 30, "--seed", 0, "--max-new-tokens", 1


@pytest.fixture
def counts(options):
    found = Counter(one["text"].strip() for one in decode("run", *options, "--format", "jsonl").records)
    assert (len(found), found.total()) == (2, 30)
    return found


def test_run_has_a_row_for_each_text(options, counts):
    shown = decode("run", *options, "--format", "table").out
    rows = re.findall(r"^ +\d+ +\d+ +(\d+) +\S+ +1 +length +(w\d+|)", shown, re.MULTILINE)
    assert sorted(rows) == sorted((str(count), text) for text, count in counts.items())
    assert "more outputs" not in shown
    assert len(decode("run", *options, "--format", "text").out.splitlines()) == 30


def test_compare_and_show_put_the_count_in_the_title(write, options, counts):
    assert decode("run", *options, "-o", "out.jsonl").status == 0
    for command in (("compare", *options, "-p", "greedy"), ("show", "out.jsonl")):
        shown = decode(*command, "--format", "table").out
        assert sorted(map(int, re.findall(rf"{TIMES}(\d+)", shown))) == sorted(counts.values())
        assert "more outputs" not in shown
