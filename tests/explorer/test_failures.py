"""Bad values, hostile text, slow models and crashes."""

import asyncio
import os
import re
import signal
import threading
from pathlib import Path

import pytest
from rich.cells import cell_len

import decodecli
from decodecli.errors import PoolFull
from decodecli.explorer import editing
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
        await app.change_setting(key, value)
        *_, field, problem = (row for row in app.screen.splitlines() if value == row.strip() or "✗ " in row[:5])
        assert (field.strip(), words in " ".join(app.screen.split())) == (value, True), problem
        assert [branch.output for branch in app.session.branches] == [before]


@piloted
async def test_a_refusal_words_its_hints_as_flags_and_leaves_out_the_place():
    async with exploring(table.table(table.markov(3, 0), window=6), "a", max_new_tokens=2, size=(140, 30)) as app:
        await app.answer("e", "a" * 7)
        hints = "shorten it, or pass --truncate left, or --truncate right"
        assert f"✗ the prompt has 7 tokens, but the model's window holds 6; {hints}" in app.screen
        await app.press("escape")
        await app.change_setting("suppress_tokens", "[9]")
        assert "✗ suppress_tokens" in app.screen


@piloted
async def test_an_error_in_a_profile_file_keeps_its_place(bench, write):
    async with exploring(bench, max_new_tokens=2) as app:
        await app.answer("o", write("bad.yaml", "strategy: top_p\ntop_p: 2\n"))
        assert "✗ bad.yaml:2: top_p: should be" in app.screen


@piloted
async def test_a_failed_output_words_its_hints_as_flags():
    def logits(tokens):
        if len(tokens) == 3:
            raise PoolFull
        return [1.0, 0.0]

    async with exploring(table.table(logits), "a", max_new_tokens=5, size=(130, 30)) as app:
        assert (app.output.text, "pool is full; raise --pool-size" in app.screen) == ("aa", True)


@piloted
async def test_a_warning_from_the_engine_thread_reaches_the_status_line(bench):
    async with exploring(bench, max_new_tokens=2) as app:
        await app.answer("slash", " w8 w9")
        assert "is 2 tokens; following the first" in app.screen


@piloted
async def test_a_refused_edit_and_a_click_leave_the_generation_running(monkeypatch):
    bench = table.table(table.markov(4, 0))
    started = []
    generate = bench.generate
    monkeypatch.setattr(bench, "generate", lambda *given, **more: started.append(given) or generate(*given, **more))
    async with exploring(bench, "a", "sample", max_new_tokens=10**6, waits=False) as app:
        while not app.output.tokens:
            await asyncio.sleep(0.01)
        started.clear()
        with pytest.raises(decodecli.DecodeError, match="suppress_tokens"):
            await editing.change_setting(app.session, "suppress_tokens", [9])
        app.session.select(app.session.current)
        length = len(app.output.tokens)
        while len(app.output.tokens) < length + 50:
            await asyncio.sleep(0.01)
        assert len(started) == 1  # Only the refused request was started, so the generation was not restarted.


@pytest.mark.parametrize("size", [(80, 24), (200, 50), (30, 10)])
@piloted
async def test_outside_text_stays_text(size, monkeypatch):
    texts = ["[b]x[/]", " 日本語", "\x1b[2J", "\n", "\u202e", "[@click=app.quit][/]\x1b[31m"]
    monkeypatch.setattr(table.Letters, "decode", lambda _, ids: "".join(texts[token] for token in ids))
    monkeypatch.setattr(table.Letters, "encode_prompt", lambda _, text: [5])
    bench = table.table(lambda tokens: [9.0 * (token == (tokens[-1] + 1) % 6) for token in range(6)])
    async with exploring(bench, "[/]\x1b[31m", "greedy,name=[red]", max_new_tokens=6, size=size) as app:
        for key in ("right", "b", "f", "B", "t", "question_mark"):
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
        assert ("step 2 " in app.screen, "generating…" in app.screen) == (True, True)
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
        (["r.jsonl"], "r.jsonl is a file of records, not a prompt; open it with --from r.jsonl"),
        (["w4", "-m", "b", "-m", "c"], "compares two models"),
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
    script = [("cumul.", "i"), ("in place of", "\x1b"), ("Enter", lambda child: child.terminate())]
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
    script = [("cumul.", "\x1b[B\r"), ("greedy@1", lambda child: child.send_signal(number))]
    result = on_terminal("explore", "w4", "-m", model, script=script)
    assert result.status == 128 + number
    assert_rescued(result)


def test_a_crash_restores_the_terminal_and_keeps_the_branches(model, write):
    write("bad/sitecustomize.py", "from decodecli.explorer.screen import MainScreen as S\nS.action_pin = lambda s: 1/0")
    path = os.pathsep.join([str(Path("bad").resolve()), str(Path(decodecli.__file__).parents[1])])
    script = [("cumul.", "\x1b[B\r"), ("greedy@1", "p")]
    result = on_terminal("explore", "w4", "-m", model, script=script, env={"PYTHONPATH": path})
    assert (result.status, "ZeroDivisionError" in result.out) == (1, True)
    assert_rescued(result)
