"""Runs the README's `decode compare`, `explore` and `diff`, and saves what they show as pictures in docs/."""

import asyncio
import io
import os
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from rich._export_format import CONSOLE_SVG_FORMAT
from rich.console import Console, RenderableType
from rich.terminal_theme import SVG_EXPORT_THEME
from rich.text import Text

from benchmarks.llama_cpp import convert, quantized
from decodecli import Workbench
from decodecli.explorer.app import Explorer
from decodecli.explorer.saving import Saver
from decodecli.explorer.session import Session
from decodecli.models.checkpoint import Checkpoint
from decodecli.profiles.common import DEFAULT_MODEL
from decodecli.profiles.resolve import resolve

DOCS = Path(__file__).parent.parent / "docs"
PROMPT = "Why is the sky blue?"
COMPARE = f'decode compare "{PROMPT}" --seed 1'
EXPLORE = f'decode explore "{PROMPT}" -p top_p --seed 1'
DIFF = f"decode diff {DEFAULT_MODEL} Q4_0.gguf"
# Pin the first output, branch twice at its second surprise, and go on to the next token. Then turn two settings.
KEYS = "n n p down down enter u up up up enter right t down left left down left left".split()  # noqa: SIM905


def run_command(command: str, columns: int, folder: str | None = None) -> Text:
    terminal = {"TTY_COMPATIBLE": "1", "TERM": "xterm-256color", "COLUMNS": str(columns), "NO_COLOR": ""}
    arguments = [sys.executable, "-m", "decodecli", *shlex.split(command)[1:]]
    done = subprocess.run(
        arguments,
        cwd=folder,
        env=os.environ | terminal,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        text=True,
        check=True,
    )
    return Text.from_ansi(done.stdout.rstrip())


def run_diff(columns: int) -> Text:
    """The candidate is the default model in 4 bits, with a chat template that has lost its last line break."""
    checkpoint = Checkpoint.find(DEFAULT_MODEL)
    with tempfile.TemporaryDirectory() as folder:
        convert(checkpoint, Path(folder, "F16.gguf"))
        path = quantized(Path(folder, "F16.gguf"), "Q4_0")
        path.write_bytes(path.read_bytes().replace(b"<|im_start|>assistant\n", b"<|im_start|>assistant "))
        return run_command(DIFF, columns, folder)


async def run_explorer(columns: int, rows: int) -> RenderableType:
    session = Session(Workbench(), seed=1)
    session.open_prompt(PROMPT, resolve("top_p,name=top_p,seed=1"))
    app = Explorer(session, Saver(session, None))
    with session.engine:
        async with app.run_test(size=(columns, rows)) as pilot:
            for key in KEYS:
                await session.idle.wait()
                await pilot.press(key)
            while not session.idle.is_set() or len(app.workers) > 1:
                await pilot.pause(0.1)
            await pilot.pause()
            return app.screen._compositor.render_full_update(simplify=True)


def save(name: str, title: str, content: RenderableType, columns: int) -> None:
    console = Console(file=io.StringIO(), record=True, width=columns, force_terminal=True)
    console.print(content)
    # The template's web fonts are removed, so that the picture needs no network.
    before, _, fonts_and_rest = CONSOLE_SVG_FORMAT.partition("@font-face")
    template = before + fonts_and_rest[fonts_and_rest.index(".{unique_id}-matrix") :]
    picture = console.export_svg(title=title, theme=SVG_EXPORT_THEME, code_format=template, unique_id="decode")
    (DOCS / name).write_text(picture, "utf-8")


PICTURES: dict[str, Callable[[], None]] = {
    "compare": lambda: save("compare.svg", COMPARE, run_command(COMPARE, 120), 120),
    "explore": lambda: save("explore.svg", EXPLORE, asyncio.run(run_explorer(140, 32)), 140),
    "diff": lambda: save("diff.svg", DIFF, run_diff(120), 120),
}

if __name__ == "__main__":
    for name in sys.argv[1:] or PICTURES:
        PICTURES[name]()
