"""What is asked over the main screen. Each opens at the bottom, so that the text stays in sight."""

from collections.abc import Awaitable, Callable, Mapping
from typing import ClassVar

from rich.console import RenderableType
from rich.text import Text
from textual import events
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Vertical, VerticalScroll
from textual.screen import ModalScreen
from textual.widgets import Input, Static, TextArea

from decodecli import DecodeError
from decodecli.render.safe import inline

Accept = Callable[[str], Awaitable[object]]


class Ask(ModalScreen[None]):
    """It stays open, with the reason under the field, for as long as `accept` raises `DecodeError`."""

    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("escape", "dismiss", priority=True),
        Binding("enter", "submit", priority=True),
        Binding("ctrl+j,ctrl+n", "break_line", priority=True),
    ]

    def __init__(self, title: str, hint: str, accept: Accept, text: str = "", *, several_lines: bool = False) -> None:
        super().__init__()
        self._title = title
        self._hint = hint + (" Ctrl-N starts a new line." if several_lines else "")
        self._accept = accept
        self._field = TextArea(text, compact=True) if several_lines else Input(text, compact=True)
        self._problem = Static(id="problem")
        self._is_busy = False

    def compose(self) -> ComposeResult:
        with Vertical():
            yield Static(Text.assemble((inline(self._title), "bold"), "  ", (inline(self._hint), "dim")))
            yield self._field
            yield self._problem

    def on_mount(self) -> None:
        self._field.cursor_blink = False
        self.set_focus(self._field)
        if isinstance(self._field, TextArea):
            self._field.move_cursor(self._field.document.end)

    def action_break_line(self) -> None:
        if isinstance(self._field, TextArea):
            self._field.call_later(self._field.insert, "\n")

    def action_submit(self) -> None:
        # It waits its turn behind the characters that the field has yet to take in.
        self.call_later(self._field.call_later, lambda: self.run_worker(self._submit()))

    async def _submit(self) -> None:
        if self._is_busy:
            return
        self._is_busy = True
        self._problem.update(Text("working…", "dim"))
        try:
            await self._accept(self._field.text if isinstance(self._field, TextArea) else self._field.value)
        except DecodeError as error:
            self._problem.update(Text(inline(f"✗ {error}"), "red"))
        else:
            self.dismiss()
        finally:
            self._is_busy = False


class Choose(ModalScreen[str | None]):
    """Its result is the key that was pressed, or None for Escape."""

    def __init__(self, question: str, answers: Mapping[str, str]) -> None:
        super().__init__()
        self._question = question
        self._answers = answers

    def compose(self) -> ComposeResult:
        with Vertical():
            yield Static(Text(self._question, "bold"))
            yield Static(key_line(self._answers))

    def on_key(self, event: events.Key) -> None:
        event.stop()
        if self.is_active and (event.key == "escape" or event.key in self._answers):
            self.dismiss(self._answers.get(event.key) and event.key)


class Notice(ModalScreen[None]):
    BINDINGS: ClassVar[list[BindingType]] = [Binding("escape,enter,q,question_mark", "dismiss", priority=True)]

    def __init__(self, content: RenderableType) -> None:
        super().__init__()
        self._content = content

    def compose(self) -> ComposeResult:
        with VerticalScroll():
            yield Static(self._content)


def key_line(meanings: Mapping[str, str]) -> Text:
    return Text("  ").join(Text.assemble((key, "bold"), (f" {meaning}", "dim")) for key, meaning in meanings.items())
