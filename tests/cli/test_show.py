"""`decode show`, and results that are shown as well as saved."""

import json
import re
from pathlib import Path

import pytest
from rich.cells import cell_len

from decodecli import load
from decodecli.records.output import Token
from decodecli.render.rows import rows_of
from tests.support.command import decode, final_screen

RELEASED = Path(__file__).parent.parent / "released/records-1.jsonl"


@pytest.fixture
def saved(model, write):
    write("p.txt", "w4\nw5 w6\n")
    decode("compare", "--prompts", "p.txt", "-m", model, "-p", "greedy", "-p", "top_p", "--seed", 1, "-o", "r.jsonl")
    return list(load("r.jsonl"))


def test_each_line_starts_with_the_step_of_its_first_token(saved):
    shown = decode("show", "r.jsonl", "--id", 2, "-p", "top_p", columns=50).out
    lines = re.findall(r"^ +(\d+) +(w\d+(?: w\d+)+)$", shown, re.MULTILINE)
    assert len(lines) > 1
    for step, text in lines:
        assert "".join(token.text for token in saved[3].tokens[int(step) - 1 :]).lstrip().startswith(text)


def test_a_tree_gives_the_step_of_each_fork(model, write):
    decode("run", "w4", "-m", model, "--max-new-tokens", 6, "-o", "a.jsonl")
    decode("run", "--from", "a.jsonl", "--step", 4, "--force", " w60", "--force", " w61", "-o", "b.jsonl")
    shown = decode("show", "a.jsonl", "b.jsonl", "--tree").out
    assert re.findall(r"@(\d+) [<\d]", shown) == ["1", "4", "4", "4"]


def test_other_formats_hold_the_records_as_they_were(saved):
    assert decode("show", "r.jsonl", "--format", "jsonl").out == Path("r.jsonl").read_text()
    assert decode("show", "r.jsonl", "--format", "text").out.splitlines() == [output.text for output in saved]
    assert len(json.loads(decode("show", "r.jsonl", "--id", 1, "--format", "json").out)) == 2
    decode("show", "r.jsonl", "-o", "page.html")
    assert Path("page.html").read_text().count("<article>") == 4


@pytest.mark.parametrize("flags", [[], ["--full"], ["--tree"], ["--format", "html"], ["--format", "csv"]])
def test_released_records_are_shown(flags):
    shown = decode("show", RELEASED, *flags).out
    assert all(output.profile in shown for output in load(RELEASED))


def test_scored_text_shows_what_would_have_removed_each_token(model, write):
    decode("score", "w4", "--text", " w5 w6 w7", "-m", model, "-p", "top_k,top_k=1", "-o", "s.jsonl")
    shown = decode("show", "s.jsonl").out
    assert ("✗ top_k" in shown, "perplexity" in shown) == (True, True)


def test_what_cannot_be_shown_is_refused(saved, write):
    decode("show", "r.jsonl", "--id", 9).refused("no record", "--id 1 | 2")
    decode("show", write("empty.jsonl", "")).refused("holds no records")
    decode("show", "p.txt").refused("p.txt:1")
    decode("show", RELEASED, "r.jsonl", "-o", "r.jsonl", "--overwrite").refused("also an input")
    assert list(load("r.jsonl")) == saved


@pytest.mark.parametrize("width", [2, 5, 9, 40])
def test_rows_fit_and_lose_nothing(width):
    texts = ["Hi", " 日本語のテキストです", "\n\n", " a", "", "é", "\x1b[2J", " [b]", " averyveryverylongword"]
    tokens = [Token(0, text, text or "\ufffd", 0, 0, 1, 0, 1, False, [], {}) for text in texts]
    rows = rows_of(tokens, width)
    assert max(sum(cell_len(piece.text) for piece in row) for row in rows) <= width
    for step, text in enumerate(texts, 1):
        shown = "".join(piece.text for row in rows for piece in row if piece.step == step)
        assert shown.lstrip() == text.replace("\n", "↵").replace("\x1b", "\\x1b").lstrip()


@pytest.mark.parametrize("command", ["run", "compare"])
def test_a_terminal_shows_what_is_saved(model, write, command):
    screen = "\n".join(final_screen(command, "w4", "-m", model, "-p", "greedy", "--max-new-tokens", 5, "-o", "r.jsonl"))
    [output] = load("r.jsonl")
    assert output.text.strip() in screen
