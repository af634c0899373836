"""Building a prompt from a record's fields."""

import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from decodecli.errors import DecodeError
from decodecli.prompts.paths import MISSING, head, look_up, starts_in

_PLACEHOLDER = re.compile(r"\{([^\W\d][\w -]*(?:\.[\w -]+|\[-?[0-9]+\])*)\}")


def placeholders(template: str) -> list[str]:
    return _PLACEHOLDER.findall(template)


def literal_paths(template: str, record: Mapping[str, Any]) -> list[str]:
    """Placeholders such as `{self.name}` that start from no field. Beside a real one, they are the template's text."""
    paths = placeholders(template)
    literal = [path for path in paths if head(path) != path and not starts_in(record, path)]
    return literal if len(literal) < len(paths) else []


class Filled(NamedTuple):
    text: str
    spans: tuple[tuple[int, int], ...]  # where each field's value starts and ends in it


def fill(template: str, record: Mapping[str, Any]) -> Filled:
    """Plain substitution, in one pass: other braces stay, and a field's own braces are never read."""
    literal = literal_paths(template, record)

    def substitute(match: re.Match[str]) -> str:
        value = look_up(record, match[1])
        if value is MISSING and not starts_in(record, match[1]):
            raise DecodeError(f"--template names {match[0]}, but the fields here are {', '.join(record)}")
        if value is MISSING or value is None:
            raise DecodeError(f"--template names {match[0]}, which is empty here")
        return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)

    text = ""
    spans = []
    read = 0
    for match in _PLACEHOLDER.finditer(template):
        if match[1] not in literal:
            text += template[read : match.start()]
            start = len(text)
            text += substitute(match)
            spans.append((start, len(text)))
            read = match.end()
    return Filled(text + template[read:], tuple(spans))
