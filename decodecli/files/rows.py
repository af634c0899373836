"""Rows, and the formats that both prompts and saved records come in: lines, JSON Lines and JSON."""

import json
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, TextIO

from decodecli.errors import DecodeError

MAX_LINE = 4 << 20  # characters
MAX_JSON = 256 << 20  # characters

FENCE = "```"


class Row(NamedTuple):
    where: str
    value: Any = None
    problem: str | None = None
    blank: bool = False


def parse_json(text: str) -> Any:
    """Raises `ValueError` for every kind of bad text."""
    try:
        return json.loads(text)
    except RecursionError:
        raise ValueError("nested too deeply") from None


def lines(file: TextIO, name: str, limit: int = MAX_LINE) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(limit + 1), ""), 1):
        if len(line) > limit:
            raise DecodeError(f"{name}:{number}: the line is longer than the limit of {limit:,} characters")
        yield line


def text_rows(source: Iterable[str], name: str) -> Iterator[Row]:
    for number, line in enumerate(source, 1):
        text = line.removesuffix("\n").removesuffix("\r")
        yield Row(f"{name}:{number}", text, blank=not text.strip())


def json_line_rows(source: Iterable[str], name: str) -> Iterator[Row]:
    """A line that is not JSON gives a row with a problem, whose value is the line's text."""
    for row in text_rows(source, name):
        try:
            # Files that were joined with `cat` have a byte-order mark at each joint.
            yield row if row.blank else Row(row.where, parse_json(row.value.removeprefix("\ufeff")))
        except ValueError as error:
            yield row._replace(problem=f"not a line of JSON ({getattr(error, 'msg', error)}){_cure(error)}")


def read_json(file: TextIO, name: str, start: str = "") -> Any:
    """A whole file's value. `start` is what has been read of it already."""
    text = start + file.read(MAX_JSON + 1)
    if len(text) > MAX_JSON:
        raise DecodeError(f"{name} is longer than the limit of {MAX_JSON:,} characters", "use JSON Lines")
    try:
        return parse_json(text) if text.strip() else []
    except ValueError as error:
        advice = _cure(error)
        if not advice and "Extra data" in str(error):
            advice = "; for one record a line, use --input-format jsonl"
        raise DecodeError(f"{name} is not valid JSON: {error}{advice}") from None


def item_rows(value: Any, name: str) -> Iterator[Row]:
    """A list's items, or else the value as the only row."""
    for number, item in enumerate(value if isinstance(value, list) else [value], 1):
        yield Row(f"{name}, item {number}", item)


def _cure(error: ValueError) -> str:
    """A clause for the usual slips in JSON that was typed or pasted."""
    if not isinstance(error, json.JSONDecodeError):
        return ""
    before = error.doc[: error.pos].rstrip()
    rest = error.doc[error.pos :]
    if rest.startswith(FENCE):
        return f"; remove the {FENCE} lines"
    if rest.startswith(("//", "/*", "#")):
        return "; JSON has no comments, so remove this one"
    if "trailing comma" in error.msg or rest.strip() == "," or (before.endswith(",") and rest.startswith(("]", "}"))):
        return "; remove the trailing comma"
    return ""
