"""Consoles, and the lines that go to standard error."""

import logging
import sys
from typing import IO, Any

from rich.console import Console
from rich.text import Text

from decodecli.render.safe import inline


class _Console(Console):
    def on_broken_pipe(self) -> None:
        self.quiet = True
        raise BrokenPipeError  # rich would exit with status 1


def make_console(file: IO[str] | Any = None, *, stderr: bool = False) -> Console:
    return _Console(file=file, stderr=stderr, markup=False, emoji=False, highlight=False)


def say(message: str, kind: str = "note") -> None:
    """One line on standard error."""
    line = Text.assemble(
        (f"{kind}: ", {"error": "bold red", "warning": "bold yellow"}.get(kind, "dim")), inline(message)
    )
    make_console(sys.stderr).print(line, soft_wrap=True)


class NoteHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(record.getMessage())
