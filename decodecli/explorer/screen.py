"""What each key does."""

from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from typing import ClassVar

from rich.text import Text
from textual.binding import Binding, BindingType

from decodecli import DecodeError
from decodecli.explorer import keymap, turning
from decodecli.explorer.changes import Changes, last_question
from decodecli.explorer.dialogs import Accept, Ask, Choose, Notice
from decodecli.explorer.keeping import RECORD_ENDINGS, Keeper
from decodecli.explorer.layout import Layout
from decodecli.explorer.line import Line
from decodecli.explorer.session import Session
from decodecli.render import parts
from decodecli.render.safe import unescape

_SURPRISING = 3  # The band of the colours from which on a token counts as a surprise.
_TYPED_TEXT = r"A new word starts with a space; \n is a line break."


class MainScreen(Layout):
    # They have priority, so that keys act in the order pressed, however quickly.
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding(name, f"guarded({action!r})", priority=True)
        for keys in keymap.KEYS.values()
        for key in keys
        for name, action in key.actions.items()
    ]

    def __init__(self, session: Session, changes: Changes, keeper: Keeper) -> None:
        super().__init__(session)
        self._changes = changes
        self._keeper = keeper
        self._writes_under_way = 0
        self._leaves_once_saved = False

    @property
    def _line(self) -> Line:
        return self.session.current

    async def action_guarded(self, action: str) -> None:
        """What cannot be done is said, and changes nothing."""
        self.message = Text()
        self._leaves_once_saved &= self._writes_under_way > 0  # The question for a file's name was turned down.
        try:
            await self.run_action(action)
        except DecodeError as error:
            self.say(str(error), "red")
        self.redraw()

    async def _ask(self, title: str, hint: str, accept: Accept, text: str = "", *, several_lines: bool = False) -> None:
        await self.app.push_screen(Ask(title, hint, accept, text, several_lines=several_lines))

    # Read.

    async def action_sideways(self, by: int) -> None:
        if self.mode != "keys":
            self.action_to_step(self._line.step + by)
            return
        self.keys.problem = None
        try:
            key = self.keys.key
            self.say(await self._changes.turn(key, turning.nudged(key, self.keys.profile, by)))
        except DecodeError as error:
            self.keys.problem = str(error)

    def action_vertical(self, by: int) -> None:
        self.menus[self.mode].move(by)

    def action_to_step(self, step: int) -> None:
        self._line.cursor = max(min(step, len(self._line.output.tokens)), 1)

    def action_to_end(self) -> None:
        self.action_to_step(len(self._line.output.tokens))

    async def action_go_to(self) -> None:
        async def go(text: str) -> None:
            step = int(text) if text.strip().isdecimal() else 0
            self._line.output.token_at(step)
            self.action_to_step(step)
            self.redraw()

        await self._ask("Go to step", f"1 to {len(self._line.output.tokens)}.", go)

    def action_rows(self, by: int) -> None:
        if self.mode == "step":
            self.action_to_step(self.reader.step_rows_away(by) or 1)
        else:
            self.menus[self.mode].move(by)

    def action_surprise(self, direction: int) -> None:
        tokens = self._line.output.tokens
        scale = parts.SCALES[self.reader.scale]
        steps = range(self._line.step + direction, len(tokens) + 1 if direction > 0 else 0, direction)
        for step in steps:
            if scale.band_of(tokens[step - 1]) >= _SURPRISING:
                self.action_to_step(step)
                return
        bands = " or ".join(scale.band_names[_SURPRISING:])
        self.say(f"no {'later' if direction > 0 else 'earlier'} token has {self.reader.scale} {bands}")

    def action_colour(self) -> None:
        scales = list(parts.SCALES)
        self.reader.scale = scales[(scales.index(self.reader.scale) + 1) % len(scales)]

    async def action_find(self) -> None:
        async def look_up(text: str) -> None:
            self.step.mark(await self._changes.look_up(unescape(text)))
            self.switch_to("step")

        if self.mode == "keys":
            await self._ask("Find a key", "Any part of its name.", self.keys.find)
        else:
            await self._ask(f"Look up a token at step {self._line.step}", _TYPED_TEXT, look_up)

    # Branch.

    async def action_enter(self) -> None:
        if self.mode == "keys":
            await self._type_a_value(self.keys.key)
        elif self.mode == "branches":
            self.switch_to("step")
        elif self.step.marked == self._line.output.token_at(self._line.step).id:
            self.say("that is the chosen token; ↑ and ↓ mark another, and i types text")
        else:
            await self._changes.force([self.step.marked])

    async def action_insert(self) -> None:
        title = f"Text in place of step {self._line.step}"
        await self._ask(title, _TYPED_TEXT, lambda text: self._changes.force(unescape(text)))

    async def action_draw_again(self) -> None:
        await self._changes.draw_again()

    async def action_write_on(self) -> None:
        await self._changes.write_on()

    async def action_escape(self) -> None:
        if self.mode == "step":
            await self._changes.stop()
        self.switch_to("step")

    def action_back(self) -> None:
        line = self._line
        if line.origin is None:
            raise DecodeError("this was made from no other branch", "b shows them all")
        line.origin.cursor = line.first_change or line.origin.cursor
        self.session.select(line.origin)

    def action_panel(self, mode: str) -> None:
        self.switch_to("step" if mode == self.mode else mode)

    # Turn and compare.

    async def _type_a_value(self, key: str) -> None:
        async def turn(text: str) -> None:
            self.say(await self._changes.turn(key, turning.read(key, text)))

        self.keys.problem = None
        hint = f"{turning.help_for(key, self.keys.profile)} Leave it empty to reset it."
        await self._ask(key, hint, turn, turning.as_typed(self.keys.profile.settings[key]))

    def action_pin(self) -> None:
        if self._line in self.session.pinned:
            self.session.pinned.remove(self._line)
        else:
            self.session.pinned.append(self._line)
            self.say("pinned: it stays in view beside whatever you go to next, until p is pressed on it again")

    async def action_open_profile(self) -> None:
        await self._ask("Open a profile", "A file or shipped name, as in beam,num_beams=8.", self._changes.open_profile)

    def action_next_pane(self, by: int) -> None:
        lines = self.session.in_view
        if len(lines) == 1:
            raise DecodeError("there is one pane", "p pins it beside the next")
        self.session.pinned = lines  # Or the one that is left would go out of view.
        self.session.select(lines[(lines.index(self._line) + by) % len(lines)])

    # Talk.

    async def action_edit_prompt(self) -> None:
        output = self._line.output
        text = output.extra.get("rendered_prompt", "") if output.prompt is None else output.prompt
        if isinstance(text, list):
            text = text[last_question(text)].get("content") or ""
        await self._ask("Prompt", "", self._changes.edit_prompt, str(text), several_lines=True)

    async def action_add_turn(self) -> None:
        if self._line.output.settings.get("chat") is not True:
            raise DecodeError("a turn needs a chat template, and this prompt went through none", "e edits it")
        await self._ask("Your next message", "", self._changes.add_turn, several_lines=True)

    # Keep.

    async def action_save(self) -> None:
        if self._keeper.path is None:
            await self.action_save_as()
        else:
            self._in_the_background(self._save(self._keeper.path))

    async def action_save_as(self) -> None:
        await self._ask_for_file("Save every branch as records", "branches.jsonl", RECORD_ENDINGS, self._save)

    async def action_save_profile(self) -> None:
        async def write(path: Path) -> None:
            self._keeper.save_profile(path)
            self.say(f"saved the settings as {path}")

        await self._ask_for_file("Save these settings as a profile", "profile.yaml", (".yaml", ".yml"), write)

    async def action_export_page(self) -> None:
        async def write(path: Path) -> None:
            await self._keeper.export_page(path)
            self.say(f"exported every branch to {path}")

        await self._ask_for_file("Export every branch as a page", "branches.html", (".html", ".htm"), write)

    async def _ask_for_file(
        self, title: str, usual: str, endings: Sequence[str], write: Callable[[Path], Awaitable[None]]
    ) -> None:
        await self._ask(title, "", lambda typed: write(self._keeper.claim(typed, endings)), usual)

    async def _save(self, path: Path) -> None:
        if any(line.recipe for line in self.session.lines):
            self.say("saving once every branch is written; Esc ends them where they stand")
        count = await self._keeper.save_records(path)
        self.say(f"saved {parts.counted(count, 'record')} to {path}")
        if self._leaves_once_saved:
            self.app.exit()

    def _in_the_background(self, writing: Awaitable[None]) -> None:
        async def write() -> None:
            try:
                await writing
            except DecodeError as error:
                self._leaves_once_saved = False
                self.say(f"{error}; S saves to another file", "red")
            finally:
                self._writes_under_way -= 1

        self._writes_under_way += 1
        self.run_worker(write())

    async def action_help(self) -> None:
        await self.app.push_screen(Notice(keymap.key_table()))

    async def action_leave(self) -> None:
        async def answered(key: str | None) -> None:
            if key == "y":
                self.app.exit()
            elif key == "s":
                self._leaves_once_saved = True
                await self.action_save()

        if self._writes_under_way and not self._leaves_once_saved:
            self._leaves_once_saved = True
        elif unsaved := len(self.session.unsaved):
            question = f"{'1 branch is' if unsaved == 1 else f'{unsaved} branches are'} unsaved. Leave?"
            answers = {"s": "save and leave", "y": "leave without saving", "n": "stay"}
            await self.app.push_screen(Choose(question, answers), answered)
        else:
            self.app.exit()
