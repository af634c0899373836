"""Runs the README's `decode compare` and saves what it prints as docs/compare.svg."""

import io
import os
import shlex
import subprocess
import sys
from pathlib import Path

from rich._export_format import CONSOLE_SVG_FORMAT
from rich.console import Console
from rich.text import Text

COMMAND = 'decode compare "Why is the sky blue?" --seed 1'
COLUMNS = 120


def draw(command: str, columns: int = COLUMNS) -> str:
    terminal = {"TTY_COMPATIBLE": "1", "TERM": "xterm-256color", "COLUMNS": str(columns), "NO_COLOR": ""}
    arguments = [sys.executable, "-m", "decodecli", *shlex.split(command)[1:]]
    printed = subprocess.run(
        arguments, env=os.environ | terminal, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True, check=True
    ).stdout
    console = Console(file=io.StringIO(), record=True, width=columns)
    console.print(Text.from_ansi(printed.rstrip()))
    # Without its web fonts, so that the picture needs no network.
    before, after = CONSOLE_SVG_FORMAT.index("@font-face"), CONSOLE_SVG_FORMAT.index(".{unique_id}-matrix")
    template = CONSOLE_SVG_FORMAT[:before] + CONSOLE_SVG_FORMAT[after:]
    return console.export_svg(title=command, code_format=template, unique_id="decode")


if __name__ == "__main__":
    (Path(__file__).parent.parent / "docs/compare.svg").write_text(draw(COMMAND), "utf-8")
