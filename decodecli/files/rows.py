"""Parsing the formats that prompts and saved records share into rows: plain lines, JSON Lines and JSON."""

import json
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, TextIO

from decodecli.errors import InputError

MAX_LINE = 4 << 20  # Both limits count characters.
MAX_JSON = 256 << 20
FENCE = "```"


class Row(NamedTuple):
    where: str
    value: Any = None
    error: InputError | None = None
    blank: bool = False


def parse_json(text: str) -> Any:
    """Parse JSON, raising `ValueError` for every kind of bad text."""
    try:
        return json.loads(text)
    except RecursionError:
        raise ValueError("nested too deeply") from None


def lines(file: TextIO, name: str, limit: int = MAX_LINE) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(limit + 1), ""), 1):
        if len(line) > limit:
            raise InputError(f"the line is longer than the limit of {limit:,} characters").at(f"{name}:{number}")
        yield line


def text_rows(source: Iterable[str], name: str) -> Iterator[Row]:
    for number, line in enumerate(source, 1):
        text = line.removesuffix("\n").removesuffix("\r")
        yield Row(f"{name}:{number}", text, blank=not text.strip())


def json_line_rows(source: Iterable[str], name: str) -> Iterator[Row]:
    """Parse each line as JSON. An invalid line gives a row that has an error, and the line's text as its value."""
    for row in text_rows(source, name):
        try:
            # Files that were joined with `cat` have a byte-order mark at each joint.
            yield row if row.blank else Row(row.where, parse_json(row.value.removeprefix("\ufeff")))
        except ValueError as error:
            cause = f"not a line of JSON ({getattr(error, 'msg', error)})"
            yield row._replace(error=InputError(cause, _json_fix(error)))


def read_json(file: TextIO, name: str, start: str = "") -> Any:
    """Parse a whole file as JSON. `start` is the text that has already been read from it."""
    text = start + file.read(MAX_JSON + 1)
    if len(text) > MAX_JSON:
        raise InputError(f"{name} is longer than the limit of {MAX_JSON:,} characters", "use JSON Lines")
    try:
        return parse_json(text) if text.strip() else []
    except ValueError as error:
        fix = _json_fix(error)
        if not fix and "Extra data" in str(error):
            fix = "for one record a line, use --input-format jsonl"
        raise InputError(f"{name} is not valid JSON: {error}", fix) from None


def item_rows(value: Any, name: str) -> Iterator[Row]:
    """A row for each item of a list, or a single row for any other value."""
    for number, item in enumerate(value if isinstance(value, list) else [value], 1):
        yield Row(f"{name}, item {number}", item)


def _json_fix(error: ValueError) -> str:
    """The fix for a common mistake in typed or pasted JSON. It is empty for any other error."""
    if not isinstance(error, json.JSONDecodeError):
        return ""
    before = error.doc[: error.pos].rstrip()
    rest = error.doc[error.pos :]
    if rest.startswith(FENCE):
        return f"remove the {FENCE} lines"
    if rest.startswith(("//", "/*", "#")):
        return "JSON has no comments, so remove this one"
    if "trailing comma" in error.msg or rest.strip() == "," or (before.endswith(",") and rest.startswith(("]", "}"))):
        return "remove the trailing comma"
    return ""
