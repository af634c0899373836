"""Rewrites the key tables in docs/profiles.md from the declarations."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path

from decodecli.decoding.keys import Keys
from decodecli.decoding.selection import Selection
from decodecli.profiles import catalog
from decodecli.profiles.common import About, Common

PAGE = Path(__file__).parent.parent / "docs/profiles.md"
MARK = "<!-- The rest of this page is written by `make docs`. -->\n"

_BOUNDS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}
_KINDS = {"string": "text", "boolean": "true, false", "object": "mapping"}


def page() -> str:
    stages = catalog.all_stages()
    sections = [
        *_section("Keys of every profile", [About, Common, Selection]),
        *_section(
            "Penalties and constraints, for every strategy but `classify`", (one for one in stages if not one.sampling)
        ),
        *_section("Filters, for strategies that sample", (one for one in stages if one.sampling)),
    ]
    for name, strategy in catalog.all_strategies().items():
        sections += _section(f"Keys of `{name}`", [strategy])
    return PAGE.read_text("utf-8").partition(MARK)[0] + MARK + "\n".join(sections) + "\n"


def _section(title: str, declarations: Iterable[type[Keys]]) -> Iterator[str]:
    keys = {key: schema for one in declarations for key, schema in catalog.properties(one).items()}
    if keys:
        yield f"\n## {title}\n\n| Key | Values | Default | Meaning |\n|---|---|---|---|"
    for key, schema in keys.items():
        default = "unset" if schema["default"] is None else f"`{json.dumps(schema['default'])}`"
        yield f"| `{key}` | {_values(schema)} | {default} | {schema['description']} |"


def _values(schema: catalog.Schema) -> str:
    if "anyOf" in schema:
        return " or ".join(_values(variant) for variant in schema["anyOf"] if variant.get("type") != "null")
    if "enum" in schema or "const" in schema:
        return ", ".join(schema.get("enum") or [schema["const"]])
    if schema["type"] == "array":
        return f"list ({_values(schema['items'])})"
    bounds = ", ".join(f"{sign} {schema[word]:.10g}" for word, sign in _BOUNDS.items() if word in schema)
    return f"{_KINDS.get(schema['type'], schema['type'])} {bounds}".strip()


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
