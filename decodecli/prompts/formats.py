"""The five formats of a prompt file, each as a stream of rows."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Literal, TextIO

from decodecli.errors import DecodeError
from decodecli.files.rows import MAX_LINE, Row, parse_json
from decodecli.prompts.tables import table_rows

InputFormat = Literal["text", "jsonl", "json", "csv", "tsv"]

MAX_JSON = 256 << 20

ENDINGS: dict[str, InputFormat] = {".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "json", ".csv": "csv", ".tsv": "tsv"}


def rows(file: TextIO, name: str, input_format: InputFormat, needed: Sequence[str] = ()) -> Iterator[Row]:
    """`needed` is the columns that a template uses. Raises `DecodeError` when nothing further can be read."""
    if input_format == "json":
        return _json_rows(file, name)
    if input_format in ("csv", "tsv"):
        return table_rows(lines(file, name), name, "\t" if input_format == "tsv" else ",", needed)
    return line_rows(lines(file, name), name, as_json=input_format == "jsonl")


def lines(file: TextIO, name: str, limit: int = MAX_LINE) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(limit + 1), ""), 1):
        if len(line) > limit:
            raise DecodeError(f"{name}:{number}: the line is longer than the limit of {limit:,} characters")
        yield line


def line_rows(source: Iterable[str], name: str, *, as_json: bool) -> Iterator[Row]:
    for number, line in enumerate(source, 1):
        where, text = f"{name}:{number}", line.removesuffix("\n").removesuffix("\r")
        if not text.strip():
            yield Row(where, blank=True)
            continue
        try:
            yield Row(where, parse_json(text) if as_json else text)
        except ValueError as error:
            yield Row(where, problem=f"not a line of JSON ({getattr(error, 'msg', error)})")


def _json_rows(file: TextIO, name: str) -> Iterator[Row]:
    text = file.read(MAX_JSON + 1)
    if len(text) > MAX_JSON:
        raise DecodeError(f"{name} is longer than the limit of {MAX_JSON:,} characters; use JSON Lines")
    try:
        found = parse_json(text) if text.strip() else []
    except ValueError as error:
        advice = "; for one record a line, use --input-format jsonl" if "Extra data" in str(error) else ""
        raise DecodeError(f"{name} is not valid JSON: {error}{advice}") from None
    for number, item in enumerate(found if isinstance(found, list) else [found], 1):
        yield Row(f"{name}, item {number}", item)
