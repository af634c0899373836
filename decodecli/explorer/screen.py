"""The main screen, which has one action for each key in `keymap`."""

from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from pathlib import Path
from typing import ClassVar

from rich.text import Text
from textual.binding import Binding, BindingType

from decodecli import DecodeError
from decodecli.explorer import editing, keymap, settings
from decodecli.explorer.branch import Branch
from decodecli.explorer.dialogs import Accept, ChoiceDialog, HelpDialog, InputDialog
from decodecli.explorer.layout import Layout
from decodecli.explorer.saving import RECORD_SUFFIXES, Saver
from decodecli.explorer.session import Session
from decodecli.render import parts

_SURPRISING = 3  # A token counts as a surprise from this colour band on.
_TYPING_HINT = r"A new word starts with a space; \n is a line break."


class MainScreen(Layout):
    # Priority bindings run one at a time, so that fast typing still acts in order.
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding(name, f"guarded({action!r})", priority=True)
        for keys in keymap.KEYS.values()
        for key in keys
        for name, action in key.actions.items()
    ]

    def __init__(self, session: Session, saver: Saver) -> None:
        super().__init__(session)
        self._saver = saver
        self._pending_saves = 0
        self._quits_once_saved = False

    @property
    def _branch(self) -> Branch:
        return self.session.current

    async def action_guarded(self, action: str) -> None:
        """Run an action. If it raises `DecodeError`, show the error in the status line."""
        self.message = Text()
        self._quits_once_saved &= self._pending_saves > 0  # Otherwise the user cancelled the file name dialog.
        try:
            await self.run_action(action)
        except DecodeError as error:
            self.say(settings.error_text(error), "red")
        self.redraw()

    async def _ask(self, title: str, hint: str, accept: Accept, text: str = "", **options: bool) -> None:
        await self.app.push_screen(InputDialog(title, hint, accept, text, **options))

    # Inspect.

    async def action_sideways(self, by: int) -> None:
        if self.mode != "settings":
            self.action_to_step(self._branch.step + by)
            return
        panel = self.settings_panel
        panel.error = None
        try:
            value = settings.next_value(panel.key, panel.profile, by)
            self.say(await editing.change_setting(self.session, panel.key, value))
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
            step = int(text) if text.strip().isdecimal() else 0
            self._branch.output.token_at(step)
            self.action_to_step(step)
            self.redraw()

        await self._ask("Go to step", f"1 to {len(self._branch.output.tokens)}.", go)

    def action_rows(self, by: int) -> None:
        if self.mode == "step":
            self.action_to_step(self.text_panel.step_rows_away(by) or 1)
        else:
            self.lists[self.mode].move(by)

    def action_surprise(self, direction: int) -> None:
        tokens = self._branch.output.tokens
        scale = parts.SCALES[self.text_panel.scale]
        steps = range(self._branch.step + direction, len(tokens) + 1 if direction > 0 else 0, direction)
        for step in steps:
            if (scale.band_of(tokens[step - 1]) or 0) >= _SURPRISING:
                self.action_to_step(step)
                return
        bands = " or ".join(scale.band_names[_SURPRISING:])
        self.say(f"no {'later' if direction > 0 else 'earlier'} token has {self.text_panel.scale} {bands}")

    def action_colour(self) -> None:
        scales = list(parts.SCALES)
        self.text_panel.scale = scales[(scales.index(self.text_panel.scale) + 1) % len(scales)]

    async def action_find(self) -> None:
        async def look_up(text: str) -> None:
            self.step_panel.select_token(await self.session.look_up(text))
            self.switch_to("step")

        if self.mode == "settings":
            await self._ask("Find a setting", "Type any part of its name.", self.settings_panel.find)
        else:
            await self._ask(f"Look up a token at step {self._branch.step}", _TYPING_HINT, look_up, escapes=True)

    # Branch.

    async def action_enter(self) -> None:
        if self.mode == "settings":
            await self._ask_for_value()
        elif self.mode == "tree":
            self.switch_to("step")
        elif self.step_panel.selected == self._branch.output.token_at(self._branch.step).id:
            self.say("that is the chosen token; select another with ↑ and ↓, or press i to type text")
        else:
            await editing.force(self.session, [self.step_panel.selected])

    async def action_insert(self) -> None:
        self.action_to_step(self._branch.step)  # A cursor beyond the tokens so far would move on while the user types.
        title = f"Text in place of step {self._branch.step}"
        await self._ask(title, _TYPING_HINT, partial(editing.force, self.session), escapes=True)

    async def action_resample(self) -> None:
        await editing.resample(self.session)

    async def action_extend(self) -> None:
        await editing.extend(self.session)

    async def action_escape(self) -> None:
        if self.mode == "step":
            await editing.stop(self.session)
        self.switch_to("step")

    def action_parent(self) -> None:
        branch = self._branch
        if branch.parent is None:
            raise DecodeError("this branch has no parent", "press b to see all branches")
        branch.parent.cursor = branch.first_change or branch.parent.cursor
        self.session.select(branch.parent)

    def action_panel(self, mode: str) -> None:
        self.switch_to("step" if mode == self.mode else mode)

    # Change and compare.

    async def _ask_for_value(self) -> None:
        key, profile = self.settings_panel.key, self.settings_panel.profile

        async def change(text: str) -> None:
            self.say(await editing.change_setting(self.session, key, settings.parse_value(key, text)))

        self.settings_panel.error = None
        hint = f"{settings.help_for(key, profile)} Leave it empty to reset it."
        await self._ask(key, hint, change, settings.format_value(profile.settings[key]))

    def action_pin(self) -> None:
        if self._branch in self.session.pinned:
            self.session.pinned.remove(self._branch)
        else:
            self.session.pinned.append(self._branch)
            self.say("pinned: this branch stays in view until you press p on it again")

    async def action_open_profile(self) -> None:
        hint = "Give a file or a shipped name, as in beam,num_beams=8."
        await self._ask("Open a profile", hint, partial(editing.open_profile, self.session), with_place=True)

    def action_next_pane(self, by: int) -> None:
        branches = self.session.in_view
        if len(branches) == 1:
            raise DecodeError("only one branch is in view", "press p to pin it, and then go to another")
        self.session.pinned = branches  # Pinning keeps the pane that the cursor leaves in view.
        self.session.select(branches[(branches.index(self._branch) + by) % len(branches)])

    # Prompt.

    async def action_edit_prompt(self) -> None:
        output = self._branch.output
        text = output.extra.get("rendered_prompt", "") if output.prompt is None else output.prompt
        if isinstance(text, list):
            text = text[editing.last_user_message(text)].get("content") or ""
        await self._ask("Prompt", "", partial(editing.edit_prompt, self.session), str(text), multiline=True)

    async def action_add_turn(self) -> None:
        if self._branch.output.settings.get("chat") is not True:
            raise DecodeError("this prompt used no chat template, so it has no turns", "press e to edit it")
        await self._ask("Your next message", "", partial(editing.add_turn, self.session), multiline=True)

    # Save.

    async def action_save(self) -> None:
        if self._saver.path is None:
            await self.action_save_as()
        else:
            self._pending_saves += 1
            self.run_worker(self._save_in_background(self._saver.path))

    async def action_save_as(self) -> None:
        await self._ask_for_file("Save every branch as records", "branches", RECORD_SUFFIXES, self._save)

    async def action_save_profile(self) -> None:
        async def write(path: Path) -> None:
            self._saver.save_profile(path)
            self.say(f"saved the settings as {path}")

        await self._ask_for_file("Save these settings as a profile", "profile", (".yaml", ".yml"), write)

    async def action_export_page(self) -> None:
        async def write(path: Path) -> None:
            await self._saver.export_page(path)
            self.say(f"exported every branch to {path}")

        await self._ask_for_file("Export every branch as a page", "branches", (".html", ".htm"), write)

    async def _ask_for_file(
        self, title: str, stem: str, suffixes: Sequence[str], write: Callable[[Path], Awaitable[None]]
    ) -> None:
        default = self._saver.suggest_name(stem, suffixes[0])
        await self._ask(title, "", lambda typed: write(self._saver.check_path(typed, suffixes)), default)

    async def _save(self, path: Path) -> None:
        if any(branch.request for branch in self.session.branches):
            self.say("saving once every branch is finished; press Esc to stop them now")
        count = await self._saver.save_records(path)
        self.say(f"saved {parts.counted(count, 'record')} to {path}")
        if self._quits_once_saved:
            self.app.exit()

    async def _save_in_background(self, path: Path) -> None:
        try:
            await self._save(path)
        except DecodeError as error:
            self._quits_once_saved = False
            self.say(f"{settings.error_text(error)}; press S to save to another file", "red")
        finally:
            self._pending_saves -= 1

    async def action_help(self) -> None:
        await self.app.push_screen(HelpDialog())

    async def action_confirm_quit(self) -> None:
        async def answered(key: str | None) -> None:
            if key == "y":
                self.app.exit()
            elif key == "s":
                self._quits_once_saved = True
                await self.action_save()

        if self._pending_saves and not self._quits_once_saved:
            self._quits_once_saved = True
        elif unsaved := len(self.session.unsaved):
            question = f"{'1 branch is' if unsaved == 1 else f'{unsaved} branches are'} unsaved. Quit?"
            answers = {"s": "save and quit", "y": "quit without saving", "n": "stay"}
            await self.app.push_screen(ChoiceDialog(question, answers), answered)
        else:
            self.app.exit()
