"""YAML nodes to values, typed by their key rather than by YAML 1.1's guesses."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import yaml

from decodecli.errors import DecodeError
from decodecli.profiles.catalog import Schema, key_schema

MAX_DEPTH = 64
MAX_VALUES = 200_000

_INTEGER = re.compile(r"[-+]?[0-9]{1,30}")
_NUMBER = re.compile(r"[-+]?(([0-9]+\.?[0-9]*|\.[0-9]+)(e[-+]?[0-9]+)?|\.?inf|\.?nan)", re.IGNORECASE)
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_NULLS = ("null", "Null", "NULL", "~")
_ANY = ("integer", "number", "boolean", "null", "string", "array", "object")


def compose(text: str) -> yaml.Node | None:
    """Parse without constructing anything, so that a file can never run code."""
    depth = 0
    for event in yaml.parse(text, yaml.BaseLoader):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        if depth > MAX_DEPTH:
            raise yaml.MarkedYAMLError(problem=f"nested more than {MAX_DEPTH} deep", problem_mark=event.start_mark)  # type: ignore[arg-type]
        if tag := getattr(event, "tag", None):
            problem = f"YAML tags such as {tag} are not allowed; quote text that starts with !"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=event.start_mark)  # type: ignore[arg-type]
    node: yaml.Node | None = yaml.compose(text, yaml.BaseLoader)
    return node


def from_node(key: str, node: yaml.Node) -> Any:
    """Raises `ValueError` with advice. Whether the value is in range is the declaration's business."""
    if isinstance(node, yaml.ScalarNode) and node.style is None and node.value in _NULLS:
        return None
    return _convert(node, key_schema(key), iter(range(MAX_VALUES)), 0)


def untyped(node: yaml.Node) -> Any:
    """For another program's file, whose keys we have not declared."""
    return _convert(node, {}, iter(range(MAX_VALUES)), 0)


def from_text(key: str, text: str) -> Any:
    """A value typed on the command line. Text needs no quotes there, since the shell has already removed a pair."""
    schema = key_schema(key)
    node: yaml.Node | None = yaml.ScalarNode("", text, style=None if text else '"')
    opens = {"[": "array", "{": "object", '"': "string", "'": "string"}.get(text[:1])
    if opens in _kinds(schema) or (opens and "array" in _kinds(schema)):
        try:
            node = compose(text)
        except yaml.YAMLError:
            if opens != "string":
                raise DecodeError(f"{key}: {text} is not well formed; close its brackets, or quote it") from None
    assert node is not None
    try:
        return from_node(key, node)
    except ValueError as error:
        raise DecodeError(f"{key}: {error}") from None


def from_python(key: str, value: Any) -> Any:
    """Tuples, NumPy values and a lone item where a list is expected all mean what they seem to."""
    value = _plain(value)
    kinds = _kinds(key_schema(key))
    if isinstance(value, float) and value.is_integer() and kinds - {"null"} == {"integer"}:
        return int(value)  # some writers of JSON have only one kind of number
    wants_list = "array" in kinds and isinstance(value, str | int)
    return [value] if wants_list else value


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Mapping):
        return {str(name): _plain(item) for name, item in value.items()}
    return [_plain(item) for item in value] if isinstance(value, list | tuple | range) else value


def _variants(schema: Schema) -> list[Schema]:
    return list(schema.get("anyOf", [schema]))


def _kinds(schema: Schema) -> set[str]:
    return {kind for variant in _variants(schema) for kind in ([variant["type"]] if "type" in variant else _ANY)}


def _inner(schema: Schema, field: str) -> Schema:
    return next((variant[field] for variant in _variants(schema) if isinstance(variant.get(field), dict)), {})


def _convert(node: yaml.Node, schema: Schema, budget: Iterator[int], depth: int) -> Any:
    if next(budget, None) is None or depth > MAX_DEPTH:
        raise ValueError(f"aliases expand to more than {MAX_VALUES:,} values or {MAX_DEPTH} levels")
    kinds = _kinds(schema)
    if not schema and isinstance(node, yaml.ScalarNode) and node.style is None and not node.value:
        return None
    if isinstance(node, yaml.SequenceNode):
        if "array" not in kinds:
            raise ValueError("expected one value, not a list; quote text that starts with [ or -")
        return [_convert(item, _inner(schema, "items"), budget, depth + 1) for item in node.value]
    if isinstance(node, yaml.MappingNode):
        if "object" not in kinds or not all(isinstance(name, yaml.ScalarNode) for name, _ in node.value):
            raise ValueError('YAML reads this as a mapping; quote text that holds a colon or braces, as in "User:"')
        inner = _inner(schema, "additionalProperties")
        mapping = {name.value: _convert(item, inner, budget, depth + 1) for name, item in node.value}
        if len(mapping) < len(node.value):
            raise ValueError("an inner key is repeated")
        return mapping
    assert isinstance(node, yaml.ScalarNode)
    if node.style is None and not node.value:
        raise ValueError('has no value; quote text that starts with #, as in "###", or write null to reset the key')
    if kinds - {"null"} == {"array"}:
        return [_convert(node, _inner(schema, "items"), budget, depth + 1)]
    return node.value if node.style else _scalar(node.value, kinds)


def _scalar(text: str, kinds: set[str]) -> Any:
    untyped = len(kinds) == len(_ANY)
    if kinds & {"integer", "number"} and _INTEGER.fullmatch(text):
        return int(text)
    if "number" in kinds and _NUMBER.fullmatch(text):
        return float(re.sub(r"\.(?=[in])", "", text.lower()))
    if "boolean" in kinds and text.lower() in (("true", "false") if untyped else _BOOLEANS):
        return _BOOLEANS[text.lower()]
    if "string" not in kinds and re.fullmatch(r"[-+]?\d+,\d+", text):
        cure = "write it with a decimal point" if "number" in kinds else "write one whole number, or a list as [1, 2]"
        raise ValueError(f"{text} has a comma; {cure}")
    return None if untyped and text in _NULLS else text
