"""Output formats for programs. Each record is written, and flushed, as it arrives."""

import csv
import io
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from decodecli.errors import log
from decodecli.records.choices import choice_scores
from decodecli.records.outcomes import Outcomes
from decodecli.records.output import Output, method_numbers, strict_json
from decodecli.render.safe import json_line, one_line, spreadsheet_cell
from decodecli.render.settings import used
from decodecli.render.thought import thinking_of

Write = Callable[[str], object]


class Sink:
    def add(self, output: Output) -> None:
        raise NotImplementedError

    def close(self) -> None:
        """Finish the output. This is called after an interruption too, so that the file is well formed."""


class GroupSink(Sink):
    """Handles each prompt's outputs together, once the `expected` number have come or the next prompt's begin."""

    def __init__(self, expected: int) -> None:
        self.prompts = 0
        self.profiles: dict[str, Output] = {}  # Each profile's first output, which stands for its settings.
        self._expected = expected
        self._group: list[Output] = []

    def add(self, output: Output) -> None:
        if self._group and self._group[0].row != output.row:
            self._flush()
        self._group.append(output)
        self.profiles.setdefault(output.profile, output)
        if len(self._group) == self._expected:
            self._flush()

    def close(self) -> None:
        self._flush()
        if self.prompts:
            self.summarise()

    def write_group(self, outputs: list[Output]) -> None:
        raise NotImplementedError

    def summarise(self) -> None:
        """Write whatever follows the last prompt."""

    def _flush(self) -> None:
        group = self._group
        self._group = []
        if group:
            self.prompts += 1
            self.write_group(group)


@dataclass
class JsonLinesSink(Sink):
    write: Write

    def add(self, output: Output | Outcomes) -> None:
        self.write(json_line(output.to_dict()) + "\n")


@dataclass
class JsonSink(Sink):
    write: Write
    _started: bool = False

    def add(self, output: Output | Outcomes) -> None:
        self.write((",\n" if self._started else "[\n") + json_line(output.to_dict()))
        self._started = True

    def close(self) -> None:
        self.write("\n]\n" if self._started else "[]\n")


class CsvSink(Sink):
    """The header waits for the first `expected` outputs, to give a column to each of their optional fields."""

    COLUMNS = (
        *("id", "profile", "index", "sample", "prompt", "text", "reference", "finish_reason", "length"),
        *("logprob", "score", "seed", "notes", "error"),
    )

    def __init__(self, write: Write, more_columns: Sequence[str] = (), expected: int = 1) -> None:
        self._write = write
        self._columns = [*self.COLUMNS, *more_columns]
        self._expected = expected
        self._before_header: list[Output] | None = []
        self._left_out: set[str] = set()

    def add(self, output: Output) -> None:
        if self._before_header is None:
            self._write(self._line(output))
            return
        self._before_header.append(output)
        if len(self._before_header) >= self._expected:
            self.close()

    def close(self) -> None:
        if first := self._before_header:
            self._before_header = None
            numbers = [name for output in first for name in method_numbers(output.extra)]
            optional = [name for output in first for name in _optional_cells(output)]
            self._columns = list(dict.fromkeys([*self._columns, *numbers, *optional, "settings"]))
            self._write(csv_line(self._columns) + "".join(map(self._line, first)))

    def _line(self, output: Output) -> str:
        optional = _optional_cells(output)
        for name in sorted((method_numbers(output.extra) | optional).keys() - self._columns - self._left_out):
            self._left_out.add(name)
            log.warning("the CSV has no column for %s, which its first records lack; JSON Lines would keep it", name)
        own = {"length": output.length, "notes": "; ".join(output.notes)}
        own["settings"] = json_line(strict_json(used(output)))
        return csv_line(map((output.to_dict() | optional | own).get, self._columns))


def _optional_cells(output: Output) -> dict[str, Any]:
    """The cells of a thought and of scored choices. The thought itself gets none, since `text` starts with it."""
    cells = {name: value for name, value in thinking_of(output).items() if name != "thinking"}
    scores = choice_scores(output.extra)
    if scores or (output.error and "choice_prior" in output.settings):  # The first prompt may have failed.
        best = max(scores, key=lambda one: one.probability, default=None)
        cells["choice"], cells["choice_probability"] = (best.text, best.probability) if best else (None, None)
        cells["choice_scores"] = strict_json(output.extra.get("choice_scores"))
    return cells


def csv_line(cells: Iterable[Any]) -> str:
    line = io.StringIO()
    csv.writer(line).writerow(map(_csv_cell, cells))
    return line.getvalue()


def _csv_cell(value: Any) -> Any:
    return json_line(value) if isinstance(value, list) else spreadsheet_cell(value)


@dataclass
class PlainTextSink(Sink):
    """Writes a lone output exactly as it is."""

    write: Write

    def add(self, output: Output) -> None:
        self.write("" if output.error else output.text + "\n")


class LinesSink(PlainTextSink):
    """Writes one line for each output."""

    def add(self, output: Output) -> None:
        self.write("\n" if output.error else one_line(output.text) + "\n")


class AlignedTextSink(Sink):
    """Writes the same number of lines for every input row, whether it was blank, failed or gave too few outputs."""

    def __init__(self, write: Write, outputs_of: Mapping[str, int]) -> None:
        self._write = write
        self._lines = 0
        self._per_row = 0
        self._first_line = {}  # Each profile's offset among the lines of one input row.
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
