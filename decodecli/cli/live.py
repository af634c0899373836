"""Streaming text and progress bars. They are erased from the terminal before the results are printed."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import islice
from time import monotonic

from rich.console import Console, Group
from rich.control import Control
from rich.live import Live
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn, TimeRemainingColumn
from rich.text import Text

from decodecli import Partial
from decodecli.cli.terminal import is_quiet, make_console, notes_above
from decodecli.render.safe import inline, visible

_MOST_STREAMS = 12
_LONGEST_NAME = 24
_REFRESH_SECONDS = 1 / 30


class Display:
    """The base class shows nothing, which suits pipes and files."""

    def watch(self, partials: Iterator[Partial]) -> None:
        pass

    def advance(self) -> None:
        """Count one more output as finished."""


class _Streams(Display):
    def __init__(self, live: Live) -> None:
        self._live = live
        self._drawn = 0.0

    def watch(self, partials: Iterator[Partial]) -> None:
        if monotonic() - self._drawn >= _REFRESH_SECONDS:
            self._drawn = monotonic()
            shown = list(islice(partials, min(_MOST_STREAMS, self._height)))
            lines = self._wrapped(shown[0]) if len(shown) == 1 else self._one_line_each(shown)
            self._live.update(Group(*lines), refresh=True)

    def advance(self) -> None:
        """Clear the streams, since the results may be printed next."""
        self._live.update(Group(), refresh=True)

    @property
    def _height(self) -> int:
        """The display must fit on the screen, because lines that scroll off it cannot be erased."""
        return max(self._live.console.height - 2, 1)

    def _wrapped(self, partial: Partial) -> Sequence[Text]:
        console = self._live.console
        latest = _latest(partial, console.width * self._height, visible)
        return list(latest.wrap(console, console.width))[-self._height :]

    def _one_line_each(self, partials: Sequence[Partial]) -> Sequence[Text]:
        names = [inline(partial.profile)[:_LONGEST_NAME] for partial in partials]
        indent = 2 + max(map(len, names), default=0)
        room = self._live.console.width - indent
        return [
            Text.assemble((name.ljust(indent), "bold"), _latest(partial, room, inline), no_wrap=True)
            for name, partial in zip(names, partials, strict=True)
        ]


def _latest(partial: Partial, length: int, escape: Callable[[str], str]) -> Text:
    """The last `length` characters of the text so far, with the thought dimmed."""
    text = partial.text
    start = len(text) - len(partial.answer)
    latest = Text.assemble((escape(text[:start][-length:]), "dim"), escape(text[start:][-length:]))
    return latest[max(len(latest) - length, 0) :]


class _Bar(Display):
    def __init__(self, progress: Progress, total: int | None) -> None:
        self._progress = progress
        self._task = progress.add_task("", total=total)

    def advance(self) -> None:
        self._progress.advance(self._task)


def restore_cursor() -> None:
    """rich leaves the cursor hidden if a signal comes while a display is starting or stopping."""
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError):  # The terminal may have gone.
            if make_console(stream).is_terminal:  # The console itself may have been left buffering.
                print(Control.show_cursor(True), end="", file=stream, flush=True)


@contextmanager
def streams(console: Console) -> Iterator[Display]:
    with (
        Live(console=console, transient=True, auto_refresh=False, redirect_stdout=False, redirect_stderr=False) as live,
        notes_above(console),
    ):
        yield _Streams(live)


@contextmanager
def progress_bar(total: int | None, shared: Console | None, what: str = "outputs") -> Iterator[Display]:
    """A bar on standard error. If tables go to the same screen, pass their console as `shared` to keep them apart."""
    console = shared or make_console(sys.stderr)
    progress = Progress(
        *(TextColumn(what), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), TimeRemainingColumn()),
        console=console,
        disable=is_quiet() or not sys.stderr.isatty(),
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
        refresh_per_second=4,
        speed_estimate_period=600,  # rich's 30 seconds are too short to estimate from when outputs come in bursts.
    )
    with progress, notes_above(console):
        yield _Bar(progress, total)
