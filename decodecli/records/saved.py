"""Reading records back from the files that they were saved in."""

import os
from collections.abc import Iterable, Iterator, Mapping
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
                raise DecodeError(f"{row.where}: the last record is cut short, as when a job is killed", cure)
            else:
                raise DecodeError(f"{row.where}: {row.problem or 'not a record'}", f"mend that line, or {_CURE}")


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
        raise DecodeError(f"{where}: not a decode record (its fields are {listed(list(fields))})", _CURE)
    if fields["schema"] != SCHEMA:
        raise DecodeError(f"{where}: this release reads schema {SCHEMA}, not {fields['schema']!r:.20}", "upgrade")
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


class Choice:
    """Picks records by whichever of the id, profile and index are given, and remembers what there was to pick from."""

    def __init__(self, prompt_id: str | None, profile: str | None, index: int | None) -> None:
        self.matching = 0
        self._wanted = {"id": prompt_id, "profile": profile, "index": index}
        self._values: dict[str, dict[str, None]] = {name: {} for name in self._wanted}
        self._matching_values: dict[str, dict[str, None]] = {name: {} for name in self._wanted}

    def admits(self, fields: Mapping[str, Any]) -> bool:
        key = {name: str(fields.get(name)) for name in self._wanted}
        matches = all(value is None or key[name] == str(value) for name, value in self._wanted.items())
        for name, value in key.items():
            self._values[name][value] = None
            if matches:
                self._matching_values[name][value] = None
        self.matching += matches
        return matches

    def why_none(self, location: str) -> str:
        if not self._values["id"]:
            return f"{location} holds no records; {_CURE}"
        advice = "; to change a setting, use --set" if "=" in str(self._wanted["profile"]) else ""
        return f"no record in {location} matches; it has {_as_flags(self._values)}{advice}"

    def why_several(self, location: str) -> str:
        open_choices = {name: values for name, values in self._matching_values.items() if len(values) > 1}
        cure = "they have the same id, profile and index, so keep one"
        if open_choices:
            cure = f"choose with {_as_flags(open_choices)}"
        return f"{self.matching} records in {location} match; {cure}"


def _as_flags(values: Mapping[str, Iterable[str]]) -> str:
    return "; ".join(f"--{name} {listed(list(found))}" for name, found in values.items())


def pick(location: str, prompt_id: str | None, profile: str | None, index: int | None) -> Output:
    """The one record that matches whatever is given."""
    choice = Choice(prompt_id, profile, index)
    found = None
    for saved in read(location):
        if "schema" not in saved.fields:
            to_output(saved)  # It raises, listing the fields that there are.
        if choice.admits(saved.fields):
            found = saved
    if found is None:
        raise DecodeError(choice.why_none(location))
    if choice.matching > 1:
        raise DecodeError(choice.why_several(location))
    return to_output(found)


@cache
def _adapter() -> TypeAdapter[Output]:
    return TypeAdapter(Output)


def listed(values: list[str]) -> str:
    more = f" and {len(values) - _MOST_LISTED} more" if len(values) > _MOST_LISTED else ""
    return " | ".join(values[:_MOST_LISTED]) + more
