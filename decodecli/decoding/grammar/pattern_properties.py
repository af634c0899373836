"""Works around a dead end in llguidance, where a schema's `patternProperties` overlap its `properties`."""

import json
import re
from copy import deepcopy
from typing import Any

from decodecli.decoding.grammar.schemas import Schema, every_part, subschemas
from decodecli.decoding.grammar.tokens import byte_matcher, library

MAX_OVERLAPS = 2048  # Each pattern is compared with every other pattern and property of its object, which takes time.


def merge_exhausted_patterns(schema: Schema) -> Schema:
    """Merge each exhausted pattern, which matches only keys that `properties` lists, into those properties.

    Otherwise llguidance would allow a comma before one more matching key, and then find that no such key is left.
    """
    groups = (_joined(part, schema) for part in every_part(schema))
    counts = ((sum(map(len, map(_patterns, one))), sum(map(len, map(_names, one)))) for one in groups)
    if sum(patterns * (patterns + names) for patterns, names in counts) > MAX_OVERLAPS:
        raise ValueError(f"its patternProperties make more than {MAX_OVERLAPS:,} pairs with other keys")
    schema = deepcopy(schema)
    for part in list(every_part(schema)):
        patterns = _patterns(part)
        names = _names(part)
        exhausted = [pattern for pattern in patterns if _is_exhausted(pattern, names)]
        if not exhausted:
            continue
        part["properties"] = {name: {"allOf": _schemas_of(name, part)} for name in names}
        part["patternProperties"] = {pattern: own for pattern, own in patterns.items() if pattern not in exhausted}
    for part in every_part(schema):
        _refuse_exhausted_across(_joined(part, schema))
    return schema


def _refuse_exhausted_across(joined: list[Schema]) -> None:
    names = [name for part in joined for name in _names(part)]
    for pattern in (pattern for part in joined for pattern in _patterns(part)):
        if _is_exhausted(pattern, names):
            raise ValueError(f"patternProperties {pattern} matches only properties listed elsewhere; move it into them")


def _joined(part: Schema, root: Schema) -> list[Schema]:
    """`part`, and the schemas that describe the same object."""
    joined = [part]
    for one in joined:  # The loop also visits the schemas that it appends.
        others = [*subschemas("allOf", one.get("allOf")), *_referred(one, root)]
        if _names(one) or _patterns(one):
            others += subschemas("anyOf", one.get("anyOf")) + subschemas("oneOf", one.get("oneOf"))
        joined += [other for other in others if other not in joined]
    return joined


def _referred(part: Schema, root: Schema) -> list[Schema]:
    match str(part.get("$ref")).split("/"):
        case ["#", section, name] if isinstance(root.get(section), dict):
            return subschemas("allOf", [root[section].get(name)])
    return []


def _patterns(part: Schema) -> dict[str, Any]:
    patterns = part.get("patternProperties")
    return patterns if isinstance(patterns, dict) else {}


def _names(part: Schema) -> list[str]:
    """The keys that the schema lists. A malformed list is left for llguidance to refuse."""
    properties = part.get("properties", {})
    required = part.get("required", [])
    if not isinstance(properties, dict) or not isinstance(required, list):
        return []
    return list(dict.fromkeys([*properties, *map(str, required)]))


def _is_exhausted(pattern: str, names: list[str]) -> bool:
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
    """Every schema that the property of this name must satisfy."""
    found = [own for pattern, own in part["patternProperties"].items() if _matches(pattern, name)]
    if name in part.get("properties", {}):
        return [part["properties"][name], *found]
    return found or [part.get("additionalProperties", True)]


def _matches(pattern: str, name: str) -> bool:
    try:
        return re.search(pattern, name) is not None
    except re.error:
        raise ValueError(f"patternProperties overlaps properties, and {pattern} is too unusual to merge") from None
