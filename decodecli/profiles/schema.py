"""The declarations, written out for editors and for people."""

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
    """What a file may hold for a key: its declared types, a lone item for a list, or null to reset it."""
    null = {"type": "null"}
    annotations = ("title", "description", "default", "files", "model")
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
        # Our reader types plain scalars by key, so anything but a bare word must be quoted to stay text.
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
