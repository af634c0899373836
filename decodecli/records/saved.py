"""Reading records back from the files that they were saved in."""

import os
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from pydantic import TypeAdapter, ValidationError

from decodecli.errors import DecodeError, InputError
from decodecli.files.rows import MAX_JSON, Row, item_rows, json_line_rows, lines, read_json
from decodecli.files.text import STDIN, is_file, name_of, open_text
from decodecli.records.identity import is_remote
from decodecli.records.output import SCHEMA, Output, unflatten

_MAX_LISTED = 12
_RECORD_START = '{"schema"'  # Every line that decode writes starts with this.
_HOW_TO_SAVE = "save records with `decode run --out FILE.jsonl`"


class Saved(NamedTuple):
    where: str
    fields: dict[str, Any]


def load(path: str | os.PathLike[str]) -> Iterator[Output]:
    """Lazily read the records of a JSON Lines or JSON file. `-` is standard input."""
    location = os.fspath(path)
    if location != STDIN and not Path(location).exists():
        raise InputError(f"cannot read {location}: no such file")
    return map(to_output, read(location))


def read(location: str) -> Iterator[Saved]:
    """The objects in a file of JSON Lines or JSON, whatever its extension, gzipped or not. `-` is standard input."""
    # A killed job can leave half a character, which must not make the file look like another encoding.
    with open_text(location, guess=not _is_truncated(location)) as file:
        rows = (row for row in _rows(file, name_of(location)) if not row.blank)
        for row in rows:
            if isinstance(row.value, dict):
                yield Saved(row.where, row.value)
            elif row.error and starts_a_record(row.value) and next(rows, None) is None:
                fixes = "finish it by running its command again with --resume", "delete that line"
                raise InputError("the last record is cut short, as when a job is killed", *fixes).at(row.where)
            else:
                error = row.error or InputError("not a record")
                raise InputError(error.cause, error.hint or "fix that line", _HOW_TO_SAVE).at(row.where)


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


def starts_a_record(line: str) -> bool:
    """Whether a line could be the start of a record. After a power cut, some or all of it may be NUL bytes."""
    return _RECORD_START.startswith(line.rstrip("\0")[: len(_RECORD_START)])


def _is_truncated(location: str) -> bool:
    """Whether decode wrote this file, and it ends in the middle of a record."""
    if not is_file(location) or not os.access(location, os.R_OK):
        return False
    with Path(location).open("rb") as file:
        if file.read(len(_RECORD_START)) != _RECORD_START.encode():
            return False
        file.seek(-1, os.SEEK_END)
        return file.read() not in b"}\r\n"


def to_output(saved: Saved) -> Output:
    where, fields = saved
    if "schema" not in fields or "tokens" not in fields:
        raise InputError(f"not a decode record (its fields are {listed(list(fields))})", _HOW_TO_SAVE).at(where)
    if fields["schema"] != SCHEMA:
        raise InputError(f"this release reads schema {SCHEMA}, not {fields['schema']!r:.20}", "upgrade").at(where)
    try:
        output = _adapter().validate_python(unflatten(fields))
        given = output.extra.get("given_tokens", 0)
        if type(given) is not int or given < 0 or not isinstance(output.runtime.get("model"), str):
            raise TypeError
        if not is_remote(output.runtime) and None in _unreported_fields(output):
            raise TypeError
    except ValidationError as failure:
        error = failure.errors()[0]
        raise InputError(f"damaged record: {'.'.join(map(str, error['loc']))}: {error['msg']}").at(where) from None
    except (TypeError, AttributeError, KeyError):
        raise InputError("damaged record: its tokens or runtime are not as decode writes them").at(where) from None
    return output


def _unreported_fields(output: Output) -> Iterator[object]:
    """The values that may be null only in a server's record."""
    timing = output.timing
    yield from (output.prompt_ids, timing.prefill_seconds, timing.decode_seconds, timing.rows)
    for token in output.tokens:
        yield from (token.id, token.rank, token.entropy, token.kept, *(other.id for other in token.alternatives))


class RecordFilter:
    """Selects records by id, profile and index. The values that it has seen are listed in its errors."""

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

    def no_match_error(self, location: str) -> DecodeError:
        if not self._values["id"]:
            return InputError(f"{location} holds no records", _HOW_TO_SAVE)
        fix = "to change a setting, use --set" if "=" in str(self._wanted["profile"]) else ""
        return DecodeError(f"no record in {location} matches; it has {_as_flags(self._values)}", fix)

    def ambiguity_error(self, location: str) -> DecodeError:
        cause = f"{self.matching} records in {location} match"
        if varying := {name: values for name, values in self._matching_values.items() if len(values) > 1}:
            return DecodeError(cause, f"choose with {_as_flags(varying)}")
        return InputError(f"{cause}, with the same id, profile and index", "keep one")


def _as_flags(values: Mapping[str, Iterable[str]]) -> str:
    return "; ".join(f"--{name} {listed(list(found))}" for name, found in values.items())


def pick(location: str, prompt_id: str | None, profile: str | None, index: int | None) -> Output:
    """The one record that matches whatever is given."""
    wanted = RecordFilter(prompt_id, profile, index)
    found = None
    for saved in read(location):
        if "schema" not in saved.fields:
            to_output(saved)  # This call raises an error that lists the object's fields.
        if wanted.admits(saved.fields):
            found = saved
    if found is None:
        raise wanted.no_match_error(location)
    if wanted.matching > 1:
        raise wanted.ambiguity_error(location)
    return to_output(found)


@cache
def _adapter() -> TypeAdapter[Output]:
    return TypeAdapter(Output)


def listed(values: list[str]) -> str:
    more = f" and {len(values) - _MAX_LISTED} more" if len(values) > _MAX_LISTED else ""
    return " | ".join(values[:_MAX_LISTED]) + more
