"""From a stream of outputs to a destination, with notes and progress on standard error."""

import sys
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext

from rich.console import Console

from decodecli import Output, Partial
from decodecli.cli import live
from decodecli.cli.destination import Destination
from decodecli.cli.notes import Notes
from decodecli.cli.signals import pump
from decodecli.cli.terminal import is_quiet, make_console
from decodecli.errors import as_flag
from decodecli.prompts.sources import PromptSource
from decodecli.records.output import with_failure
from decodecli.render import sinks
from decodecli.render.page import PageSink

PageMaker = Callable[[sinks.Write, int], sinks.Sink]
ViewMaker = Callable[[Console], sinks.Sink]


class Writer:
    def __init__(
        self,
        destination: Destination,
        output_format: str,
        outputs_of: Mapping[str, int],
        source: PromptSource | None = None,
        *,
        strict: bool = False,
        page: PageMaker = PageSink,
        all_run: bool = True,
    ) -> None:
        """`outputs_of` counts each prompt's outputs, by profile. A lone prompt has no `source`.

        Unless `all_run`, some profiles skip some prompts, so the total is not known.
        """
        self.expected = sum(outputs_of.values())
        self.many = source is not None
        self.notes = Notes(names_profiles=len(outputs_of) > 1, strict=strict)
        self._destination = destination
        self._console = destination.console()
        self._format = output_format
        self._outputs_of = outputs_of
        self._source = source
        self._page = page
        self._all_run = all_run
        self._display = live.Display()

    def watch(self, partials: Iterator[Partial]) -> None:
        self._destination.check_reader()
        self._display.watch(partials)

    def write(
        self,
        outputs: Generator[Output],
        view: ViewMaker | None,
        *,
        more_columns: Sequence[str] = (),
        prepare: Callable[[Output], Output] = lambda output: output,
        saved: int = 0,
    ) -> int:
        """Returns the exit status. `view` draws the format `table`; `saved` outputs were written by an earlier run."""
        kept = self._sink(view, more_columns)
        screen = self._screen() if view else None
        sink = kept
        if view and screen and self._destination.path:
            sink = sinks.Tee([kept, view(screen)])

        def add(output: Output) -> None:
            if output.failure:
                output = with_failure(output, output.failure, as_flag)
            output = prepare(output)
            self.notes.add(output)
            self._display.advance()
            sink.add(output)

        try:
            with self._choose_display(view is not None, screen, saved) as self._display:
                pump(outputs, add)
        except KeyboardInterrupt:
            sink.close()
            self.notes.close()
            raise
        if isinstance(kept, sinks.AlignedTextSink):
            kept.pad_to(self._source.rows if self._source else 1)
        sink.close()
        self.notes.close()
        if self._source and self._source.failure:
            raise self._source.failure
        return self.notes.status

    def _sink(self, view: ViewMaker | None, more_columns: Sequence[str]) -> sinks.Sink:
        write = self._destination.write
        if self._format == "table":
            return view(self._console) if view else sinks.Tee([])
        if self._format == "html":
            return self._page(write, self.expected)
        if self._format == "text" and (self.many or self.expected > 1):
            return sinks.AlignedTextSink(write, self._outputs_of)
        return record_sink(self._format, write, more_columns)

    def _screen(self) -> Console | None:
        """The terminal, if tables are drawn on it. Results that go to a file are shown there too."""
        if self._destination.is_terminal:
            return self._console if self._format == "table" else None
        is_free = self._destination.path is not None and sys.stdout.isatty() and not is_quiet()
        return make_console(sys.stdout) if is_free else None

    def _choose_display(
        self, has_view: bool, screen: Console | None, saved: int
    ) -> AbstractContextManager[live.Display]:
        """A lone prompt's text streams in. More work gets a bar, unless that would get in the way of other text."""
        no_display = nullcontext(live.Display())
        if is_quiet():
            return no_display
        if self._source is None and has_view:
            return live.streams(screen) if screen else no_display
        has_other_text = self._destination.is_terminal and self._format != "table"
        if not sys.stderr.isatty() or self._is_typed_in() or has_other_text:
            return no_display
        return live.progress_bar(self._outputs_to_come(saved), screen)

    def _is_typed_in(self) -> bool:
        return self._source is not None and self._source.name == "standard input" and sys.stdin.isatty()

    def _outputs_to_come(self, saved: int) -> int | None:
        prompts = self._source.total if self._source else 1
        if prompts is None or not self._all_run:
            return None
        return prompts * self.expected - saved


def record_sink(output_format: str, write: sinks.Write, more_columns: Sequence[str] = ()) -> sinks.Sink:
    """For the formats that need no more than each record as it comes."""
    match output_format:
        case "csv":
            return sinks.CsvSink(write, more_columns)
        case "json":
            return sinks.JsonSink(write)
        case "jsonl":
            return sinks.JsonLinesSink(write)
    return sinks.PlainTextSink(write)
