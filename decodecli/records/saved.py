"""Reading records back from the files that they were saved in."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from datetime import datetime
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple, TextIO, TypeVar

from pydantic import TypeAdapter, ValidationError

from decodecli.errors import DecodeError, InputError, log
from decodecli.files.rows import MAX_JSON, Row, item_rows, json_line_rows, lines, read_json
from decodecli.files.text import STDIN, is_file, name_of, open_text
from decodecli.records.identity import is_remote
from decodecli.records.output import SCHEMA, Output, unflatten

T = TypeVar("T")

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

    def __init__(self, prompt_id: str | None, profile: str | None, index: int | None, last: bool = False) -> None:
        """With `last`, only the newest of the matching records is selected."""
        self.matching = 0
        self._last = last
        self._wanted = {"id": prompt_id, "profile": profile, "index": index}
        self._values: dict[str, dict[str, None]] = {name: {} for name in self._wanted}
        self._matching_values: dict[str, dict[str, None]] = {name: {} for name in self._wanted}

    def outputs(self, outputs: Iterable[Output], location: str) -> Iterator[Output]:
        """The selected outputs, lazily. Raises `DecodeError` if there are none."""
        return self._select(outputs, lambda output: output.extra | vars(output), location)

    def read(self, location: str) -> Iterator[Saved]:
        """The selected records of a file, which are not validated yet. Raises `DecodeError` if there are none."""
        return self._select(read(location), _record_fields, location)

    def _select(self, records: Iterable[T], fields: Callable[[T], Mapping[str, Any]], location: str) -> Iterator[T]:
        found = self._matches(records, fields, location)
        if not self._last:
            yield from found
            return
        newest = next(found)
        for record in found:
            if not _is_older(fields(record), fields(newest)):
                newest = record
        yield newest

    def _matches(self, records: Iterable[T], fields: Callable[[T], Mapping[str, Any]], location: str) -> Iterator[T]:
        """If no record has the wanted id, the records of the one id that starts with it match."""
        prefix = str(self._wanted["id"] or "")
        longer_ids: dict[str, None] = {}
        held: list[T] = []  # The records of the first longer id wait, since the exact id may still come.
        for record in records:
            own = fields(record)
            if self.admits(own):
                yield record
            elif prefix and str(own.get("id")).startswith(prefix) and self._agrees({**own, "id": prefix}):
                longer_ids[str(own.get("id"))] = None
                if len(longer_ids) == 1:
                    held.append(record)
        if self.matching:
            return
        if not longer_ids or prefix in self._values["id"]:
            raise self.no_match_error(location)
        if len(longer_ids) > 1:
            cause = f"{len(longer_ids):,} ids in {location} start with {prefix}"
            raise DecodeError(cause, f"choose with {_as_flags({'id': longer_ids})}")
        [self._wanted["id"]] = longer_ids
        log.warning("--id %s is taken to mean %s", prefix, *longer_ids)
        yield from (record for record in held if self.admits(fields(record)))

    def admits(self, fields: Mapping[str, Any]) -> bool:
        """Whether a record has exactly the wanted values."""
        matches = self._agrees(fields)
        for name in self._wanted:
            value = str(fields.get(name))
            self._values[name][value] = None
            if matches:
                self._matching_values[name][value] = None
        self.matching += matches
        return matches

    def _agrees(self, fields: Mapping[str, Any]) -> bool:
        return all(value is None or str(fields.get(name)) == str(value) for name, value in self._wanted.items())

    def no_match_error(self, location: str) -> DecodeError:
        if not self._values["id"]:
            return InputError(f"{location} holds no records", _HOW_TO_SAVE)
        fix = "to change a setting, use --set" if "=" in str(self._wanted["profile"]) else ""
        return DecodeError(f"no record in {location} matches; it has {_as_flags(self._values)}", fix)

    def ambiguity_error(self, location: str) -> DecodeError:
        cause = f"{self.matching} records in {location} match"
        if varying := {name: values for name, values in self._matching_values.items() if len(values) > 1}:
            return DecodeError(cause, "take the newest with --last", f"choose with {_as_flags(varying)}")
        return InputError(f"{cause}, with the same id, profile and index", "keep one", "take the newest with --last")


def _as_flags(values: Mapping[str, Iterable[str]]) -> str:
    return "; ".join(f"--{name} {listed(list(found))}" for name, found in values.items())


def _record_fields(saved: Saved) -> Mapping[str, Any]:
    if "schema" not in saved.fields:
        to_output(saved)  # This call raises an error that lists the object's fields.
    return saved.fields


def _is_older(later: Mapping[str, Any], earlier: Mapping[str, Any]) -> bool:
    """Whether the later of two records in a file is the older one. Only the times in a server's log can show that."""
    try:
        return datetime.fromisoformat(later["time"]) < datetime.fromisoformat(earlier["time"])
    except (KeyError, TypeError, ValueError):  # A plug-in's field of that name may hold anything.
        return False


def pick(location: str, prompt_id: str | None, profile: str | None, index: int | None, last: bool = False) -> Output:
    """The one record that matches whatever is given."""
    wanted = RecordFilter(prompt_id, profile, index, last)
    [found] = deque(wanted.read(location), maxlen=1)
    if wanted.matching > 1 and not last:
        raise wanted.ambiguity_error(location)
    return to_output(found)


@cache
def _adapter() -> TypeAdapter[Output]:
    return TypeAdapter(Output)


def listed(values: list[str]) -> str:
    more = f" and {len(values) - _MAX_LISTED} more" if len(values) > _MAX_LISTED else ""
    return " | ".join(values[:_MAX_LISTED]) + more
