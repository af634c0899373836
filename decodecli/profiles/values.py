"""Parsing the values of profile keys. A value gets the type that its key declares, not the one YAML 1.1 would guess."""

import json
import re
from collections.abc import Mapping
from typing import Any

import yaml

from decodecli.errors import DecodeError, first_line
from decodecli.profiles.catalog import Schema, key_schema

MAX_DEPTH = 64
MAX_VALUES = 200_000

_INTEGER = re.compile(r"[-+]?[0-9]{1,30}")
_NUMBER = re.compile(r"[-+]?(([0-9]+\.?[0-9]*|\.[0-9]+)(e[-+]?[0-9]+)?|\.?inf|\.?nan)", re.IGNORECASE)
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_NULLS = ("null", "Null", "NULL", "~")
_ANY = ("integer", "number", "boolean", "null", "string", "array", "object")
# The type of a command-line value that starts with each of these characters.
_OPENED_BY = {"[": "array", "{": "object", '"': "string", "'": "string"}


def parse_yaml(text: str, name: str) -> yaml.Node | None:
    """Parse into nodes without constructing objects, so that a file can never run code. `name` is for errors."""
    depth = 0
    try:
        for event in yaml.parse(text, yaml.BaseLoader):
            if isinstance(event, yaml.CollectionStartEvent):
                depth += 1
            elif isinstance(event, yaml.CollectionEndEvent):
                depth -= 1
            where = _place(name, event.start_mark)
            if depth > MAX_DEPTH:
                raise DecodeError(f"nested more than {MAX_DEPTH} deep").at(where)
            if tag := getattr(event, "tag", None):
                raise DecodeError(f"YAML tags such as {tag} are not allowed", "quote text that starts with !").at(where)
        node: yaml.Node | None = yaml.compose(text, yaml.BaseLoader)
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(error, text).at(_place(name, error.problem_mark)) from None
    # PyYAML lets a bad \U escape through as a ValueError or an OverflowError.
    except (yaml.YAMLError, ValueError, OverflowError) as error:
        raise DecodeError(first_line(error)).at(name) from None
    return node


def _place(name: str, mark: Any) -> str:
    return f"{name}:{mark.line + 1 if mark else 1}"


def _syntax_error(error: yaml.MarkedYAMLError, text: str) -> DecodeError:
    """Explain a common mistake, or else pass on PyYAML's message."""
    problem = ", ".join(filter(None, [error.context, error.problem]))
    if "'\\t'" in problem:
        return DecodeError("YAML does not allow tabs here", "use spaces")
    if ":\xa0" in text:
        return DecodeError("a no-break space follows a colon, as in text from a web page", "type an ordinary space")
    if "mapping values are not allowed" in problem:
        return DecodeError("a second colon, or an indented line", "quote text that holds a colon", "remove the indent")
    return DecodeError(problem)


def about_key(key: str, error: DecodeError) -> DecodeError:
    """The error as a fault in `key`. The key is part of the cause, so that it is shown even when the place is not."""
    return DecodeError(f"{key}: {error.cause}", *error.fixes, key=key)


def is_null(node: yaml.Node) -> bool:
    return isinstance(node, yaml.ScalarNode) and node.style is None and node.value in _NULLS


def from_node(key: str, node: yaml.Node) -> Any:
    """Convert a node to the key's type. The value's range is checked later, when the profile is built."""
    if is_null(node):
        return None
    try:
        return _Converter().convert(node, key_schema(key))
    except DecodeError as error:
        raise about_key(key, error) from None


def read_untyped(text: str, name: str) -> Any:
    """Read another program's YAML, whose keys have no declared types."""
    node = parse_yaml(text, name)
    try:
        return None if node is None else _Converter().convert(node, {})
    except DecodeError as error:
        raise error.at(name) from None


def from_text(key: str, text: str) -> Any:
    """Convert a command-line value. It is parsed as YAML only if it opens a bracket or quote that suits the key."""
    # Empty text is marked as quoted, or it would count as a missing value.
    node: yaml.Node | None = yaml.ScalarNode("", text, style=None if text else '"')
    kinds = _kinds(key_schema(key))
    opens = _OPENED_BY.get(text[:1])
    if opens and (opens in kinds or "array" in kinds):
        try:
            node = parse_yaml(text, key)
        except DecodeError:
            if opens != "string":  # A stray quote is only text.
                fixes = "close its brackets", "quote it"
                raise DecodeError(f"{key}: {text} is not well formed", *fixes, key=key) from None
    assert node is not None
    return from_node(key, node)


def as_typed(node: yaml.Node) -> str:
    """A node as text that means the same after `--set KEY=`, in `--grid` and among the overrides of `-p`."""
    _Converter().convert(node, {})  # This refuses aliases that expand too far, and keys that are not text.

    def typed(node: yaml.Node) -> str:
        if isinstance(node, yaml.SequenceNode):
            return f"[{','.join(map(typed, node.value))}]"
        if isinstance(node, yaml.MappingNode):
            return "{" + ",".join(f"{typed(name)}: {typed(item)}" for name, item in node.value) + "}"
        assert isinstance(node, yaml.ScalarNode)
        if not node.style and not node.value:
            raise DecodeError("a value is missing", 'quote text that starts with #, as in "###"', "write null")
        if not node.style and re.fullmatch(r"[\w.+|/:~-]+", node.value):
            return str(node.value)
        # An equals sign is escaped, since it could be taken for the start of the next override.
        return json.dumps(node.value, ensure_ascii=False).replace("=", r"\u003d")

    return typed(node)


def from_python(key: str, value: Any) -> Any:
    """Convert a Python value, accepting tuples, NumPy values, and a single item where a list is expected."""
    value = _to_builtin(value)
    if isinstance(value, float) and value.is_integer() and number_type(key) is int:
        return int(value)  # Some JSON writers have only one kind of number.
    wants_list = isinstance(value, str | int) and _is_a_lone_item(value, key_schema(key))
    return [value] if wants_list else value


def _to_builtin(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Mapping):
        return {str(name): _to_builtin(item) for name, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [_to_builtin(item) for item in value]
    return value


def _variants(schema: Schema) -> list[Schema]:
    return list(schema.get("anyOf", [schema]))


def _kinds(schema: Schema) -> set[str]:
    """The JSON types that a schema allows."""
    variants = _variants(schema)
    if any("type" not in variant for variant in variants):
        return set(_ANY)
    return {variant["type"] for variant in variants}


def number_type(key: str) -> type[int] | type[float] | None:
    """The type of a key that takes only numbers, and None for any other key."""
    kinds = _kinds(key_schema(key)) - {"null"}
    if kinds == {"integer"}:
        return int
    return float if kinds <= {"integer", "number"} else None


def _is_a_lone_item(value: object, schema: Schema) -> bool:
    """Whether a single value stands for a list of one, because the key takes lists but not this value itself."""
    others = [variant for variant in _variants(schema) if variant.get("type") not in ("array", "null")]
    return "array" in _kinds(schema) and all("enum" in other and value not in other["enum"] for other in others)


def _inner(schema: Schema, field: str) -> Schema:
    """The schema of a list's items or a mapping's values. An empty one allows anything."""
    return next((variant[field] for variant in _variants(schema) if isinstance(variant.get(field), dict)), {})


class _Converter:
    """Converts nodes to values, and counts them, because YAML aliases let a small file expand to a vast one."""

    def __init__(self) -> None:
        self._made = 0

    def convert(self, node: yaml.Node, schema: Schema, depth: int = 0) -> Any:
        self._made += 1
        if self._made > MAX_VALUES or depth > MAX_DEPTH:
            raise DecodeError(f"aliases expand to more than {MAX_VALUES:,} values or {MAX_DEPTH} levels")
        if isinstance(node, yaml.SequenceNode):
            return self._list(node.value, schema, depth)
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node.value, schema, depth)

        assert isinstance(node, yaml.ScalarNode)
        if node.style is None and not node.value:
            if not schema:
                return None
            raise DecodeError("has no value", 'quote text that starts with #, as in "###"', "write null to reset it")
        if _is_a_lone_item(node.value, schema):
            return self._list([node], schema, depth)
        return node.value if node.style else _scalar(node.value, _kinds(schema))  # A quoted value is always text.

    def _list(self, items: list[yaml.Node], schema: Schema, depth: int) -> list[Any]:
        if "array" not in _kinds(schema):
            raise DecodeError("expected one value, not a list", "quote text that starts with [ or -")
        inner = _inner(schema, "items")
        return [self.convert(item, inner, depth + 1) for item in items]

    def _mapping(self, pairs: list[tuple[yaml.Node, yaml.Node]], schema: Schema, depth: int) -> dict[str, Any]:
        if "object" not in _kinds(schema) or not all(isinstance(name, yaml.ScalarNode) for name, _ in pairs):
            raise DecodeError("YAML reads this as a mapping", 'quote text that holds a colon or braces, as "User:"')
        inner = _inner(schema, "additionalProperties")
        mapping = {name.value: self.convert(item, inner, depth + 1) for name, item in pairs}
        if len(mapping) < len(pairs):
            raise DecodeError("an inner key is repeated")
        return mapping


def _scalar(text: str, kinds: set[str]) -> Any:
    """Convert unquoted text to a number, a boolean or null if `kinds` allows it, and otherwise leave it as text."""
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
        fix = "write it with a decimal point" if "number" in kinds else "write one whole number, or a list as [1, 2]"
        raise DecodeError(f"{text} has a comma", fix)
    if anything and text in _NULLS:
        return None
    return text
