"""What importing and exporting share, whichever the engine."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import yaml

from decodecli.errors import DecodeError
from decodecli.files.rows import parse_json
from decodecli.files.text import read_small_file
from decodecli.profiles import catalog, files, values
from decodecli.profiles.dialects import llama_cpp, textgen, transformers, vllm
from decodecli.profiles.dialects.ledger import Ledger
from decodecli.profiles.profile import Profile, build, build_strategy, validate

Dialect = Literal["transformers", "llama.cpp", "vllm", "textgen"]

_ENGINES = {"transformers": transformers, "llama.cpp": llama_cpp, "vllm": vllm, "textgen": textgen}
_REMOVE_THE_LIKELIEST = ("typical_p", "xtc_probability")


def read(path: Path) -> dict[str, Any]:
    """JSON or YAML, whatever the ending."""
    text = read_small_file(path, files.MAX_BYTES)
    try:
        found = parse_json(text) if path.suffix == ".json" else _parse_either(text, str(path))
    except ValueError as error:
        raise DecodeError(f"{path} is not valid: {error}") from None
    if not isinstance(found, dict):
        raise DecodeError(f'{path} should hold settings by name, such as {{"top_k": 40}}; for the defaults, use {{}}')
    return found


def _parse_either(text: str, shown: str) -> Any:
    try:
        return parse_json(text)
    except ValueError:
        node = files.parse(text, shown)
    return node and values.untyped(node)


def to_profile(given: Mapping[str, Any], dialect: Dialect, origin: str) -> Ledger:
    """The result is a checked profile, less the keys that change nothing."""
    ledger = Ledger(given, origin)
    _ENGINES[dialect].to_profile(ledger)
    ledger.close("no profile key does this")
    stated = {key: values.from_python(key, value) for key, value in ledger.result.items() if value is not None}
    # Not `files.setting`: another engine's grammar is its text, never the name of a file for us to read.
    settings = {key: files.Setting(value, origin) for key, value in stated.items()}
    stages = [validate(stage, settings) for stage in catalog.all_stages()]
    order = [stage.key for stage in stages if stage.active and stage.key in stated.get("order", ())]
    if (
        stated["strategy"] == "sample"
        and stated.get("temperature") == 0
        and not set(order) & set(_REMOVE_THE_LIKELIEST)
    ):
        settings["strategy"] = files.Setting("greedy", origin)

    strategy = build_strategy(origin, settings)
    used = [stage for stage in stages if stage.active and strategy.takes(type(stage))]
    idle = {key for stage in stages for key in type(stage).model_fields} - type(strategy).model_fields.keys()
    idle -= {key for stage in used for key in type(stage).model_fields}
    profile = build(origin, {key: setting for key, setting in settings.items() if key not in idle})
    ledger.result = profile.changed | {"max_new_tokens": profile.common.max_new_tokens}
    if not strategy.samples and len(order) < 2:
        ledger.result.pop("order", None)
    if profile.common.seed is not None:
        ledger.notes.append("the same seed gives other draws here")
    return ledger


def from_profile(profile: Profile, dialect: Dialect) -> Ledger:
    ledger = Ledger(profile.changed, profile.name)
    order = [stage.key for stage in profile.active_stages]
    _ENGINES[dialect].from_profile(ledger, order)
    if profile.common.seed is not None and profile.strategy.samples:
        ledger.notes.append("a seed does not give the same draws there")
    if profile.common.chat != "auto":
        ledger.notes.append(f"chat is {str(profile.common.chat).lower()}; build the prompt that way there")
    ledger.drop(["order", "seed", "chat"])
    ledger.close("it has no such setting")
    return ledger


def render(settings: Mapping[str, Any], dialect: Dialect) -> str:
    if dialect == "textgen":
        return yaml.safe_dump(dict(settings), sort_keys=False)
    return json.dumps(settings, indent=2) + "\n"
