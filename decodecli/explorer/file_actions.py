"""The main screen's actions that save files, and that quit."""

from collections.abc import Awaitable, Callable, Iterable, Sequence
from functools import partial
from pathlib import Path

from decodecli import DecodeError
from decodecli.explorer.branch import Branch
from decodecli.explorer.dialogs import ChoiceDialog
from decodecli.explorer.layout import Layout
from decodecli.explorer.saving import RECORD_SUFFIXES, Saver
from decodecli.explorer.session import Session
from decodecli.explorer.settings import error_text
from decodecli.render import parts

_SAVE_TITLE = "Save every branch as records"


class FileActions(Layout):
    def __init__(self, session: Session, saver: Saver, notes: Iterable[str] = ()) -> None:
        super().__init__(session, notes)
        self._saver = saver
        self._pending_saves = 0
        self._quits_once_saved = False

    async def once_finished(self, branches: Sequence[Branch], doing: str, work: Callable[[], Awaitable[None]]) -> None:
        """Run work that waits for these branches. If any is unfinished, it runs in the background."""

        async def in_background() -> None:
            try:
                await work()
            except DecodeError as error:
                self.say(error_text(error), "red")

        if any(branch.request for branch in branches):
            self.say(f"{doing} once the output is finished; press Esc to stop it now")
            self.run_worker(in_background())
        else:
            await work()

    async def action_save(self) -> None:
        await self._save_and(quits=False)

    async def action_save_as(self) -> None:
        await self._ask_for_file(_SAVE_TITLE, "branches", RECORD_SUFFIXES, self._save)

    async def action_save_profile(self) -> None:
        async def write(path: Path) -> None:
            self._saver.save_profile(path)
            self.say(f"saved the settings as {path}")

        await self._ask_for_file("Save these settings as a profile", "profile", (".yaml", ".yml"), write)

    async def action_export_page(self) -> None:
        async def export(path: Path) -> None:
            await self._saver.export_page(path)
            self.say(f"exported every branch to {path}")

        write = partial(self._write_every_branch, "exporting", export)
        await self._ask_for_file("Export every branch as a page", "branches", (".html", ".htm"), write)

    async def action_confirm_quit(self) -> None:
        async def answered(key: str | None) -> None:
            if key == "y":
                self.app.exit()
            elif key == "s":
                try:
                    await self._save_and(quits=True)
                except DecodeError as error:
                    self.say(error_text(error), "red")

        if self._pending_saves and not self._quits_once_saved:
            self._quits_once_saved = True
            self.say("quitting once the file is written; press Esc to stop the output now")
        elif unsaved := self._unsaved():
            answers = {"s": "save and quit", "y": "quit without saving", "n": "stay"}
            await self.app.push_screen(ChoiceDialog(f"{unsaved} unsaved. Quit?", answers), answered)
        else:
            self.app.exit()

    def _unsaved(self) -> str | None:
        """What is unsaved, as in "2 branches are"."""
        counts = {"branch": len(self.session.unsaved), "deletion": self.session.unsaved_deletions}
        listed = " and ".join(parts.counted(count, noun) for noun, count in counts.items() if count)
        return f"{listed} {'is' if sum(counts.values()) == 1 else 'are'}" if listed else None

    async def _save_and(self, *, quits: bool) -> None:
        saver = self._saver
        save = partial(self._save, quits=quits)
        if saver.path:
            await save(saver.path)
        elif saver.source:
            hint = "A job wrote this file, and cannot --resume once it holds branches."
            await self.ask(
                _SAVE_TITLE, hint, lambda typed: save(saver.check_path(typed, RECORD_SUFFIXES)), str(saver.source.path)
            )
        else:
            await self._ask_for_file(_SAVE_TITLE, "branches", RECORD_SUFFIXES, save)

    async def _save(self, path: Path, *, quits: bool = False) -> None:
        async def save(path: Path) -> None:
            try:
                others = await self._saver.save_records(path)
            except DecodeError as error:
                raise DecodeError(error.describe(), "press S to save to another file") from None
            kept = f", which keeps {parts.counted(others, 'other record')}" if others else ""
            self.say(f"saved {parts.counted(len(self.session.branches), 'record')} to {path}{kept}")

        self._quits_once_saved |= quits
        await self._write_every_branch("saving", save, path)

    async def _write_every_branch(self, doing: str, write: Callable[[Path], Awaitable[None]], path: Path) -> None:
        async def work() -> None:
            try:
                await write(path)
            except DecodeError:
                self._quits_once_saved = False
                raise
            finally:
                self._pending_saves -= 1
            if self._quits_once_saved and not self._pending_saves:
                self._quits_once_saved = False
                if not self._unsaved():
                    self.app.exit()

        self._pending_saves += 1
        await self.once_finished(self.session.branches, doing, work)

    async def _ask_for_file(
        self, title: str, stem: str, suffixes: Sequence[str], write: Callable[[Path], Awaitable[None]]
    ) -> None:
        default = self._saver.suggest_name(stem, suffixes[0])
        await self.ask(title, "", lambda typed: write(self._saver.check_path(typed, suffixes)), default)
