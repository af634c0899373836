"""The formats meant for programs. Each record is written, and flushed, as it arrives."""

import csv
import io
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from decodecli.records.output import Output
from decodecli.render.safe import json_line, one_line, spreadsheet_cell

Write = Callable[[str], None]


class Sink:
    def add(self, output: Output) -> None:
        raise NotImplementedError

    def close(self) -> None:
        """Called after an interruption too, so that what was written is well formed."""


class Tee(Sink):
    def __init__(self, sinks: Sequence[Sink]) -> None:
        self._sinks = sinks

    def add(self, output: Output) -> None:
        for sink in self._sinks:
            sink.add(output)

    def close(self) -> None:
        for sink in self._sinks:
            sink.close()


class GroupSink(Sink):
    """Takes each prompt's outputs together: at the next prompt's first, or once the `expected` number have come."""

    def __init__(self, expected: int) -> None:
        self.prompts = 0
        self._expected = expected
        self._group: list[Output] = []

    def add(self, output: Output) -> None:
        if self._group and self._group[0].row != output.row:
            self._flush()
        self._group.append(output)
        if len(self._group) == self._expected:
            self._flush()

    def close(self) -> None:
        self._flush()
        if self.prompts:
            self.summarise()

    def take(self, outputs: list[Output]) -> None:
        raise NotImplementedError

    def summarise(self) -> None:
        """Called once, after the last prompt."""

    def _flush(self) -> None:
        group = self._group
        self._group = []
        if group:
            self.prompts += 1
            self.take(group)


class JsonLinesSink(Sink):
    def __init__(self, write: Write) -> None:
        self._write = write

    def add(self, output: Output) -> None:
        self._write(json_line(output.to_dict()) + "\n")


class JsonSink(Sink):
    def __init__(self, write: Write) -> None:
        self._write = write
        self._started = False

    def add(self, output: Output) -> None:
        before = ",\n" if self._started else "[\n"
        self._write(before + json_line(output.to_dict()))
        self._started = True

    def close(self) -> None:
        self._write("\n]\n" if self._started else "[]\n")


class CsvSink(Sink):
    COLUMNS = (
        *("id", "profile", "index", "sample", "prompt", "text", "reference", "finish_reason", "length"),
        *("logprob", "score", "seed", "notes", "error"),
    )

    def __init__(self, write: Write, more_columns: Sequence[str] = ()) -> None:
        self._write = write
        self._more = more_columns
        self._started = False

    def add(self, output: Output) -> None:
        record = output.to_dict() | {"length": len(output.tokens), "notes": "; ".join(output.notes)}
        columns = [*self.COLUMNS, *self._more]
        header = "" if self._started else csv_line(columns)
        self._write(header + csv_line(map(record.get, columns)))
        self._started = True


def csv_line(cells: Iterable[Any]) -> str:
    line = io.StringIO()
    csv.writer(line).writerow(map(_csv_cell, cells))
    return line.getvalue()


def _csv_cell(value: Any) -> Any:
    return json_line(value) if isinstance(value, list) else spreadsheet_cell(value)


class PlainTextSink(Sink):
    """A lone output, exactly as it is."""

    def __init__(self, write: Write) -> None:
        self._write = write

    def add(self, output: Output) -> None:
        self._write("" if output.error else output.text + "\n")


class LinesSink(Sink):
    """A line for each output."""

    def __init__(self, write: Write) -> None:
        self._write = write

    def add(self, output: Output) -> None:
        self._write("\n" if output.error else one_line(output.text) + "\n")


class AlignedTextSink(Sink):
    """The same number of lines for every input row, whether it was blank, failed or gave too few outputs."""

    def __init__(self, write: Write, outputs_of: Mapping[str, int]) -> None:
        self._write = write
        self._lines = 0
        self._per_row = 0
        self._first_line = {}  # Where each profile's lines start, among those of one row.
        for profile, count in outputs_of.items():
            self._first_line[profile] = self._per_row
            self._per_row += count

    def add(self, output: Output) -> None:
        line = (output.row - 1) * self._per_row + self._first_line[output.profile] + output.index
        skipped = "\n" * (line - self._lines)
        text = "" if output.error else one_line(output.text)
        self._write(f"{skipped}{text}\n")
        self._lines = line + 1

    def pad_to(self, rows: int) -> None:
        self._write("\n" * (rows * self._per_row - self._lines))
