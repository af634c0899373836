"""Drives the explorer with Textual's test pilot."""

import asyncio
import contextlib
import functools
import sys
from pathlib import Path
from unittest import mock

from textual import events

from decodecli.cli.app import run_command
from decodecli.cli.commands import explore
from decodecli.explorer.app import Explorer
from decodecli.explorer.panels.text import joined_prompt
from decodecli.explorer.saving import Saver
from decodecli.explorer.session import Session
from decodecli.profiles.resolve import from_mapping, resolve

SEED = 7


def piloted(test):
    @functools.wraps(test)
    def run(*arguments, **named):
        asyncio.run(asyncio.wait_for(test(*arguments, **named), 120))

    return run


class Driver:
    def __init__(self, pilot):
        self.pilot = pilot
        self.app = pilot.app
        self.session = pilot.app.session

    @property
    def output(self):
        return self.session.current.output

    @property
    def screen(self):
        return "\n".join(strip.text for strip in self.app.screen._compositor.render_strips())

    @property
    def text(self):
        """The text of the only pane, without its prompt, marks or whitespace."""
        rows = [row.plain for row in self.app.main.text_panel.rows[1:]]
        assert all(row.rstrip() in self.screen for row in rows)
        text = "".join("".join(rows).replace("▸", "").split())
        return text.removeprefix("".join(joined_prompt(self.session, self.output).split()))

    def rows(self, panel):
        """The rows of a list panel, which must be on the screen, with single spaces between their words."""
        rows = [row.plain for row in self.app.main.lists[panel].rows]
        assert self.app.main.lists[panel].display
        assert all(row.rstrip()[: self.app.main.lists[panel].size.width - 1] in self.screen for row in rows)
        return [" ".join(row.split()) for row in rows]

    @property
    def names(self):
        return [branch.name for branch in self.session.branches]

    def shows(self, output):
        assert self.output.token_ids == output.token_ids
        assert self.text == "".join("".join(token.text or token.label for token in output.tokens).split())

    async def press(self, *keys):
        for key in keys:
            await self.pilot.press(key)
            await self.settle()

    async def answer(self, key, text):
        """Open a dialog, and replace what its field holds."""
        await self.press(key)
        field = self.app.screen.focused
        field.clear()
        field.insert(text)
        await self.press("enter")

    async def paste(self, key, text):
        """Open a dialog, and paste as a terminal does, with a carriage return for each line break."""
        await self.press(key)
        self.app.post_message(events.Paste(text.replace("\n", "\r")))
        await self.pilot.pause()
        await self.press("enter")

    async def change_setting(self, key, value):
        self.app.main.switch_to("settings")
        await self.answer("slash", key)
        await self.answer("enter", value)

    async def settle(self):
        await self.pilot.pause(0)
        while self._is_busy():
            while self._is_busy():
                await asyncio.sleep(0.002)
            await self.pilot.pause(0)  # Drawing the result may start more work.

    def _is_busy(self):
        return self.app.is_running and (not self.session.idle.is_set() or len(self.app.workers) > 1)


def exploring(bench, prompt="w4 w5", *profiles, out=None, size=(100, 30), waits=True, second=None, **flags):
    """`prompt` may be a list of saved outputs, in which case `flags` holds the `step` to open at."""
    session = Session(bench, SEED, second, alternatives=3)
    if isinstance(prompt, list):
        session.open_records(prompt, prompt[0], flags["step"])
    else:
        session.open_prompt(prompt, resolve(profiles or "greedy", from_mapping(flags, "flags")))
    return _driving(session, Saver(session, out and Path(out)), size=size, waits=waits)


def command(*arguments, size=(100, 30)):
    """The explorer as `decode explore` opens it with these arguments."""
    with (
        mock.patch.object(explore, "_run_app", return_value=0) as run_app,
        mock.patch.object(explore, "_require_terminal"),
        mock.patch.object(sys.stderr, "isatty", return_value=True),
    ):
        assert run_command(["explore", *map(str, arguments)]) == 0
    return _driving(*run_app.call_args.args, size=size, waits=True)


@contextlib.asynccontextmanager
async def _driving(session, *arguments, size, waits):
    with session.engine:
        async with Explorer(session, *arguments).run_test(size=size) as pilot:
            driver = Driver(pilot)
            if waits:
                await driver.settle()
            yield driver
