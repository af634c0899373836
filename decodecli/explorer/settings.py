"""Reads and changes a branch's settings. The keys, and the values that each can take, come from their declarations."""

import json
import math
import secrets
from collections.abc import Sequence
from typing import Any

from decodecli import DecodeError, Output
from decodecli.errors import as_flag
from decodecli.profiles import catalog, files
from decodecli.profiles.common import About, Common
from decodecli.profiles.profile import Profile
from decodecli.profiles.resolve import from_assignments, resolve

Settings = dict[str, Any]

_FILTERS = ("temperature", "top_p", "top_k", "min_p")
_FIRST_KEYS = (*_FILTERS, "seed", "max_new_tokens", "repetition_penalty", "stop_strings", "system", "prefix")
_INCREMENTS = {"max_new_tokens": 16}


def to_profile(settings: Settings) -> Profile:
    return resolve(settings)[0]


def error_text(error: DecodeError) -> str:
    """The error as the screen shows it. Its place is left out, since that is always the current branch."""
    return error.describe(as_flag, with_place=False)


def recorded_settings(output: Output) -> Settings:
    settings = to_profile(output.settings).effective_settings
    last = output.prompt[-1] if isinstance(output.prompt, list) else {}
    if last.get("role") == "assistant" and "prefix" in settings:  # The record's prefix starts with that message.
        settings["prefix"] = settings["prefix"].removeprefix(str(last.get("content"))) or None
    return settings


def new_seed() -> int:
    return secrets.randbelow(10_000)  # A short seed is easy to remember and type.


def with_seed(settings: Settings, seed: int) -> Settings:
    """Give a sampling strategy a seed if it has none, so that it uses the same random numbers when settings change."""
    profile = to_profile(settings)
    needs_seed = profile.strategy.samples and profile.common.seed is None
    return profile.effective_settings | ({"seed": seed} if needs_seed else {})


def with_strategy(settings: Settings, name: str, earlier: Settings | None) -> Settings:
    """Switch strategy, keeping the keys that mean the same in both.

    The new strategy's other keys come from `earlier`, the settings that it last had, or else from its shipped profile.
    """
    name = name.replace("-", "_")
    if name not in catalog.all_strategies():
        to_profile({"strategy": name})  # This raises an error that suggests a known name.
    if earlier is None and name in files.shipped_names():
        earlier = resolve(files.SHIPPED / f"{name}.yaml")[0].effective_settings
    old = to_profile(settings).strategy
    new = catalog.all_strategies()[name]()
    stages = [stage for stage in catalog.all_stages() if old.takes(stage) and new.takes(stage)]
    shared = {*Common.model_fields, *(key for stage in stages for key in stage.model_fields)}
    shared -= {"num_return_sequences", "order", *old.required, *new.required}
    own = {key: value for key, value in (earlier or {}).items() if key not in shared}
    return own | {key: value for key, value in settings.items() if key in shared} | {"strategy": name}


def with_flags(spec: str, flags: files.Settings) -> tuple[Profile, list[str]]:
    """The profile as one of several `-p` would be, and the flags that it does not take."""
    flags = {key: flag for key, flag in flags.items() if key not in ("strategy", *About.model_fields)}
    unused: list[str] = []
    while True:
        try:
            return resolve([spec, spec], flags)[0], unused
        except DecodeError as error:
            if error.key not in flags or error.where[-1:] != (flags[error.key].origin,):
                raise
            unused.append(error.key)
            del flags[error.key]


def needs_sampling(key: str, profile: Profile) -> bool:
    """Whether the key is one that greedy decoding offers although it does not take it."""
    return profile.strategy.key == "greedy" and key in _FILTERS


def editable_keys(profile: Profile) -> list[str]:
    """The keys that the profile's strategy takes, with the most used ones first."""
    strategy = profile.strategy
    taken = catalog.keys_taken(strategy) - About.model_fields.keys()
    own = list(type(strategy).model_fields)
    ordered = ["strategy", *own[:2], *_FIRST_KEYS, *own, *sorted(taken)]
    return [key for key in dict.fromkeys(ordered) if key in taken or needs_sampling(key, profile)]


def matching_keys(text: str, keys: Sequence[str]) -> list[str]:
    """The keys that hold the text: an equal one, then those that start with it, then those with a word that does."""
    text = text.strip().lower().replace("-", "_").replace(" ", "_")
    found = [key for key in keys if text in key]
    return sorted(found, key=lambda key: (key != text, not key.startswith(text), f"_{text}" not in key))


def help_for(key: str, profile: Profile) -> str:
    if key == "strategy":
        summary = (type(profile.strategy).__doc__ or "").strip().partition("\n")[0]
        return f"{summary} Choose from {', '.join(catalog.all_strategies())}."
    return str(_schema(key, profile).get("description", ""))


def format_value(value: Any) -> str:
    """Text that `parse_value` turns back into the value."""
    if value is None:
        return ""
    is_a_word = isinstance(value, str) and value.isidentifier() and value.lower() not in ("null", "true", "false")
    return value if is_a_word else json.dumps(value, ensure_ascii=False)


def parse_value(key: str, text: str) -> Any:
    """Parse text as `--set` does. Empty text gives None, which resets the key."""
    return from_assignments([(key, text)], "profile")[key].value if text else None


def next_value(key: str, profile: Profile, direction: int) -> Any:
    """The key's value one increment up or down."""
    schema = _schema(key, profile)
    value = profile.settings.get(key, schema.get("default"))
    variants = schema.get("anyOf", [schema])
    choices = list(catalog.all_strategies()) if key == "strategy" else _choices(variants)
    if value in choices:
        return choices[(choices.index(value) + direction) % len(choices)]
    numeric = next((variant for variant in variants if variant.get("type") in ("integer", "number")), None)
    if numeric is None or not isinstance(value, int | float | None):
        raise DecodeError(f"{key} has no next value", "press Enter to type one", key=key)
    if numeric["type"] == "integer":
        turned = numeric.get("minimum", 0) if value is None else value + direction * _INCREMENTS.get(key, 1)
    else:
        is_a_share = numeric.get("maximum", numeric.get("exclusiveMaximum")) == 1
        turned = round((value or 0) + direction * (0.05 if is_a_share else 0.1), 10)
    turned = type(turned)(min(max(turned, numeric.get("minimum", -math.inf)), numeric.get("maximum", math.inf)))
    if turned == value and not needs_sampling(key, profile):
        raise DecodeError(f"{key} cannot go {'above' if direction > 0 else 'below'} {value}", key=key)
    return turned


def _schema(key: str, profile: Profile) -> catalog.Schema:
    """The strategy's own declaration comes first, since it may give a key such as `top_k` another meaning."""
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
