"""The JSON Schema of a tool call, which a request that requires a call gets as its constraint."""

from collections.abc import Mapping
from copy import deepcopy

from decodecli.decoding.grammar.schemas import Schema, every_part

_JOINS = {"allOf", "anyOf", "oneOf", "$ref"}
_ASKS_FOR_OTHER_KEYS = {"additionalProperties", "unevaluatedProperties", "patternProperties", "minProperties"}


def call_schema(parameters: Mapping[str, Schema], most_calls: int = 1) -> Schema:
    """The schema of `{"name": …, "arguments": …}`, or of a list of those, given each tool's parameters by its name."""
    definitions = {}
    calls = []
    for number, (name, own) in enumerate(parameters.items()):
        place = f"#/$defs/tool{number}"
        definitions[f"tool{number}"] = _arguments_schema(own, place)
        properties = {"name": {"const": name}, "arguments": {"$ref": place}}
        calls.append(
            {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}
        )
    schema: Schema = {"anyOf": calls}
    if most_calls > 1:
        schema = {"type": "array", "items": schema, "minItems": 1, "maxItems": most_calls}
    return schema | {"$defs": definitions}


def _arguments_schema(parameters: Schema, place: str) -> Schema:
    """A tool's parameters as a subschema at `place`. Each tool keeps its own `$defs`, whose names may clash."""
    schema = {"type": "object"} | deepcopy(parameters or {"properties": {}})
    for keyword in ("$id", "$schema"):
        schema.pop(keyword, None)
    parts = list(every_part(schema))
    for part in parts:
        if isinstance(target := part.get("$ref"), str) and target.partition("/")[0] == "#":
            part["$ref"] = place + target.removeprefix("#")
    # JSON Schema allows keys that are not listed, but a function does not take them, and a small model invents them.
    if not any(map(_needs_open_objects, parts)):
        for part in parts:
            if _lists_its_keys(part) and (part["properties"] or part is schema):
                part["additionalProperties"] = False
    return schema


def _needs_open_objects(part: Schema) -> bool:
    """Whether several schemas describe one object, and each may list only some of its keys."""
    if "oneOf" in part and "discriminator" not in part:  # Closing its objects could hide that a value fits two of them.
        return True
    joined = part.get("allOf")
    has_own_keys = bool(part.keys() & {"properties", "required"})
    return (isinstance(joined, list) and len(joined) > 1) or has_own_keys + len(part.keys() & _JOINS) > 1


def _lists_its_keys(part: Schema) -> bool:
    listed, required = part.get("properties"), part.get("required", [])
    if not isinstance(listed, dict) or not isinstance(required, list) or part.keys() & _ASKS_FOR_OTHER_KEYS:
        return False
    return all(str(name) in listed for name in required)
