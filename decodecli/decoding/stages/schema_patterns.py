"""`patternProperties` that overlap `properties`, where llguidance would lead an output into a dead end."""

import json
import re
from copy import deepcopy
from typing import Any

from decodecli.decoding.stages.grammar_tokens import byte_matcher, library
from decodecli.decoding.stages.schemas import Schema, every_part, held


def without_spent_patterns(schema: Schema) -> Schema:
    """Move each of `patternProperties` that can match only the listed properties into those properties.

    llguidance would allow a comma for one more such key, and then find that there is none.
    """
    schema = deepcopy(schema)
    for part in list(every_part(schema)):
        patterns = _patterns(part)
        names = _names(part)
        spent = [pattern for pattern in patterns if _is_spent(pattern, names)]
        if not spent:
            continue
        part["properties"] = {name: {"allOf": _schemas_of(name, part)} for name in names}
        part["patternProperties"] = {pattern: own for pattern, own in patterns.items() if pattern not in spent}
    for part in every_part(schema):
        _refuse_spent_across(_joined(part, schema))
    return schema


def _refuse_spent_across(joined: list[Schema]) -> None:
    names = [name for part in joined for name in _names(part)]
    for pattern in (pattern for part in joined for pattern in _patterns(part)):
        if _is_spent(pattern, names):
            raise ValueError(f"patternProperties {pattern} matches only properties listed elsewhere; move it into them")


def _joined(part: Schema, root: Schema) -> list[Schema]:
    """`part`, and the schemas that describe the same object."""
    joined = [part]
    for one in joined:  # The list grows as it is read.
        others = [*held("allOf", one.get("allOf")), *_referred(one, root)]
        if _names(one) or _patterns(one):
            others += held("anyOf", one.get("anyOf")) + held("oneOf", one.get("oneOf"))
        joined += [other for other in others if other not in joined]
    return joined


def _referred(part: Schema, root: Schema) -> list[Schema]:
    match str(part.get("$ref")).split("/"):
        case ["#", section, name] if isinstance(root.get(section), dict):
            return held("allOf", [root[section].get(name)])
    return []


def _patterns(part: Schema) -> dict[str, Any]:
    patterns = part.get("patternProperties")
    return patterns if isinstance(patterns, dict) else {}


def _names(part: Schema) -> list[str]:
    """The keys that it lists. A malformed list is left for llguidance to refuse."""
    properties = part.get("properties", {})
    required = part.get("required", [])
    if not isinstance(properties, dict) or not isinstance(required, list):
        return []
    return list(dict.fromkeys([*properties, *map(str, required)]))


def _is_spent(pattern: str, names: list[str]) -> bool:
    """Whether an object can have no key that matches `pattern` and is not one of `names`."""
    if not names:
        return False
    probe = {
        "type": "object",
        "properties": dict.fromkeys(names, False),
        "patternProperties": {pattern: True},
        "additionalProperties": False,
    }
    matcher = byte_matcher(library().LLMatcher.grammar_from_json_schema(json.dumps(probe)))
    opening = list(b'{"')
    return not matcher.is_error() and matcher.validate_tokens(opening) < len(opening)


def _schemas_of(name: str, part: Schema) -> list[Any]:
    """All that the property of that name must fit."""
    found = [own for pattern, own in part["patternProperties"].items() if _matches(pattern, name)]
    if name in part.get("properties", {}):
        return [part["properties"][name], *found]
    return found or [part.get("additionalProperties", True)]


def _matches(pattern: str, name: str) -> bool:
    try:
        return re.search(pattern, name) is not None
    except re.error:
        raise ValueError(f"patternProperties overlaps properties, and {pattern} is too unusual to merge") from None
