"""Changing one setting. Which keys there are, and how each moves, comes from the profile declarations."""

import json
from collections.abc import Sequence
from typing import Any

from decodecli import DecodeError, Output
from decodecli.profiles import catalog, files
from decodecli.profiles.common import About, Common
from decodecli.profiles.profile import Profile
from decodecli.profiles.resolve import from_assignments, resolve

Settings = dict[str, Any]

_FIRST_KEYS = ("temperature", "top_k", "top_p", "min_p", "seed", "max_new_tokens", "repetition_penalty")
_STRIDES = {"max_new_tokens": 16}


def in_effect(profile: Profile) -> Settings:
    return profile.changed | {"max_new_tokens": profile.common.max_new_tokens}


def checked(settings: Settings) -> Profile:
    try:
        return resolve(settings)[0]
    except DecodeError as error:
        raise DecodeError(str(error).removeprefix("profile: ")) from None


def settings_of(output: Output) -> Settings:
    settings = in_effect(checked(output.settings))
    last = output.prompt[-1] if isinstance(output.prompt, list) else {}
    if last.get("role") == "assistant" and "prefix" in settings:  # The record's prefix starts with that message.
        settings["prefix"] = settings["prefix"].removeprefix(str(last.get("content"))) or None
    return settings


def keys_of(profile: Profile) -> list[str]:
    """Those that its strategy takes, the most used first."""
    strategy = profile.strategy
    taken = catalog.keys_taken(strategy) - About.model_fields.keys()
    ordered = ["strategy", *strategy.required, *type(strategy).model_fields, *_FIRST_KEYS, *sorted(taken)]
    return [key for key in dict.fromkeys(ordered) if key in taken]


def help_for(key: str, profile: Profile) -> str:
    if key == "strategy":
        summary = (type(profile.strategy).__doc__ or "").strip().partition("\n")[0]
        return f"{summary} One of {', '.join(catalog.all_strategies())}."
    return str(_schema(key, profile).get("description", ""))


def as_typed(value: Any) -> str:
    """Text that `read` turns back into the value."""
    if value is None:
        return ""
    is_a_word = isinstance(value, str) and value.isidentifier() and value.lower() not in ("null", "true", "false")
    return value if is_a_word else json.dumps(value, ensure_ascii=False)


def read(key: str, text: str) -> Any:
    """As `--set` reads it. Nothing at all resets the key."""
    return from_assignments([(key, text)], "profile")[key].value if text else None


def nudged(key: str, profile: Profile, direction: int) -> Any:
    """The value one notch up or down."""
    value = profile.settings[key]
    schema = _schema(key, profile)
    variants = schema.get("anyOf", [schema])
    if choices := list(catalog.all_strategies()) if key == "strategy" else _choices(variants):
        return choices[(choices.index(value) + direction) % len(choices)]
    for variant in variants:
        if variant.get("type") == "integer":
            return variant.get("minimum", 0) if value is None else value + direction * _STRIDES.get(key, 1)
        if variant.get("type") == "number":
            most = variant.get("maximum", variant.get("exclusiveMaximum"))
            return round((value or 0) + direction * (0.05 if most == 1 else 0.1), 10)
    raise DecodeError(f"{key} has no next value", "Enter lets you type one")


def under_strategy(settings: Settings, name: str, earlier: Settings | None) -> Settings:
    """The keys that mean the same there are kept. The others are as `earlier` under it, or else as shipped."""
    name = name.replace("-", "_")
    if name not in catalog.all_strategies():
        checked({"strategy": name})  # It raises, with advice.
    if earlier is None and name in files.shipped_names():
        earlier = in_effect(resolve(files.SHIPPED / f"{name}.yaml")[0])
    old = checked(settings).strategy
    new = catalog.all_strategies()[name]()
    stages = [stage for stage in catalog.all_stages() if old.takes(stage) and new.takes(stage)]
    shared = {*Common.model_fields, *(key for stage in stages for key in stage.model_fields)}
    shared -= {"num_return_sequences", "order", *old.required, *new.required}
    own = {key: value for key, value in (earlier or {}).items() if key not in shared}
    return own | {key: value for key, value in settings.items() if key in shared} | {"strategy": name}


def _schema(key: str, profile: Profile) -> catalog.Schema:
    """A strategy may give a key, such as `top_k`, a meaning of its own."""
    return catalog.properties(type(profile.strategy)).get(key) or catalog.key_schema(key)


def _choices(variants: Sequence[catalog.Schema]) -> list[Any]:
    choices: list[Any] = []
    for variant in variants:
        if variant.get("type") == "boolean":
            choices += [False, True]
        choices += [variant["const"]] if "const" in variant else variant.get("enum", [])
    if choices and {"type": "null"} in variants:
        choices.append(None)
    return choices
