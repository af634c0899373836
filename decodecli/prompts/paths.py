"""Paths into a record, such as `Question`, `turns[0]` and `body.messages`, and templates that contain them."""

import json
import re
from collections.abc import Container, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from decodecli.errors import DecodeError, InputError, suggest
from decodecli.files.frames import parse_cell
from decodecli.prompts.choices import Choices

MISSING = object()  # The result of a failed look-up. None cannot serve, because a field may hold None.

_STEP = re.compile(r"\[(-?[0-9]{1,9})\]|(?:^|\.)([^.\[\]]+)")
_PATH = re.compile(f"(?:{_STEP.pattern})+")
_NAME = r"[^\W\d][\w -]*(?:\.[\w -]+|\[-?[0-9]+\])*"
# A placeholder is `{path}`, or options with the form of their first letter, as in `{choices:A.}` or `{A,B,C,D:(A)}`.
_PLACEHOLDER = re.compile(rf"\{{(?:(?P<path>{_NAME})|(?P<options>{_NAME}(?:, ?{_NAME})*):(?P<form>A[.):]|\(A\)))\}}")
_WITH_FORM = re.compile(rf"\{{({_NAME})(?:, ?{_NAME})*:[^{{}}]*\}}")


class Filled(NamedTuple):
    text: str
    spans: tuple[tuple[int, int], ...]  # The parts of the text that came from the record.
    choices: Choices | None  # The options that the text lays out as lettered lines.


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
    """Whether the record has the field that the path starts from, or each field of a list such as `A,B,C,D`."""
    if key_for(record, path) is not None:
        return True
    return all(any(key_for(record, name) is not None for name in (one, head(one))) for one in path.split(","))


def look_up(record: Mapping[str, Any], path: str) -> Any:
    """The value at a path, or `MISSING`. A field that is named with the whole path takes precedence."""
    if (key := key_for(record, path)) is not None:
        return record[key]
    if "," in path:
        return _gathered(record, path.split(","))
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


def _gathered(record: Mapping[str, Any], paths: list[str]) -> Any:
    """The values as one list. Empty ones at its end are left out, since some questions have fewer options."""
    values = [look_up(record, path.strip()) for path in paths]
    while values and values[-1] in (MISSING, None, ""):
        values.pop()
    return values if values and MISSING not in values else MISSING


def placeholders(template: str) -> list[str]:
    """The paths that a template names."""
    matches = _PLACEHOLDER.finditer(template)
    return [path.lstrip() for match in matches for path in (match["path"] or match["options"]).split(",")]


def has_options(template: str) -> bool:
    return any(match["options"] for match in _PLACEHOLDER.finditer(template))


def unknown_forms(template: str, record: Mapping[str, Any]) -> list[str]:
    """Texts such as `{choices:letters}`, which name a field but are not placeholders."""
    matches = _WITH_FORM.finditer(template)
    return [match[0] for match in matches if starts_in(record, match[1]) and not _PLACEHOLDER.fullmatch(match[0])]


def opening_text(template: str) -> str:
    """The fixed text before the first placeholder."""
    return _PLACEHOLDER.split(template, maxsplit=1)[0]


def literal_paths(template: str, record: Mapping[str, Any]) -> list[str]:
    """Placeholders such as `{self.name}` that match no field. They stay as text, if the template has a real one too."""
    paths = placeholders(template)
    literal = [path for path in paths if head(path) != path and not starts_in(record, path)]
    return literal if len(literal) < len(paths) else []


def fill_template(template: str, record: Mapping[str, Any]) -> Filled:
    """Other braces, and braces in a value, stay as text."""
    literal = literal_paths(template, record)
    text = ""
    spans = []
    copied = 0
    choices = None
    for match in _PLACEHOLDER.finditer(template):
        if match["path"] in literal:
            continue
        text += template[copied : match.start()]
        copied = match.end()
        value = _placeholder_value(match["path"] or match["options"], record)
        if match["path"]:
            pieces = [("", value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))]
        else:
            own = Choices.parse(value, match["options"])
            choices = choices or own
            marks = [match["form"].replace("A", letter) for letter in own.letters]
            pieces = [(f"\n{mark} " if at else f"{mark} ", own.texts[at].strip()) for at, mark in enumerate(marks)]
        for fixed, data in pieces:
            text += fixed + data
            spans.append((len(text) - len(data), len(text)))
    return Filled(text + template[copied:], tuple(spans), choices)


def _placeholder_value(path: str, record: Mapping[str, Any]) -> Any:
    value = look_up(record, path)
    if value is MISSING and not starts_in(record, path):
        raise InputError(f"--template names {{{path}}}, but the fields here are {', '.join(record)}")
    if value is MISSING or value is None:
        raise InputError(f"--template names {{{path}}}, which is empty here")
    return value


def parse_field(
    assignment: str, known: Sequence[str], given: Container[str], example: str, also: Container[str] = ()
) -> tuple[str, str]:
    """The NAME and SOURCE of one `--field`. NAME must be `known` or `also` allowed, and not be `given` already."""
    name, equals, source = assignment.partition("=")
    name = normal_name(name)
    if not equals:
        raise DecodeError(f"--field {assignment}: expected NAME=SOURCE, such as {example}")
    if name not in known and name not in also:
        fix = f"did you mean {source}={name}?" if normal_name(source) in known else suggest(name, known)
        raise DecodeError(f"--field {assignment}: NAME should be one of {', '.join(known)}", fix)
    if name in given:
        raise DecodeError(f"--field gives {name} twice", "keep one")
    return name, source
