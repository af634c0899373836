"""Random keys, pastes, clicks and resizes, sent faster than the explorer can draw, and the crashes that they found."""

import asyncio
import random
from pathlib import Path

import pytest
from textual import events
from textual.geometry import Size
from textual.keys import key_to_character

import decodecli
from decodecli.explorer import keymap
from decodecli.explorer.dialogs import ChoiceDialog
from decodecli.explorer.saving import Saver
from decodecli.explorer.tree import Tree
from tests.support import table
from tests.support.explorer import exploring, piloted

pytestmark = pytest.mark.slow

KEYS = ["ctrl+q", *(name for keys in keymap.KEYS.values() for key in keys for name in key.actions)]
COMMON_KEYS = ["left", "right", "right", "up", "down", "down", "enter", "escape", "t", "x", "tab"]
DIALOG_KEYS = ["enter"] * 6 + ["escape"] * 4 + ["ctrl+n", "ctrl+z", "ctrl+y", "ctrl+q", "backspace", *"a1sny"]
PASTES = [
    *("", " ", "a", "b a", "3", "0.5", "-1", "beam", "top_p", "seed", "temp", "num_ret", "sample,seed=1", "@1"),
    *("beam,num_return_sequences=2,max_new_tokens=4", "x.jsonl", "x.html", "x.yaml", "a\rb\r", "\x1b[2J\0", "日本語"),
    *("[b]", "\\", "9" * 400, "²", "\udc80", "{a: ["),
]
SIZES = [(80, 24), (80, 24), (60, 16), (140, 14), (30, 10), (5, 3), (1, 1), (80, 4)]


def key(name):
    return events.Key(name, key_to_character(name))


def random_event(app, rng):
    draw = rng.random()
    is_in_a_dialog = app.screen is not app.main
    if draw < 0.01:
        app._driver._size = size = Size(*rng.choice(SIZES))
        return events.Resize(size, size)
    if draw < 0.03:
        kind = rng.choice([events.Click, events.MouseScrollDown])
        return kind(None, rng.randrange(app.size.width), rng.randrange(app.size.height), 0, 0, 1, False, False, False)
    if draw < (0.35 if is_in_a_dialog else 0.04):
        return events.Paste(rng.choice(PASTES))
    return key(rng.choice(DIALOG_KEYS if is_in_a_dialog else KEYS if draw < 0.3 else COMMON_KEYS))


async def handled(app):
    """Wait until the app has taken the events so far, but not for what they start or draw."""
    done = asyncio.Event()
    app.call_later(done.set)
    while not (done.is_set() or app._exception):
        await asyncio.sleep(0)
    if app._exception:
        raise app._exception


def essence(output):
    return output.id, output.index, repr(output.settings), tuple(output.token_ids)


async def use_at_random(monkeypatch, seed, count):
    rng = random.Random(seed)
    monkeypatch.setattr("secrets.randbelow", random.Random(seed).randrange)
    answers, replaced, finished = [], set(), set()
    dismiss, check_path, store = ChoiceDialog.dismiss, Saver.check_path, Tree._store

    def check_path_here(saver, typed, suffixes):
        return check_path(saver, typed.replace("/", "_"), suffixes)

    def store_and_remember(tree, branch, outputs):
        if branch in tree.branches:
            (replaced if branch in tree.notched else finished).update(map(essence, outputs))
        store(tree, branch, outputs)

    monkeypatch.setattr(
        ChoiceDialog, "dismiss", lambda dialog, answer: answers.append(answer) or dismiss(dialog, answer)
    )
    monkeypatch.setattr(Saver, "check_path", check_path_here)
    monkeypatch.setattr(Tree, "_store", store_and_remember)
    bench, second = (table.table(table.markov(5, one), eos=[4], window=12) for one in (0, 1))
    async with exploring(bench, "a", "top_p", second=second, max_new_tokens=5, size=(80, 24)) as driver:
        app, session = driver.app, driver.session

        def stay():
            assert not (session.unsaved or session.unsaved_deletions) or answers.pop() == "y"

        app.exit = stay
        for _ in range(count):
            app.post_message(random_event(app, rng))
            if rng.random() < 0.5:
                await handled(app)
                assert {session.current, *session.pinned} <= set(session.branches)
                finished.update(essence(one.output) for one in session.branches if not (one.request or session.notched))
        await handled(app)
        while app.screen is not app.main:
            await driver.press("escape")
        while session._undo:
            session.undo()
        await app.main._saver.save_records(Path("end.jsonl"))
    records = list(decodecli.load("end.jsonl"))
    assert finished <= set(map(essence, records))
    assert len({(one.id, one.profile, one.index) for one in records}) == len(records) == len(session.branches)
    return records


def test_random_use_neither_crashes_the_explorer_nor_loses_a_branch(write, monkeypatch):
    assert len(asyncio.run(asyncio.wait_for(use_at_random(monkeypatch, 0, 5000), 600))) > 50


@pytest.mark.parametrize("after", ["enter", "escape"])
@piloted
async def test_a_key_right_behind_enter_does_not_close_a_dialog_twice(bench, after):
    async with exploring(bench, max_new_tokens=3) as app:
        for name in ("i", "w", "8", "backspace", "9", "enter", after):
            app.app.post_message(key(name))
        await handled(app.app)
        await app.settle()
        assert (app.app.screen, app.output.token_ids[0]) == (app.app.main, 9)


@piloted
async def test_paging_in_a_branch_that_has_not_been_drawn(bench):
    async with exploring(bench, max_new_tokens=3) as app:
        app.app.main.text_panel.display = False
        await app.press("right", "down", "enter", "pagedown")
        assert app.session.current.step == 2


@piloted
async def test_undoing_a_long_paste_in_a_field(bench):
    async with exploring(bench, max_new_tokens=3) as app:
        await app.press("e")
        app.app.post_message(events.Paste(" w6\r" * 30))
        await app.pilot.pause()
        await app.press("ctrl+z", "enter")
        assert app.output.prompt == "w4 w5"
