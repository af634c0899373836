"""Every view sets the thought apart from the answer."""

import csv
import io
import json
import re
from dataclasses import replace
from pathlib import Path

import pytest
from rich.console import Console

from decodecli import Usage
from decodecli.cli import live
from decodecli.records.thinking import THINKING_FIELDS
from decodecli.render.compare_view import BranchView
from decodecli.render.run_view import RunView
from decodecli.render.saved_view import SavedView
from decodecli.render.thought import Thought, thinking_of, thought_of
from tests.support.browser import opened
from tests.support.command import decode
from tests.support.thinker import TEXT_TAG, THOUGHT, recited, reciting

ANSWER = [f" a{number}" for number in range(50)]


@pytest.fixture(params=["text", "special", "joined"])
def output(request):
    """A long thought and its answer. The closing tag is text, a special token, or ends in the answer's first token."""
    if request.param == "special":
        return recited([*THOUGHT, "</think>", "Oslo", *ANSWER], special=["</think>"])
    tag = [*TEXT_TAG, "Oslo"] if request.param == "text" else ["</", "think", ">Oslo"]
    return recited([*THOUGHT, *tag, *ANSWER])


VIEWS = {
    "run": lambda console, full: RunView(console, 1, Usage, many=False, full=full),
    "compare": lambda console, full: BranchView(console, 1, many=False, full=full, tree=False),
    "tree": lambda console, full: BranchView(console, 1, many=False, full=full, tree=True),
    "show": lambda console, full: SavedView(console, many=False, full=full, tree=False),
}


def drawn(view, output, full=False):
    """The text that is not dim, and all the text."""
    console = Console(file=io.StringIO(), record=True, width=100)
    sink = VIEWS[view](console, full)
    sink.add(output)
    sink.close()
    bright = "".join(one.text for one in console._record_buffer if not (one.style and one.style.dim))
    return bright, " ".join(console.export_text().split())


@pytest.mark.parametrize(
    ("script", "special", "expected"),
    [
        (["Easy", *TEXT_TAG, "Oslo"], [], Thought(4, "", 1)),
        (["Easy", "</think", ">Oslo"], [], Thought(2, ">", 1)),
        (["Easy", "</think>", "<eos>"], ["</think>", "<eos>"], Thought(2, "", 1)),
        (["</think>", "Oslo"], ["</think>"], Thought(1, "", 0)),
        (["36", " or", " 42"], [], Thought(3, "", 3, finished=False)),
    ],
)
def test_the_thought_ends_at_the_same_step_with_or_without_saved_fields(script, special, expected):
    output = recited(script, special)
    old = replace(output, extra={name: value for name, value in output.extra.items() if name not in THINKING_FIELDS})
    new = replace(old, extra=old.extra | thinking_of(old))
    damaged = replace(new, extra=new.extra | {"after_thinking": "not its end", "thinking_tokens": None})
    assert [thought_of(one) for one in (old, new, damaged)] == [expected] * 3


def test_an_output_that_opens_no_thought_has_none():
    output = recited(["The tag", " </think>", " closes."], prompt="Q")
    assert not thought_of(output)
    assert [view for view in VIEWS if "thought" in drawn(view, output)[1]] == []


@pytest.mark.parametrize("full", [False, True])
@pytest.mark.parametrize("view", VIEWS)
def test_only_the_answer_is_bright(view, output, full):
    bright, whole = drawn(view, output, full)
    assert ("Oslo a0 a1" in bright, " a49" in bright) == (True, True)
    assert not {word.strip() for word in THOUGHT} & set(bright.replace("·", " ").split())
    assert ("t150 t151" in whole) == (full or view == "show")


def test_compare_folds_the_thought_to_a_line_with_its_length(output):
    assert f"[thought for 200 tokens] Oslo{''.join(ANSWER)} " in drawn("compare", output)[1]
    assert " t0" not in drawn("compare", output)[1]


def test_a_folded_token_table_has_rows_of_the_answer_only(output):
    whole = drawn("run", output)[1]
    assert ("·a49" in whole, "·t" in whole, "are the thought" in whole) == (True, False, True)


@pytest.mark.parametrize("view", VIEWS)
def test_an_output_that_never_finished_thinking_says_so(view):
    assert "never finished thinking" in drawn(view, recited(["36", " or", " 42"]))[1]


def test_a_notebook_marks_the_end_of_the_thought(output):
    assert "[thought for 200 tokens] Oslo" in " ".join(re.sub("<.*?>", "", output._repr_html_()).split())


def test_the_live_view_dims_the_thought():
    bench = reciting(["Easy", *TEXT_TAG, "Oslo", "."])
    frames = []

    def watch(partials):
        for text in (live._latest(partial, 14, str) for partial in partials):
            frames.append((text.plain, "".join(text.plain[span.start : span.end] for span in text.spans)))

    list(bench.generate(["<think>"], "greedy", max_new_tokens=6, watch=watch))
    assert ("Easy", "Easy") in frames
    assert ("sy</think>Oslo", "sy</think>") in frames


def save(write, *outputs):
    return write("r.jsonl", "".join(json.dumps(output.to_dict()) + "\n" for output in outputs))


def test_csv_has_the_answer_and_piped_text_has_everything(write):
    name = save(write, recited(["Easy", *TEXT_TAG, "Oslo"]), replace(recited(["36", " or"]), id="2"))
    rows = csv.DictReader(io.StringIO(decode("show", name, "--format", "csv").out))
    cells = [(row["text"], row["thinking_tokens"], row["after_thinking"], row["thinking_finished"]) for row in rows]
    assert cells == [("Easy</think>Oslo", "1", "Oslo", "True"), ("36 or", "2", "", "False")]
    assert decode("show", name, "--format", "text").out == "Easy</think>Oslo\n36 or\n"


def test_the_page_collapses_the_thought(write):
    decode("show", save(write, recited(["Easy", "</think", ">Oslo", "."])), "-o", "page.html")
    with opened(Path("page.html")) as page:
        card = page.locator("article")
        assert ("Easy" in card.inner_text(), "thought for 1 token\n" in card.inner_text()) == (False, True)
        assert page.locator("article > .output").text_content() == "Oslo."
        page.locator("article > .output .token").last.hover()
        assert page.locator("#tip").inner_text().startswith("step 4 ")
        assert page.locator("rect").last.get_attribute("class") == "marked"
        card.locator("summary").click()
        assert "Easy</think>" in card.inner_text()
