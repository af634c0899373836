"""Stopping and editing while outputs are being written, and losing the terminal."""

import asyncio
import os
import pty
import signal
import termios
from contextlib import contextmanager
from pathlib import Path

import pytest

import decodecli
from decodecli.explorer import editing
from tests.support import table
from tests.support.command import start
from tests.support.explorer import exploring, piloted

pytestmark = pytest.mark.slow

ENDLESS = {"max_new_tokens": 10**6, "waits": False}


async def until_written(branches, count):
    while min(len(branch.output.tokens) for branch in branches) < count:
        await asyncio.sleep(0.01)


@piloted
async def test_escape_stops_every_pane_even_a_fork_that_has_not_begun(monkeypatch):
    monkeypatch.setattr(editing, "_STOP_SECONDS", None)
    bench = table.table(table.markov(4, 0))
    async with exploring(bench, "a", "sample", "greedy", **ENDLESS) as app:
        first = app.session.current
        await until_written(app.session.branches, 5)
        await editing.force(app.session, "abcd" * 3)
        app.session.pinned.append(app.session.current)
        app.session.select(first)  # The fork now waits for the other two.
        await app.press("escape")
        outputs = [branch.output for branch in app.session.in_view]
        assert [output.finish_reason for output in outputs] == ["length"] * 3
        assert outputs[2].text == "abcd" * 3
    assert all(bench.explain(output, 2).reproduced for output in outputs)


@piloted
async def test_escape_keeps_what_is_shown_if_decoding_it_again_takes_too_long(monkeypatch):
    monkeypatch.setattr(editing, "_STOP_SECONDS", 0)
    bench = table.table(table.markov(4, 0))
    async with exploring(bench, "a", "sample", "beam", **ENDLESS) as app:
        await until_written(app.session.branches, 20)
        shown = [branch.output.text for branch in app.session.branches]
        await editing.stop(app.session)
        assert not app.session.generating
        assert [branch.output.text for branch in app.session.branches] == shown
        await app.settle()
        assert ("· stopped" in app.screen, "it was stopped after" in app.output.error) == (True, True)
        assert app.session.current.explanations[2].reproduced


@piloted
async def test_typed_text_makes_its_fork_while_the_output_is_being_written():
    async with exploring(table.table(table.markov(4, 0)), "a", "sample", **ENDLESS) as app:
        first = app.session.current
        await until_written([first], 5)
        await app.app.main.action_insert()
        app.app.screen.query_one("TextArea").insert("ddd")
        await app.app.screen.action_submit()
        while app.session.current is first or len(app.output.tokens) < 6:
            await asyncio.sleep(0.01)
        assert (app.output.text[:3], first.request is None) == ("ddd", False)


@contextmanager
def with_an_unsaved_branch(model):
    """The explorer and its terminal. The process is in a session of its own, so a hang-up sends it no signal."""
    ours, theirs = pty.openpty()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    env = os.environ | {"TERM": "xterm-256color", "COLUMNS": "100", "LINES": "24"}
    with (
        start("explore", "w4", "-m", model, env=env, start_new_session=True, **streams) as child,
        os.fdopen(ours, "r+b", buffering=0) as terminal,
        os.fdopen(theirs, "r+b", buffering=0) as its_side,
    ):
        shown = b""
        for awaited, keys in ((b"cumul.", b"\x1b[B\r"), (b"greedy@1", b"")):
            while awaited not in shown:
                shown += terminal.read(1 << 16)
            terminal.write(keys)
        try:
            yield child, terminal, its_side
        finally:
            child.kill()
    [saved] = Path().glob("decode-explore-*.jsonl")
    assert [output.profile for output in decodecli.load(saved)] == ["greedy", "greedy@1"]


def test_it_saves_and_exits_when_its_terminal_goes_away_with_no_signal(model, write):
    with with_an_unsaved_branch(model) as (child, terminal, _):
        terminal.close()
        assert child.wait(60) == 128 + signal.SIGHUP


def test_it_obeys_sigterm_when_its_terminal_takes_no_output(model, write):
    with with_an_unsaved_branch(model) as (child, terminal, its_side):
        termios.tcflow(its_side, termios.TCOOFF)
        terminal.write(b"\x1b[C\x1b[D" * 40)
        child.terminate()
        assert child.wait(60) == 128 + signal.SIGTERM
