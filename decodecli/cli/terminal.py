"""Rich consoles, and the notes and errors that go to standard error."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

from rich.console import Console
from rich.text import Text

from decodecli.render.safe import inline

_STYLES = {"error": "bold red", "warning": "bold yellow"}

_live_consoles: list[Console] = []
_quiet = False


class _Console(Console):
    def on_broken_pipe(self) -> None:
        self.quiet = True
        raise BrokenPipeError  # rich would exit with status 1.


def make_console(file: IO[str] | Any = None) -> Console:
    return _Console(file=file, markup=False, emoji=False, highlight=False)


def be_quiet(quiet: bool) -> None:
    """Hide notes and progress. Warnings and errors are still shown."""
    global _quiet
    _quiet = quiet
    if quiet:
        os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"


def is_quiet() -> bool:
    return _quiet


@contextmanager
def notes_above(console: Console) -> Iterator[None]:
    """Print notes through `console` while it has a live display, which would erase lines from any other console."""
    _live_consoles.append(console)
    try:
        yield
    finally:
        _live_consoles.pop()


def say(message: str, kind: str = "note") -> None:
    """Print one line on standard error."""
    if _quiet and kind == "note":
        return
    line = Text.assemble((f"{kind}: ", _STYLES.get(kind, "dim")), inline(message))
    console = make_console(sys.stderr)
    if _live_consoles and sys.stderr.isatty():
        console = _live_consoles[-1]
    console.print(line, soft_wrap=True)


class NoteHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(record.getMessage(), "error" if record.levelno >= logging.ERROR else "note")
