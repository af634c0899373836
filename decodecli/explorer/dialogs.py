"""The dialogs. Each opens at the bottom of the screen, so that the output stays in sight."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from typing import ClassVar

from rich.console import RenderableType
from rich.text import Text
from textual import events
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Vertical, VerticalScroll
from textual.screen import ModalScreen
from textual.widgets import Static, TextArea

from decodecli import DecodeError
from decodecli.errors import as_flag
from decodecli.render.safe import inline, unescape

Accept = Callable[[str], Awaitable[object]]

_EDITING_ACTIONS = {binding.key: binding.action for binding in Binding.make_bindings(TextArea.BINDINGS)}


class _Field(TextArea):
    """Every dialog uses this, since Textual's one-line `Input` keeps only the first line of a paste."""

    has_escapes = False

    def on_paste(self, event: events.Paste) -> None:
        """This runs before the text is inserted. A pasted backslash, as in a piece of code, is no escape."""
        if self.has_escapes:
            event.text = event.text.replace("\\", "\\\\")

    async def on_key(self, event: events.Key) -> None:
        """Textual would run a key such as Backspace only after it has bubbled up, when later keys have overtaken it."""
        if action := _EDITING_ACTIONS.get(event.key):
            event.stop()
            if action in ("undo", "redo"):
                self.move_cursor((0, 0))  # Textual crashes if these remove the line that the cursor is on.
            await self.run_action(action)


class InputDialog(ModalScreen[None]):
    """Asks for text. If `accept` raises `DecodeError`, the dialog stays open and shows the error under its field."""

    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("escape", "dismiss", priority=True),
        Binding("enter", "submit", priority=True),
        Binding("ctrl+j,ctrl+n", "break_line", priority=True),
    ]

    def __init__(
        self,
        title: str,
        hint: str,
        accept: Accept,
        text: str,
        *,
        multiline: bool = False,
        escapes: bool = False,
        with_place: bool = False,
    ) -> None:
        r"""Without `multiline`, typing replaces `text`, and a line break at the end is dropped unless `escapes` is set.

        `escapes` interprets typed escapes such as \n. `with_place` keeps the place in an error's message.
        """
        super().__init__()
        self._title = title
        self._hint = hint + (" Ctrl-N starts a new line." if multiline else "")
        self._accept = accept
        self._with_place = with_place
        self._field = _Field(text, compact=True, highlight_cursor_line=False)
        self._field.has_escapes = escapes
        self._is_multiline = multiline
        self._error = Static(id="error")

    def compose(self) -> ComposeResult:
        with Vertical():
            yield Static(Text.assemble((inline(self._title), "bold"), "  ", (inline(self._hint), "dim")))
            yield self._field
            yield self._error

    def on_mount(self) -> None:
        self._field.cursor_blink = False
        self.set_focus(self._field)
        self._field.move_cursor(self._field.document.end, select=not self._is_multiline)

    def action_break_line(self) -> None:
        if self._is_multiline or self._field.has_escapes:
            self._field.call_later(self._field.insert, "\n")

    @property
    def _text(self) -> str:
        text = self._field.text
        if self._field.has_escapes:
            return unescape(text)
        return text if self._is_multiline else text.rstrip("\n")

    async def action_submit(self) -> None:
        """The app handles no later key until this returns, so `accept` must not wait for an output to be finished."""
        typed = asyncio.Event()
        self._field.call_later(typed.set)
        await typed.wait()  # The field has now handled the keys that came before Enter.
        self._error.update(Text("working…", "dim"))
        try:
            await self._accept(self._text)
        except DecodeError as error:
            self._error.update(Text(inline(f"✗ {error.describe(as_flag, with_place=self._with_place)}"), "red"))
        else:
            self.dismiss()


class ChoiceDialog(ModalScreen[str | None]):
    """Asks a question. The result is the key that was pressed, or None for Escape."""

    def __init__(self, question: str, answers: Mapping[str, str]) -> None:
        super().__init__()
        self._question = question
        self._answers = answers

    def compose(self) -> ComposeResult:
        with Vertical():
            yield Static(Text(self._question, "bold"))
            yield Static(key_hints(self._answers))

    def on_key(self, event: events.Key) -> None:
        event.stop()
        if self.is_active and (event.key == "escape" or event.key in self._answers):
            self.dismiss(self._answers.get(event.key) and event.key)


class TextDialog(ModalScreen[None]):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("escape,enter,q,question_mark,exclamation_mark", "dismiss", priority=True)
    ]

    def __init__(self, content: RenderableType) -> None:
        super().__init__()
        self._content = content

    def compose(self) -> ComposeResult:
        with VerticalScroll():
            yield Static(self._content)


def key_hints(meanings: Mapping[str, str]) -> Text:
    return Text("  ").join(Text.assemble((key, "bold"), (f" {meaning}", "dim")) for key, meaning in meanings.items())
