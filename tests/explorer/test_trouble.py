"""Bad values, hostile text, slow models and sudden ends."""

import asyncio
import os
import re
import signal
import threading
from pathlib import Path

import pytest
from rich.cells import cell_len

import decodecli
from tests.support import table
from tests.support.command import decode, on_terminal
from tests.support.explorer import exploring, piloted

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("key", "value", "words"),
    [
        ("top_p", "2", "top_p: should be less than or equal to 1"),
        ("temperature", "0,7", "has a comma"),
        ("strategy", "bean", "did you mean beam"),
        ("system", "Be brief.", "no chat template"),
        ("suppress_tokens", "[9999]", "9999"),
        ("max_length", "2", "the prompt has 2 tokens"),
    ],
)
@piloted
async def test_a_bad_value_shows_beside_its_field_and_changes_nothing(bench, key, value, words):
    async with exploring(bench, "w4 w5", "top_p", max_new_tokens=4) as app:
        before = app.output
        await app.turn(key, value)
        *_, field, problem = (row for row in app.screen.splitlines() if value == row.strip() or "✗ " in row[:5])
        assert (field.strip(), words in " ".join(app.screen.split())) == (value, True), problem
        assert [line.output for line in app.session.lines] == [before]


@pytest.mark.parametrize("size", [(80, 24), (200, 50), (30, 10)])
@piloted
async def test_outside_text_stays_text(size, monkeypatch):
    texts = ["[b]x[/]", " 日本語", "\x1b[2J", "\n", "\u202e", "[@click=app.quit]"]
    monkeypatch.setattr(table.Letters, "decode", lambda _, ids: "".join(texts[token] for token in ids))
    monkeypatch.setattr(table.Letters, "encode_prompt", lambda _, text: [5])
    bench = table.table(lambda tokens: [9.0 * (token == (tokens[-1] + 1) % 6) for token in range(6)])
    async with exploring(bench, "[/]\x1b[31m", "greedy,name=[red]", max_new_tokens=6, size=size) as app:
        for key in ("right", "b", "t", "question_mark"):
            assert {cell_len(row) for row in app.screen.split("\n")} == {size[0]}
            assert not {"\x1b", "\u202e"} & set(app.screen)
            if size[0] >= 80:
                assert all(text in app.screen for text in ("[b]x[/] 日本語\\x1b[2J↵", "[/]\\x1b[31m", "[red]"))
            await app.press(key)


@piloted
async def test_keys_answer_while_it_decodes_and_a_change_cancels_the_last(write):
    may_step = threading.Semaphore(5)
    chain = table.markov(4, 0)

    def logits(tokens):
        if threading.current_thread() is not threading.main_thread():
            may_step.acquire(timeout=0.3)  # A slow model.
        return chain[tokens[-1]]

    bench = table.table(logits)
    async with exploring(bench, "a", "sample", max_new_tokens=10**6, out="b.jsonl", waits=False) as app:
        first = app.session.current
        while len(first.output.tokens) < 3:
            await asyncio.sleep(0.01)
        await app.pilot.press("right", "down")
        assert ("step 2 " in app.screen, "writing…" in app.screen) == (True, True)
        await app.pilot.press("enter")
        stopped_at = len(first.output.tokens)
        may_step.release(10**7)
        while len(app.output.tokens) < stopped_at + 20:
            await asyncio.sleep(0.01)
        assert len(first.output.tokens) == stopped_at

        await app.pilot.press("s")
        await app.press("escape")
    records = list(decodecli.load("b.jsonl"))
    assert [bench.explain(record, 2).reproduced for record in records] == [True, True]


def test_without_a_terminal_it_says_so(model):
    decode("explore", "w4", "-m", model).refused("needs a terminal")


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["w4", "-o", "b.csv"], "name a .jsonl file"),
        (["w4", "-o", "r.jsonl"], "exists"),
        (["--from", "r.jsonl", "--step", 99], "no step 99"),
        (["--from", "r.jsonl", "--seed", 1], "change them inside"),
        (["--from", "r.jsonl", "-o", "r.jsonl", "--overwrite"], "also an input"),
    ],
)
def test_bad_usage_is_refused_before_the_screen_opens(model, write, flags, words):
    decode("run", "w4", "-m", model, "-o", "r.jsonl")
    result = on_terminal("explore", "-m", model, *flags, columns=200)
    assert (result.status, words in result.out, "\x1b[?1049h" in result.out) == (2, True, False)


def test_the_six_keys_on_a_terminal(model, write):
    decode("run", "w4", "-m", model, "--max-new-tokens", 8, "-o", "r.jsonl")
    [record] = decodecli.load("r.jsonl")
    keys = "\x1b[C\x1b[C\x1b[D\x1b[B\x1b[B\x1b[A\rsq"
    result = on_terminal("explore", "--from", "r.jsonl", "--step", 3, "-o", "b.jsonl", script=[("step 3", keys)])
    assert result.status == 0
    fork = decodecli.Workbench(model).branch(record, 4, [record.tokens[3].alternatives[1].id])
    assert [output.token_ids for output in decodecli.load("b.jsonl")] == [record.token_ids, fork.token_ids]


def test_no_color_leaves_the_terminals_own_colours(model):
    script = [("kept", "i"), ("in place of", "\x1b"), ("Enter", lambda child: child.terminate())]
    result = on_terminal("explore", "w4", "-m", model, env={"NO_COLOR": "1"}, script=script)
    assert result.status == 143
    shown = result.out
    codes = {int(code) for style in re.findall(r"\x1b\[([\d;]+)m", shown) for code in style.split(";")}
    assert (7 in codes, {code for code in codes if code >= 30} - {39, 49}) == (True, set())


def assert_rescued(result):
    assert result.out.rindex("\x1b[?1049l") > result.out.rindex("\x1b[?1049h")
    assert result.out.rindex("\x1b[?25h") > result.out.rindex("\x1b[?25l")
    [name] = re.findall(r"its branches are in (\S+)", result.out)
    assert [output.profile for output in decodecli.load(name)] == ["greedy", "greedy@1"]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_a_signal_restores_the_terminal_and_keeps_the_branches(model, write, number):
    script = [("kept", "\x1b[B\r"), ("greedy@1", lambda child: child.send_signal(number))]
    result = on_terminal("explore", "w4", "-m", model, script=script)
    assert result.status == 128 + number
    assert_rescued(result)


def test_so_does_a_crash(model, write):
    write("bad/sitecustomize.py", "from decodecli.explorer.screen import MainScreen as S\nS.action_pin = lambda s: 1/0")
    path = os.pathsep.join([str(Path("bad").resolve()), str(Path(decodecli.__file__).parents[1])])
    script = [("kept", "\x1b[B\r"), ("greedy@1", "p")]
    result = on_terminal("explore", "w4", "-m", model, script=script, env={"PYTHONPATH": path})
    assert (result.status, "ZeroDivisionError" in result.out) == (1, True)
    assert_rescued(result)
