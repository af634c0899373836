"""Paths into a record, such as `Question`, `turns[0]` and `body.messages`."""

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from decodecli.files.values import unpacked

MISSING = object()  # None would not do, since a field may be there and empty

_STEP = re.compile(r"\[(-?[0-9]{1,9})\]|(?:^|\.)([^.\[\]]+)")
_PATH = re.compile(f"(?:{_STEP.pattern})+")


@lru_cache(maxsize=4096)  # every record asks for the same few names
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
    return key_for(record, path) is not None or key_for(record, head(path)) is not None


def look_up(record: Mapping[str, Any], path: str) -> Any:
    """The value at a path, or `MISSING`. A field whose own name has dots or brackets comes first."""
    if (key := key_for(record, path)) is not None:
        return record[key]
    if not _PATH.fullmatch(path):
        return MISSING
    value: Any = record
    for index, name in _STEP.findall(path):
        value = unpacked(value)
        if index and isinstance(value, list) and -len(value) <= int(index) < len(value):
            value = value[int(index)]
        elif name and isinstance(value, Mapping) and (key := key_for(value, name)) is not None:
            value = value[key]
        else:
            return MISSING
    return value
