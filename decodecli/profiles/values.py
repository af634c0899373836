"""YAML nodes to values, typed by their key rather than by YAML 1.1's guesses."""

import re
from collections.abc import Mapping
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
# What a value typed on the command line is, if it starts with this character.
_OPENED_BY = {"[": "array", "{": "object", '"': "string", "'": "string"}


def compose(text: str) -> yaml.Node | None:
    """Parse without constructing anything, so that a file can never run code."""
    depth = 0
    for event in yaml.parse(text, yaml.BaseLoader):
        if isinstance(event, yaml.CollectionStartEvent):
            depth += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            depth -= 1
        if depth > MAX_DEPTH:
            raise _error_at(event, f"nested more than {MAX_DEPTH} deep")
        if tag := getattr(event, "tag", None):
            raise _error_at(event, f"YAML tags such as {tag} are not allowed; quote text that starts with !")
    node: yaml.Node | None = yaml.compose(text, yaml.BaseLoader)
    return node


def _error_at(event: Any, problem: str) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=event.start_mark)


def from_node(key: str, node: yaml.Node) -> Any:
    """Raises `ValueError` with advice. Whether the value is in range is the declaration's business."""
    if isinstance(node, yaml.ScalarNode) and node.style is None and node.value in _NULLS:
        return None
    return _Converter().convert(node, key_schema(key))


def untyped(node: yaml.Node) -> Any:
    """For another program's file, whose keys we have not declared."""
    return _Converter().convert(node, {})


def from_text(key: str, text: str) -> Any:
    """A value typed on the command line. Text needs no quotes there, since the shell has already removed a pair."""
    try:
        return from_node(key, _typed_node(key, text))
    except ValueError as error:
        raise DecodeError(f"{key}: {error}") from None


def _typed_node(key: str, text: str) -> yaml.Node:
    """The text is read as YAML only if it opens something that the key could hold."""
    kinds = _kinds(key_schema(key))
    opens = _OPENED_BY.get(text[:1])
    if opens and (opens in kinds or "array" in kinds):
        try:
            node = compose(text)
        except yaml.YAMLError:
            if opens != "string":  # A stray quote is only text.
                raise DecodeError(f"{key}: {text} is not well formed", "close its brackets, or quote it") from None
        else:
            assert node is not None
            return node
    # An empty text is marked as quoted, or it would count as a missing value.
    return yaml.ScalarNode("", text, style=None if text else '"')


def from_python(key: str, value: Any) -> Any:
    """Tuples, NumPy values and a lone item where a list is expected all mean what they seem to."""
    value = _plain(value)
    kinds = _kinds(key_schema(key))
    if isinstance(value, float) and value.is_integer() and kinds - {"null"} == {"integer"}:
        return int(value)  # some writers of JSON have only one kind of number
    wants_list = isinstance(value, str | int) and _is_a_lone_item(value, key_schema(key))
    return [value] if wants_list else value


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Mapping):
        return {str(name): _plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [_plain(item) for item in value]
    return value


def _variants(schema: Schema) -> list[Schema]:
    return list(schema.get("anyOf", [schema]))


def _kinds(schema: Schema) -> set[str]:
    """The JSON types that a schema allows."""
    variants = _variants(schema)
    if any("type" not in variant for variant in variants):
        return set(_ANY)
    return {variant["type"] for variant in variants}


def _is_a_lone_item(value: object, schema: Schema) -> bool:
    """A lone value stands for a list of one, unless the key takes such a value as it is."""
    others = [variant for variant in _variants(schema) if variant.get("type") not in ("array", "null")]
    return "array" in _kinds(schema) and all("enum" in other and value not in other["enum"] for other in others)


def _inner(schema: Schema, field: str) -> Schema:
    """The schema of a list's items or a mapping's values. An empty one allows anything."""
    return next((variant[field] for variant in _variants(schema) if isinstance(variant.get(field), dict)), {})


class _Converter:
    """It counts the values that it makes, since aliases let a small file stand for a vast one."""

    def __init__(self) -> None:
        self._made = 0

    def convert(self, node: yaml.Node, schema: Schema, depth: int = 0) -> Any:
        self._made += 1
        if self._made > MAX_VALUES or depth > MAX_DEPTH:
            raise ValueError(f"aliases expand to more than {MAX_VALUES:,} values or {MAX_DEPTH} levels")
        if isinstance(node, yaml.SequenceNode):
            return self._list(node.value, schema, depth)
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node.value, schema, depth)

        assert isinstance(node, yaml.ScalarNode)
        if node.style is None and not node.value:
            if not schema:
                return None
            raise ValueError('has no value; quote text that starts with #, as in "###", or write null to reset the key')
        kinds = _kinds(schema)
        if _is_a_lone_item(node.value, schema):
            return self._list([node], schema, depth)
        if node.style:  # Quotes keep it text.
            return node.value
        return _scalar(node.value, kinds)

    def _list(self, items: list[yaml.Node], schema: Schema, depth: int) -> list[Any]:
        if "array" not in _kinds(schema):
            raise ValueError("expected one value, not a list; quote text that starts with [ or -")
        inner = _inner(schema, "items")
        return [self.convert(item, inner, depth + 1) for item in items]

    def _mapping(self, pairs: list[tuple[yaml.Node, yaml.Node]], schema: Schema, depth: int) -> dict[str, Any]:
        if "object" not in _kinds(schema) or not all(isinstance(name, yaml.ScalarNode) for name, _ in pairs):
            raise ValueError('YAML reads this as a mapping; quote text that holds a colon or braces, as in "User:"')
        inner = _inner(schema, "additionalProperties")
        mapping = {name.value: self.convert(item, inner, depth + 1) for name, item in pairs}
        if len(mapping) < len(pairs):
            raise ValueError("an inner key is repeated")
        return mapping


def _scalar(text: str, kinds: set[str]) -> Any:
    """Unquoted text, as the first of `kinds` that it can be."""
    anything = len(kinds) == len(_ANY)
    lowered = text.lower()
    if kinds & {"integer", "number"} and _INTEGER.fullmatch(text):
        return int(text)
    if "number" in kinds and _NUMBER.fullmatch(text):
        return float(lowered.replace(".inf", "inf").replace(".nan", "nan"))
    # Where text would do as well, words such as no and on stay text.
    booleans = ("true", "false") if anything else _BOOLEANS
    if "boolean" in kinds and lowered in booleans:
        return _BOOLEANS[lowered]
    if "string" not in kinds and re.fullmatch(r"[-+]?\d+,\d+", text):
        cure = "write it with a decimal point" if "number" in kinds else "write one whole number, or a list as [1, 2]"
        raise ValueError(f"{text} has a comma; {cure}")
    if anything and text in _NULLS:
        return None
    return text
