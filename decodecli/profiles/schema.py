"""Writing the JSON Schema of profile files, and writing settings as a profile file."""

from typing import Any

import yaml

from decodecli.profiles import catalog


def json_schema() -> catalog.Schema:
    names = list(catalog.all_strategies())
    spellings = list(dict.fromkeys([*names, *(name.replace("_", "-") for name in names)]))
    properties: dict[str, Any] = {"strategy": {"enum": [*spellings, None], "description": "The decoding strategy."}}
    properties |= {key: _property(catalog.key_schema(key)) for key in catalog.owners()}
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "decode profile",
        "type": "object",
        "properties": properties,
        "additionalProperties": False,
        "anyOf": [{"required": ["strategy"]}, {"required": ["extends"]}],
    }


def _property(declared: catalog.Schema) -> catalog.Schema:
    """The values that a file may give a key: its declared types, a single item in place of a list, or null."""
    null = {"type": "null"}
    annotations = ("title", "description", "default", "files", "model", "per_prompt")
    limits = {word: value for word, value in declared.items() if word not in annotations}
    variants = [variant for variant in limits.get("anyOf", [limits]) if variant != null]
    lone_items = [variant["items"] for variant in variants if "items" in variant]
    return {
        "description": declared["description"],
        "default": declared.get("default"),
        "anyOf": [*variants, *lone_items, null],
    }


class _Dumper(yaml.SafeDumper):
    def represent_str(self, data: str) -> yaml.ScalarNode:
        # Unquoted values may be read back as numbers or lists, so any text but a single word is quoted.
        return self.represent_scalar("tag:yaml.org,2002:str", data, style=None if data.isidentifier() else '"')

    def represent_list(self, data: Any) -> yaml.SequenceNode:
        return self.represent_sequence("tag:yaml.org,2002:seq", data, flow_style=True)

    def ignore_aliases(self, data: Any) -> bool:
        return True


_Dumper.add_representer(str, _Dumper.represent_str)
_Dumper.add_representer(list, _Dumper.represent_list)


def to_yaml(settings: dict[str, Any]) -> str:
    """A profile file that reads back as `settings`."""
    return yaml.dump(settings, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=1 << 20)
