"""Reading records back from the files that they were saved in."""

import os
from collections.abc import Iterator
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from pydantic import TypeAdapter, ValidationError

from decodecli.errors import DecodeError
from decodecli.files.rows import MAX_JSON, Row, item_rows, json_line_rows, lines, read_json
from decodecli.files.text import is_file, name_of, open_text
from decodecli.records.output import SCHEMA, Output, unflatten

_MOST_LISTED = 12
_START = '{"schema"'  # of every line that decode writes
_CURE = "save records with `decode run --out FILE.jsonl`"


class Saved(NamedTuple):
    where: str
    fields: dict[str, Any]


def read(location: str) -> Iterator[Saved]:
    """The objects in a file of JSON Lines or JSON, whatever its ending, and gzipped or not. `-` is standard input."""
    # A kill can cut a character in half, which must not make the file look like another encoding.
    with open_text(location, guess=not _is_torn(location)) as file:
        rows = (row for row in _rows(file, name_of(location)) if not row.blank)
        for row in rows:
            if isinstance(row.value, dict):
                yield Saved(row.where, row.value)
            elif row.problem and _starts_a_record(row.value) and next(rows, None) is None:
                cure = "finish it by running its command again with --resume, or delete that line"
                raise DecodeError(f"{row.where}: the last record is cut short, as when a job is killed; {cure}")
            else:
                raise DecodeError(f"{row.where}: {row.problem or 'not a record'}; mend that line, or {_CURE}")


def _rows(file: TextIO, name: str) -> Iterator[Row]:
    source = lines(file, name, MAX_JSON)
    start = []
    for line in source:
        start.append(line)
        if line.strip():
            break
    first = "".join(start).strip()
    if first.startswith("[") or first == "{":
        return item_rows(read_json(file, name, "".join(start)), name)
    return json_line_rows(chain(start, source), name)


def _starts_a_record(line: str) -> bool:
    """A power cut may leave zeros in place of the end of the line, or of all of it."""
    return _START.startswith(line.rstrip("\0")[: len(_START)])


def _is_torn(location: str) -> bool:
    """Whether decode wrote this file, and it ends within a record."""
    if not is_file(location) or not os.access(location, os.R_OK):
        return False
    with Path(location).open("rb") as file:
        if file.read(len(_START)) != _START.encode():
            return False
        file.seek(-1, os.SEEK_END)
        return file.read() not in b"}\r\n"


def to_output(saved: Saved) -> Output:
    where, fields = saved
    if "schema" not in fields or "tokens" not in fields:
        raise DecodeError(f"{where}: not a decode record (its fields are {listed(list(fields))}); {_CURE}")
    if fields["schema"] != SCHEMA:
        raise DecodeError(f"{where}: this release reads schema {SCHEMA}, not {fields['schema']!r:.20}; upgrade")
    try:
        output = _adapter().validate_python(unflatten(fields))
        given = output.extra.get("given_tokens", 0)
        if type(given) is not int or given < 0 or not isinstance(output.runtime.get("model"), str):
            raise TypeError
    except ValidationError as failure:
        error = failure.errors()[0]
        raise DecodeError(f"{where}: damaged record: {'.'.join(map(str, error['loc']))}: {error['msg']}") from None
    except (TypeError, AttributeError, KeyError):
        raise DecodeError(f"{where}: damaged record: its tokens or runtime are not as decode writes them") from None
    return output


def pick(location: str, prompt_id: str | None, profile: str | None, index: int | None) -> Output:
    """The one record that matches whatever is given."""
    wanted = {"id": prompt_id, "profile": profile, "index": index}
    everything = []
    matching = []
    first: Saved | None = None
    for saved in read(location):
        if "schema" not in saved.fields:
            to_output(saved)  # raises, listing what it has
        key = {name: str(saved.fields.get(name)) for name in wanted}
        everything.append(key)
        if all(value is None or key[name] == str(value) for name, value in wanted.items()):
            matching.append(key)
            first = first or saved
    if first and len(matching) == 1:
        return to_output(first)
    if not everything:
        raise DecodeError(f"{location} holds no records; {_CURE}")
    values = {name: list(dict.fromkeys(key[name] for key in matching or everything)) for name in wanted}
    choices = "; ".join(f"--{name} {listed(found)}" for name, found in values.items() if len(found) > 1 or not first)
    if not first:
        advice = "; to change a setting, use --set" if "=" in (profile or "") else ""
        raise DecodeError(f"no record in {location} matches; it has {choices}{advice}")
    cure = f"choose with {choices}" if choices else "they have the same id, profile and index, so keep one"
    raise DecodeError(f"{len(matching)} records in {location} match; {cure}")


@cache
def _adapter() -> TypeAdapter[Output]:
    return TypeAdapter(Output)


def listed(values: list[str]) -> str:
    more = f" and {len(values) - _MOST_LISTED} more" if len(values) > _MOST_LISTED else ""
    return " | ".join(values[:_MOST_LISTED]) + more
