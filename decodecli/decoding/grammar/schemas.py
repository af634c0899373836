"""Unwraps a JSON Schema from the API request or tool definition around it, and warns of keywords with no effect."""

from collections.abc import Iterator
from typing import Any

from decodecli.errors import DecodeError, first_line, suggest
from decodecli.files.rows import parse_json

Schema = dict[str, Any]

# The keys under which requests, response formats and tool definitions hold a schema, or a further envelope.
_ENVELOPE_KEYS = {
    *("response_format", "json_schema", "schema", "text", "format"),  # OpenAI, llama.cpp and Ollama
    *("tools", "functions", "function", "parameters"),  # OpenAI's tools
    *("output_config", "output_format", "input_schema", "inputSchema", "toolSpec"),  # Anthropic, MCP and Bedrock
    *("generationConfig", "responseSchema", "response_schema", "responseJsonSchema", "response_json_schema"),  # Gemini
    *("functionDeclarations", "function_declarations"),
    *("extra_body", "guided_json", "structured_outputs", "json"),  # vLLM
}
_ENVELOPE_TYPES = ("json_schema", "json_object", "function", "custom")

_HOLDS_ONE = {"items", "additionalItems", "additionalProperties", "contains", "propertyNames", "not", "if", "then"}
_HOLDS_ONE |= {"else", "unevaluatedItems", "unevaluatedProperties"}
_HOLDS_LIST = {"allOf", "anyOf", "oneOf", "prefixItems", "items"}
_HOLDS_NAMED = {"properties", "patternProperties", "dependentSchemas", "$defs", "definitions"}
_ANNOTATIONS = {
    *("$schema", "$id", "id", "$anchor", "$dynamicAnchor", "$comment", "$vocabulary", "$defs", "definitions"),
    *("title", "description", "default", "example", "examples", "deprecated", "readOnly", "writeOnly"),
    *("contentEncoding", "contentMediaType", "contentSchema", "discriminator", "propertyOrdering"),
}
_CONSTRAINTS = {
    *("type", "enum", "const", "$ref", "$dynamicRef", "pattern", "format", "minLength", "maxLength", "multipleOf"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "minItems", "maxItems", "uniqueItems"),
    *("minContains", "maxContains", "required", "minProperties", "maxProperties", "dependentRequired", "dependencies"),
    *(_HOLDS_ONE | _HOLDS_LIST | _HOLDS_NAMED) - _ANNOTATIONS,
}
# Without one of these, keywords such as `properties` let every value of another type pass.
_FIXES_THE_TYPE = {"type", "enum", "const", "$ref", "allOf", "anyOf", "oneOf"}
_IMPLIED_TYPES = {"properties": "object", "items": "array"}


def unwrapped(given: Schema | str) -> Schema | str:
    """The schema inside any envelopes, or `given` itself if it has none."""
    outermost = as_mapping(given)
    schema = outermost
    while (inner := _envelope_content(schema)) is not None:
        schema = inner
    unknown = _unknown_keys(schema)
    if unknown and not schema.keys() & _CONSTRAINTS:
        raise DecodeError(
            f"json_schema constrains nothing, since its keys ({', '.join(unknown):.80}) are not JSON Schema's",
            'give a schema such as {"type": "object", "properties": {"age": {"type": "integer"}}}',
        )
    return given if schema is outermost else schema


def as_mapping(given: Schema | str) -> Schema:
    if isinstance(given, dict):
        return given
    try:
        value = parse_json(given)
    except ValueError as error:
        raise DecodeError(f"json_schema is not valid JSON: {first_line(error)}") from None
    if isinstance(value, list) and len(value) == 1:  # A file of tools.
        [value] = value
    if not isinstance(value, dict):
        raise DecodeError(f"json_schema is not valid: it should be one JSON object, not {value!r:.40}")
    return value


def _envelope_content(mapping: Schema) -> Schema | None:
    """What an envelope holds, or None if `mapping` is not one."""
    if mapping.get("type", "function") not in _ENVELOPE_TYPES or mapping.keys() & {"properties", "$ref"}:
        return None
    keys = [key for key, value in mapping.items() if key in _ENVELOPE_KEYS and value and isinstance(value, dict | list)]
    if not keys:
        return {"type": "object"} if mapping.get("type") == "json_object" else None
    if len(keys) > 1:
        raise DecodeError(f"json_schema has both {keys[0]} and {keys[1]}", "give only the schema that you mean")
    [key] = keys
    others = {name: value for name, value in mapping.items() if name not in (key, "type", "tool_choice")}
    if stray := sorted(others.keys() & {*_CONSTRAINTS, "$defs", "definitions"}):
        raise DecodeError(f"json_schema has {stray[0]} beside {key}, where it has no effect", "move it into the schema")
    if isinstance(others.get("name"), dict):
        return None  # These are the properties of an object, and one happens to have an envelope's name.
    contents = mapping[key] if isinstance(mapping[key], list) else [mapping[key]]
    if not all(isinstance(one, dict) for one in contents):
        return None
    if len(contents) > 1:
        raise DecodeError(f"json_schema has {len(contents)} {key}", "keep one", "join their schemas with anyOf")
    return dict(contents[0])


def weaknesses(schema: Schema) -> Iterator[str]:
    """Notes on the parts of a valid schema that constrain less than they seem to."""
    for part in every_part(schema):
        for key in _unknown_keys(part):
            note = f"json_schema: {key:.60} is not a keyword, so it has no effect"
            yield "; ".join(filter(None, [note, suggest(key, sorted(_CONSTRAINTS))]))
    for part in _values(schema):
        for keyword, implied in _IMPLIED_TYPES.items():
            if keyword in part and not part.keys() & _FIXES_THE_TYPE:
                yield f'json_schema: {keyword} without a type lets any other value pass; add "type": "{implied}"'
    if schema and not schema.keys() & _CONSTRAINTS:
        yield "json_schema has only annotations, so any JSON fits it; add a type"


def _unknown_keys(schema: Schema) -> list[str]:
    return [key for key in schema if key not in _CONSTRAINTS | _ANNOTATIONS and not key.startswith("x-")]


def every_part(schema: Schema) -> Iterator[Schema]:
    """The schema, and every schema inside it."""
    yield schema
    for keyword, value in schema.items():
        for inner in subschemas(keyword, value):
            yield from every_part(inner)


def _values(schema: Schema) -> Iterator[Schema]:
    """The subschemas that describe a value on their own, and so need a type. Parts of an `allOf` do not."""
    yield schema
    for keyword in _IMPLIED_TYPES:
        for inner in subschemas(keyword, schema.get(keyword)):
            yield from _values(inner)


def subschemas(keyword: str, value: Any) -> list[Schema]:
    """The schemas in a keyword's value."""
    inner = []
    if keyword in _HOLDS_NAMED and isinstance(value, dict):
        inner = list(value.values())
    elif keyword in _HOLDS_LIST and isinstance(value, list):
        inner = value
    elif keyword in _HOLDS_ONE:
        inner = [value]
    return [one for one in inner if isinstance(one, dict)]
