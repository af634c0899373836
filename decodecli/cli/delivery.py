"""From a stream of outputs to a destination, with notes and errors on standard error."""

import sys
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from time import perf_counter

from rich.console import Console

from decodecli.cli import live
from decodecli.cli.destination import Destination
from decodecli.cli.inputs import Prompts
from decodecli.cli.options.model import ModelOptions
from decodecli.cli.signals import pump
from decodecli.cli.terminal import say
from decodecli.decoding.job import Job
from decodecli.engine.engine import Counts
from decodecli.profiles.profile import Profile
from decodecli.profiles.resolve import agreed
from decodecli.prompts.sources import PromptSource
from decodecli.records.output import Output, Totals
from decodecli.render import sinks
from decodecli.render.page import PageSink
from decodecli.workbench.order import Order
from decodecli.workbench.workbench import DEFAULT_MODEL, Workbench

_MOST_NOTES = 20


def model_name(options: ModelOptions, profiles: Sequence[Profile]) -> str:
    return (
        options.model
        if options.model is not None
        else agreed(profiles, "model", "choose one with --model") or DEFAULT_MODEL
    )


def load_workbench(options: ModelOptions, name: str) -> Workbench:
    return Workbench(name, **{key: value for key, value in vars(options).items() if key != "model"})


class Delivery:
    def __init__(
        self, destination: Destination, output_format: str, prompts: Prompts | None, outputs_of: dict[str, int]
    ) -> None:
        self.format = output_format
        self.console: Console = destination.console()
        self.source = prompts if isinstance(prompts, PromptSource) else None
        self.outputs_of = outputs_of  # for each prompt, by profile
        self._destination = destination
        self._display = live.Display()
        self._said: set[str] = set()
        self._failed = False
        self.saved = 0  # outputs that an earlier run wrote
        self._started = perf_counter()

    def totals(self, load_seconds: float, counts: Counts) -> Totals:
        return Totals(load_seconds, perf_counter() - self._started, counts.passes, counts.rows)

    def watch(self, jobs: Iterator[tuple[Order, Job]]) -> None:
        self._destination.check_reader()
        self._display.watch(jobs)

    def deliver(
        self,
        outputs: Generator[Output],
        view: sinks.Sink | None,
        more_columns: Sequence[str] = (),
        prepare: Callable[[Output], Output] = lambda output: output,
    ) -> int:
        """Returns the exit status. `view` takes the outputs if the format is `table`; None drops them."""
        sink = (view or sinks.NoSink()) if self.format == "table" else self._sink(more_columns)
        self._started = perf_counter()
        try:
            with self._choose_display(view is not None) as self._display:
                pump(outputs, lambda output: self._add(prepare(output), sink))
        except KeyboardInterrupt:
            sink.close()
            raise
        if isinstance(sink, sinks.AlignedTextSink):
            sink.pad_to(self.source.rows if self.source else 1)
        sink.close()
        if self.source and self.source.failure:
            raise self.source.failure
        return int(self._failed)

    def _sink(self, more_columns: Sequence[str]) -> sinks.Sink:
        write, expected = self._destination.write, sum(self.outputs_of.values())
        if self.format == "html":
            return PageSink(write, expected)
        if self.format == "csv":
            return sinks.CsvSink(write, more_columns)
        if self.format != "text":
            return sinks.JsonSink(write) if self.format == "json" else sinks.JsonLinesSink(write)
        aligned = self.source or expected > 1
        return sinks.AlignedTextSink(write, self.outputs_of) if aligned else sinks.PlainTextSink(write)

    def _add(self, output: Output, sink: sinks.Sink) -> None:
        for note in output.notes:
            if note not in self._said and len(self._said) < _MOST_NOTES:
                self._said.add(note)
                say(note)
        if output.error:
            self._failed = True
            say(output.error if len(self.outputs_of) == 1 else f"{output.profile}: {output.error}", "error")
        sink.add(output)
        self._display.advance()

    def _choose_display(self, has_view: bool) -> AbstractContextManager[live.Display]:
        on_screen = self._destination.is_terminal
        tables = on_screen and self.format == "table"
        if self.source is None and has_view:
            return live.streams(self.console) if tables else nullcontext(live.Display())
        typed_in = self.source and self.source.name == "standard input" and sys.stdin.isatty()
        prompts = self.source.total if self.source else 1
        if sys.stderr.isatty() and (tables or not on_screen) and not typed_in:
            return live.progress_bar(
                prompts and prompts * sum(self.outputs_of.values()) - self.saved, self.console if tables else None
            )
        return nullcontext(live.Display())
