"""The main screen, which has one action for each key in `keymap`."""

import re
from collections.abc import Callable
from functools import partial
from typing import ClassVar

from rich.text import Text
from textual.binding import Binding, BindingType

from decodecli import DecodeError
from decodecli.explorer import editing, keymap, prompting, settings
from decodecli.explorer.branch import Branch
from decodecli.explorer.dialogs import TextDialog
from decodecli.explorer.file_actions import FileActions
from decodecli.explorer.panels.panel import StepList
from decodecli.render.safe import inline

# In the settings, these actions leave a run of notches unbroken.
_WHILE_TURNING = ("sideways", "vertical", "rows", "find", "enter", "colour", "help", "notes")
_TYPING_HINT = r"A new word starts with a space; \n is a line break."
_LOOK_UP_HINT = r"A word is found with and without its space."


class MainScreen(FileActions):
    # Priority bindings run one at a time, so that fast typing still acts in order.
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding(name, f"guarded({action!r})", priority=True)
        for keys in keymap.KEYS.values()
        for key in keys
        for name, action in key.actions.items()
    ]

    _unsent = ""  # A chat message that could not be sent, which is offered again.

    @property
    def _branch(self) -> Branch:
        return self.session.current

    async def action_guarded(self, action: str) -> None:
        """Run an action. If it raises `DecodeError`, show the error in the status line."""
        self.message = Text()
        self.new_notes = []
        if self.mode != "settings" or not action.startswith(_WHILE_TURNING):
            self.session.end_turning()
        try:
            await self.run_action(action)
        except DecodeError as error:
            self.say(settings.error_text(error), "red")
        self.redraw()

    # Inspect.

    async def action_sideways(self, by: int) -> None:
        if self.mode != "settings":
            self.action_to_step(self._branch.step + by)
            return
        panel = self.settings_panel
        panel.error = None
        try:
            value = settings.next_value(panel.key, panel.profile, by)
            self.say(await editing.change_setting(self.session, panel.key, value, is_notch=True))
        except DecodeError as error:
            panel.error = settings.error_text(error)

    def action_vertical(self, by: int) -> None:
        self.lists[self.mode].move(by)

    def action_to_step(self, step: int) -> None:
        self._branch.cursor = max(min(step, len(self._branch.output.tokens)), 1)

    def action_to_end(self) -> None:
        self.action_to_step(len(self._branch.output.tokens))

    async def action_go_to(self) -> None:
        async def go(text: str) -> None:
            if not re.fullmatch(r"\s*\d{1,18}\s*", text):
                raise DecodeError("type the number of a step")
            step = int(text)
            self._branch.output.token_at(step)
            self.action_to_step(step)
            self.redraw()

        await self.ask("Go to step", f"1 to {len(self._branch.output.tokens)}.", go)

    def action_rows(self, by: int) -> None:
        if self.mode not in ("tree", "settings"):
            self.action_to_step(self.text_panel.step_rows_away(by) or 1)
        else:
            self.lists[self.mode].move(by)

    def action_surprise(self, direction: int) -> None:
        colouring = self.text_panel.colouring
        self._jump(direction, partial(colouring.is_surprising, self._branch), f"token has {colouring.surprise}")

    def action_disagreement(self, direction: int) -> None:
        self._require_second_model()
        if not (paired := self._branch.paired):
            raise DecodeError(self._branch.pair_error or "the models have not been compared on this output yet")
        self._jump(direction, lambda step: paired[step - 1].disagrees, "step has two different likeliest tokens")

    def _jump(self, direction: int, is_wanted: Callable[[int], bool], what: str) -> None:
        end = len(self._branch.output.tokens) + 1 if direction > 0 else 0
        if step := next(filter(is_wanted, range(self._branch.step + direction, end, direction)), None):
            self.action_to_step(step)
        else:
            self.say(f"no {'later' if direction > 0 else 'earlier'} {what}")

    def action_colour(self) -> None:
        self.text_panel.colouring.cycle()

    async def action_find(self) -> None:
        async def find_setting(text: str) -> None:
            self.say(self.settings_panel.find(text))

        async def look_up(text: str) -> None:
            self.say(await self.step_panel.look_up(text))
            self.switch_to("step")

        if self.mode == "settings":
            await self.ask("Find a setting", "Type any part of its name.", find_setting)
        else:
            self.action_to_step(self._branch.step)
            await self.ask(f"Look up a token at step {self._branch.step}", _LOOK_UP_HINT, look_up, escapes=True)

    def action_models(self) -> None:
        self._require_second_model()
        self.home = "step" if self.mode == "models" else "models"
        self.switch_to(self.home)

    def _require_second_model(self) -> None:
        if self.session.pair is None:
            raise DecodeError("only one model is loaded", "start with two, as in -m ORIGINAL -m FILE.gguf")

    # Branch.

    async def action_enter(self) -> None:
        if self.mode == "settings":
            await self._ask_for_value()
            return
        if isinstance(panel := self.lists[self.mode], StepList):
            await panel.enter()
        if self.mode != "step":
            self.switch_to(self.home)

    async def action_insert(self) -> None:
        self.action_to_step(self._branch.step)  # A cursor beyond the tokens so far would move on while the user types.
        title = f"Text in place of step {self._branch.step}"
        await self.ask(title, _TYPING_HINT, partial(editing.force, self.session), escapes=True)

    async def action_resample(self) -> None:
        await editing.resample(self.session)

    async def action_extend(self) -> None:
        await editing.extend(self.session)

    async def action_escape(self) -> None:
        if self.mode == self.home:
            await editing.stop(self.session)
        self.switch_to(self.home)

    def action_parent(self) -> None:
        branch = self._branch
        if branch.parent is None:
            raise DecodeError("this branch has no parent", "press b to see all branches")
        branch.parent.cursor = branch.first_change or branch.parent.cursor
        self.session.select(branch.parent)

    def action_panel(self, mode: str) -> None:
        self.switch_to(self.home if mode == self.mode else mode)

    async def action_rename(self) -> None:
        async def rename(name: str) -> None:
            self.session.rename(name)

        await self.ask("Name this branch", "", rename, self._branch.output.profile)

    def action_delete(self) -> None:
        name = self._branch.name
        self.session.delete()
        self.say(f"deleted {name}; press z to undo")

    def action_undo(self) -> None:
        self.say(self.session.undo())

    # Change and compare.

    async def _ask_for_value(self) -> None:
        key, profile = self.settings_panel.key, self.settings_panel.profile

        async def change(text: str) -> None:
            self.say(await editing.change_setting(self.session, key, settings.parse_value(key, text)))

        self.settings_panel.error = None
        hint = f"{settings.help_for(key, profile)} Leave it empty to reset it."
        await self.ask(key, hint, change, settings.format_value(profile.settings.get(key)))

    def action_pin(self) -> None:
        if self._branch in self.session.pinned:
            self.session.pinned.remove(self._branch)
        else:
            self.session.pinned.append(self._branch)
            self.say("pinned: this branch stays in view until you press p on it again")

    async def action_open_profile(self) -> None:
        async def open_profile(spec: str) -> None:
            self.say(await editing.open_profile(self.session, spec))

        hint = "Give a file or a shipped name, as in beam,num_beams=8."
        await self.ask("Open a profile", hint, open_profile, with_place=True)

    def action_next_pane(self, by: int) -> None:
        branches = self.session.in_view
        if len(branches) == 1:
            raise DecodeError("only one branch is in view", "press p to pin it, and then go to another")
        self.session.pinned = branches  # Pinning keeps the pane that the cursor leaves in view.
        self.session.select(branches[(branches.index(self._branch) + by) % len(branches)])

    # Prompt.

    async def action_edit_prompt(self) -> None:
        text = prompting.editable_text(self._branch.output)
        await self.ask("Prompt", "", partial(prompting.edit_prompt, self.session), text, multiline=True)

    async def action_add_turn(self) -> None:
        async def send(chats: list[Branch], text: str) -> None:
            self._unsent = text
            await prompting.add_turn(self.session, chats, text)
            self._unsent = ""
            self.say(None)

        async def accept(text: str) -> None:
            chats = prompting.chats_in_view(self.session)
            await self.once_finished(chats, "sending your message", partial(send, chats, text))

        prompting.chats_in_view(self.session)
        await self.ask("Your next message", "", accept, self._unsent, multiline=True)

    # Help.

    async def action_help(self) -> None:
        await self.app.push_screen(TextDialog(keymap.key_table()))

    async def action_notes(self) -> None:
        await self.app.push_screen(TextDialog(Text("\n".join(map(inline, self.notes)) or "There are no notes.")))
