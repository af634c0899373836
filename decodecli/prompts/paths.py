"""Paths into a record, such as `Question`, `turns[0]` and `body.messages`, and templates that contain them."""

import json
import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from decodecli.errors import InputError
from decodecli.files.frames import parse_cell

MISSING = object()  # The result of a failed look-up. None cannot serve, because a field may hold None.

_STEP = re.compile(r"\[(-?[0-9]{1,9})\]|(?:^|\.)([^.\[\]]+)")
_PATH = re.compile(f"(?:{_STEP.pattern})+")
_PLACEHOLDER = re.compile(r"\{([^\W\d][\w -]*(?:\.[\w -]+|\[-?[0-9]+\])*)\}")


@lru_cache(maxsize=4096)  # Every record has the same few names.
def normal_name(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip().lower())


def key_for(record: Mapping[str, Any], name: str) -> str | None:
    """The record's own spelling of a name. Case and spacing matter only where they tell two keys apart."""
    if name in record:
        return name
    wanted = normal_name(name)
    return next((key for key in reversed(list(record)) if normal_name(key) == wanted), None)


def head(path: str) -> str:
    """The field that a path starts from."""
    return re.split(r"[.\[]", path, maxsplit=1)[0]


def starts_in(record: Mapping[str, Any], path: str) -> bool:
    """Whether the record has the field that the path starts from."""
    return key_for(record, path) is not None or key_for(record, head(path)) is not None


def look_up(record: Mapping[str, Any], path: str) -> Any:
    """The value at a path, or `MISSING`. A field that is named with the whole path takes precedence."""
    if (key := key_for(record, path)) is not None:
        return record[key]
    if not _PATH.fullmatch(path):
        return MISSING
    value: Any = record
    for index, name in _STEP.findall(path):
        value = parse_cell(value)
        if index and isinstance(value, list) and -len(value) <= int(index) < len(value):
            value = value[int(index)]
        elif name and isinstance(value, Mapping) and (key := key_for(value, name)) is not None:
            value = value[key]
        else:
            return MISSING
    return value


def placeholders(template: str) -> list[str]:
    return _PLACEHOLDER.findall(template)


def literal_paths(template: str, record: Mapping[str, Any]) -> list[str]:
    """Placeholders such as `{self.name}` that match no field. They stay as text, if the template has a real one too."""
    paths = placeholders(template)
    literal = [path for path in paths if head(path) != path and not starts_in(record, path)]
    return literal if len(literal) < len(paths) else []


def fill_template(template: str, record: Mapping[str, Any]) -> tuple[str, tuple[tuple[int, int], ...]]:
    """The filled-in text, and the span of each value in it. Other braces, and braces in a value, stay as text."""
    literal = literal_paths(template, record)
    text = ""
    spans = []
    copied = 0
    for match in _PLACEHOLDER.finditer(template):
        if match[1] not in literal:
            text += template[copied : match.start()]
            start = len(text)
            text += _placeholder_text(match[1], record)
            spans.append((start, len(text)))
            copied = match.end()
    return text + template[copied:], tuple(spans)


def _placeholder_text(path: str, record: Mapping[str, Any]) -> str:
    value = look_up(record, path)
    if value is MISSING and not starts_in(record, path):
        raise InputError(f"--template names {{{path}}}, but the fields here are {', '.join(record)}")
    if value is MISSING or value is None:
        raise InputError(f"--template names {{{path}}}, which is empty here")
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
