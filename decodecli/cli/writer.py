"""Writes outputs to their destination in the chosen format, with their notes and progress on standard error."""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext

from rich.console import Console

from decodecli import Output, Partial
from decodecli.cli import live
from decodecli.cli.destination import Destination
from decodecli.cli.terminal import is_quiet, make_console, say
from decodecli.errors import ServerGone, as_flag
from decodecli.prompts.sources import PromptSource
from decodecli.records.output import with_failure
from decodecli.render import sinks
from decodecli.render.page import PageSink
from decodecli.render.parts import counted
from decodecli.render.settings import differences

_MOST_NOTES = 20
_MOST_IDS = 100  # The most prompt ids that are listed for each profile.

PageMaker = Callable[[sinks.Write, int], sinks.Sink]


class Writer:
    def __init__(
        self,
        destination: Destination,
        output_format: str,
        counts: Mapping[str, int],
        source: PromptSource | None = None,
        *,
        strict: bool = False,
        full: bool = False,
    ) -> None:
        """`counts` is the number of outputs that each profile gives for a prompt. A single prompt has no `source`."""
        self.notes = Notes(names_profiles=len(counts) > 1, strict=strict)
        self._destination = destination
        self._console = destination.console()
        self._format = output_format
        self._counts = counts
        self._per_prompt = sum(counts.values())
        self._source = source
        self._full = full
        self._sinks: list[sinks.Sink] = []
        self._display = live.Display()

    @contextmanager
    def writing(
        self,
        view: Callable[..., sinks.Sink] | None,
        *,
        page: PageMaker = PageSink,
        more_columns: Sequence[str] = (),
        saved: int = 0,
        all_run: bool = True,
    ) -> Iterator[None]:
        """The block in which to call `write`. Even after Ctrl-C, what was written is left well formed.

        `view` is the class that draws tables. `saved` outputs were written by an earlier run.
        """
        write = self._destination.write
        many = self._source is not None
        if self._format == "html":
            self._sinks = [page(write, self._per_prompt)]
        elif self._format == "text" and (many or self._per_prompt > 1):
            self._sinks = [sinks.AlignedTextSink(write, self._counts)]
        elif self._format != "table":
            self._sinks = [record_sink(self._format, write, more_columns, self._per_prompt)]
        screen = self._screen() if view else None
        consoles = dict.fromkeys([self._console if self._format == "table" else None, screen])
        views = [view(console, expected=self._per_prompt, many=many) for console in consoles if view and console]
        self._sinks += views
        if view and not views and self._format == "text":
            self._sinks.append(DifferenceNotes())
        if self._full and not views:
            note_idle_full(self._format if view else None)

        prompts = self._source.total if self._source else 1
        total = prompts * self._per_prompt - saved if prompts is not None and all_run else None
        try:
            with self._choose_display(view is not None, screen, total) as self._display:
                yield
        except (KeyboardInterrupt, ServerGone):
            self._close()
            raise
        if self._sinks and isinstance(self._sinks[0], sinks.AlignedTextSink):
            self._sinks[0].pad_to(self._source.rows if self._source else 1)
        self._close()
        if self._source and self._source.failure:
            raise self._source.failure

    def write(self, output: Output) -> Output:
        """Returns the output as it was written, with the options in its error spelled as flags."""
        if output.failure:
            output = with_failure(output, output.failure, as_flag)
        self.notes.add(output)
        self._display.advance()
        for sink in self._sinks:
            sink.add(output)
        return output

    def watch(self, partials: Iterator[Partial]) -> None:
        """The `watch` function for `generate`, which is called after every step."""
        self._destination.check_reader()
        self._display.watch(partials)

    def _close(self) -> None:
        for sink in self._sinks:
            sink.close()
        self.notes.close()

    def _screen(self) -> Console | None:
        """The terminal's console, if tables are drawn on it. Results that go to a file are shown there too."""
        if self._destination.is_terminal:
            return self._console if self._format == "table" else None
        is_free = self._destination.path is not None and sys.stdout.isatty() and not is_quiet()
        return make_console(sys.stdout) if is_free else None

    def _choose_display(
        self, has_view: bool, screen: Console | None, total: int | None
    ) -> AbstractContextManager[live.Display]:
        """A single prompt's text is streamed. More work gets a progress bar, unless that would mix with other text."""
        no_display = nullcontext(live.Display())
        if is_quiet():
            return no_display
        if self._source is None and has_view:
            return live.streams(screen) if screen else no_display
        has_other_text = self._destination.is_terminal and self._format != "table"
        is_typed_in = self._source is not None and self._source.name == "standard input" and sys.stdin.isatty()
        if not sys.stderr.isatty() or is_typed_in or has_other_text:
            return no_display
        return live.progress_bar(total, screen)


def record_sink(
    output_format: str, write: sinks.Write, more_columns: Sequence[str] = (), expected: int = 1
) -> sinks.Sink:
    """The sink for a format in which each record is written on its own."""
    match output_format:
        case "csv":
            return sinks.CsvSink(write, more_columns, expected)
        case "json":
            return sinks.JsonSink(write)
        case "jsonl":
            return sinks.JsonLinesSink(write)
    return sinks.PlainTextSink(write)


def note_idle_full(output_format: str | None) -> None:
    """Say that `--full` has no effect on this format, or with None, on a command that draws no outputs."""
    if output_format is None:
        say("--full has no effect here, since it changes only tables of outputs; decode show --full draws saved ones")
    else:
        say(f"--full has no effect on the format {output_format}; add --format table")


class DifferenceNotes(sinks.Sink):
    """Says on standard error how the profiles differ, for plain text, which has no place for that."""

    def __init__(self) -> None:
        self._profiles: dict[str, Output] = {}

    def add(self, output: Output) -> None:
        self._profiles.setdefault(output.profile, output)

    def close(self) -> None:
        for name, line in differences(self._profiles, full=False).items():
            if line:
                say(f"{name} has {line}")


class Notes:
    """Prints errors, and each distinct note once. Outputs that ended inside a constraint are counted at the end."""

    def __init__(self, *, names_profiles: bool, strict: bool) -> None:
        self._names_profiles = names_profiles
        self._strict = strict
        self._failures = 0
        self._said: set[str] = set()
        self._unsaid = 0
        self._cut_short = 0
        self._cut_ids: dict[str, dict[str, None]] = {}  # For each profile, its prompts' ids in order.

    @property
    def status(self) -> int:
        return int(bool(self._failures or (self._strict and self._cut_short)))

    def add(self, output: Output) -> None:
        for note in output.notes:
            self._say_once(note)
        if output.extra.get("cut_short"):
            self.count_cut_short(output.profile, output.id)
        if output.error:
            self._failures += 1
            say(f"{output.profile}: {output.error}" if self._names_profiles else output.error, "error")

    def count_cut_short(self, profile: str, prompt_id: str) -> None:
        self._cut_short += 1
        self._cut_ids.setdefault(profile, {})[prompt_id] = None

    def close(self) -> None:
        if self._unsaid:
            say(f"{counted(self._unsaid, 'more note')} not shown; JSON and CSV records hold them all")
        if not self._cut_short:
            return
        summary = f"{counted(self._cut_short, 'output')} cut short of the constraint: {self._cut_places()}"
        if self._strict:
            say(summary, "error")
        else:
            say(f"{summary}; --strict makes that an error")

    def _say_once(self, note: str) -> None:
        if note in self._said:
            return
        if len(self._said) < _MOST_NOTES:
            self._said.add(note)
            say(note)
        else:
            self._unsaid += 1

    def _cut_places(self) -> str:
        profiles_of: dict[str, list[str]] = {}
        for profile, ids in self._cut_ids.items():
            profiles_of.setdefault(_prompts(ids), []).append(profile)
        if not self._names_profiles:
            return "; ".join(profiles_of)
        return "; ".join(f"{prompts} under {', '.join(profiles)}" for prompts, profiles in profiles_of.items())


def _prompts(ids: Iterable[str]) -> str:
    every = list(ids)
    noun = "prompt" if len(every) == 1 else "prompts"
    listed = f"{noun} {', '.join(every[:_MOST_IDS])}"
    if len(every) > _MOST_IDS:
        listed += f" and {len(every) - _MOST_IDS:,} more, whose JSON records have cut_short"
    return listed
