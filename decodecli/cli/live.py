"""What a terminal shows while the model works. It is erased before the results stay."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, islice
from time import monotonic
from typing import Any

from rich.console import Console, Group
from rich.live import Live
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn, TimeRemainingColumn
from rich.text import Text

from decodecli.cli.terminal import make_console
from decodecli.decoding.job import Job
from decodecli.decoding.spelling import settled_text
from decodecli.render.safe import inline, visible
from decodecli.workbench.order import Order

_MOST_STREAMS = 12
_REFRESH_SECONDS = 1 / 30


class Display:
    """Shows nothing: for pipes and files."""

    def watch(self, jobs: Iterator[tuple[Order, Job]]) -> None:
        pass

    def advance(self, count: int = 1) -> None:
        """That many more are done."""


class _Streams(Display):
    def __init__(self, live: Live) -> None:
        self._live, self._drawn = live, 0.0

    def watch(self, jobs: Iterator[tuple[Order, Job]]) -> None:
        first = list(islice(jobs, _MOST_STREAMS))
        if all(job.ended for _, job in chain(first, jobs)):
            self._live.stop()
        elif monotonic() - self._drawn >= _REFRESH_SECONDS:
            self._drawn = monotonic()
            self._live.update(Group(*self._lines(first)), refresh=True)

    def _lines(self, jobs: Sequence[tuple[Order, Job]]) -> Iterator[Text]:
        console = self._live.console
        names = [inline(order.plan.profile.name)[:24] for order, _ in jobs]
        indent = max(map(len, names)) + 2
        for name, (_, job) in zip(names, jobs, strict=True):
            text = settled_text(job.results[0] if job.results else job.leader)
            if len(jobs) == 1:
                yield from list(Text(visible(text)).wrap(console, console.width))[-max(console.height - 2, 1) :]
            else:
                yield Text.assemble((name.ljust(indent), "bold"), inline(text)[indent - console.width :], no_wrap=True)


class _Bar(Display):
    def __init__(self, progress: Progress, total: int | None) -> None:
        self._progress, self._task = progress, progress.add_task("", total=total)

    def advance(self, count: int = 1) -> None:
        self._progress.advance(self._task, count)


@contextmanager
def _cursor_restored(console: Console) -> Iterator[None]:
    """rich leaves it hidden if a signal comes while a display is starting or stopping."""
    try:
        yield
    except KeyboardInterrupt:
        console.show_cursor()
        raise


@contextmanager
def streams(console: Console) -> Iterator[Display]:
    with (
        _cursor_restored(console),
        Live(console=console, transient=True, auto_refresh=False, redirect_stdout=False) as live,
    ):
        yield _Streams(live)


@contextmanager
def progress_bar(total: int | None, shared: Console | None, what: str = "outputs") -> Iterator[Display]:
    """On standard error, unless tables are going to the same screen: then their console keeps the two apart."""
    columns = TextColumn(what), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), TimeRemainingColumn()
    console = shared or make_console(sys.stderr)
    # rich's 30 seconds are too short to estimate from when outputs come in bursts.
    how: dict[str, Any] = {
        "transient": True,
        "redirect_stdout": False,
        "refresh_per_second": 4,
        "speed_estimate_period": 600,
    }
    with (
        _cursor_restored(console),
        Progress(*columns, console=console, disable=not sys.stderr.isatty(), **how) as progress,
    ):
        yield _Bar(progress, total)
