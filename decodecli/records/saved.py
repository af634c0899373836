"""Reading records back from the files that they were saved in."""

import io
from collections.abc import Iterator
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import TypeAdapter, ValidationError

from decodecli.errors import DecodeError
from decodecli.files.text import open_text
from decodecli.prompts import formats
from decodecli.prompts.sources import open_pipe
from decodecli.records.output import SCHEMA, Output, unflatten

_MOST_LISTED = 12
_CURE = "save records with `decode run --out FILE.jsonl`"


class Saved(NamedTuple):
    where: str
    fields: dict[str, Any]


def read(location: str) -> Iterator[Saved]:
    """The objects in a file of JSON Lines or JSON, whatever its ending. `-` is standard input."""
    name = "standard input" if location == "-" else location
    with open_text(Path(location)) if Path(location).is_file() else open_pipe(location) as file:
        source, start = formats.lines(file, name, formats.MAX_JSON), []
        for line in source:
            start.append(line)
            if line.strip():
                break
        first = "".join(start).strip()
        if first.startswith("[") or first == "{":
            rows = formats.rows(io.StringIO("".join(start) + file.read(formats.MAX_JSON)), name, "json")
        else:
            rows = formats.line_rows(chain(start, source), name, as_json=True)
        for row in rows:
            if not row.blank and not isinstance(row.value, dict):
                raise DecodeError(f"{row.where}: {row.problem or 'not a record'}; mend that line, or {_CURE}")
            if not row.blank:
                yield Saved(row.where, row.value)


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
    everything, matching = [], []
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
        advice = "; to change a setting, use --set" * ("=" in (profile or ""))
        raise DecodeError(f"no record in {location} matches; it has {choices}{advice}")
    cure = f"choose with {choices}" if choices else "they have the same id, profile and index, so keep one"
    raise DecodeError(f"{len(matching)} records in {location} match; {cure}")


@cache
def _adapter() -> TypeAdapter[Output]:
    return TypeAdapter(Output)


def listed(values: list[str]) -> str:
    more = f" and {len(values) - _MOST_LISTED} more" if len(values) > _MOST_LISTED else ""
    return " | ".join(values[:_MOST_LISTED]) + more
