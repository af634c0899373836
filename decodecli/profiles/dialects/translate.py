"""What importing and exporting share, whichever the engine."""

import json
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, Literal

from decodecli.decoding.stage import Stage
from decodecli.decoding.strategy import Strategy
from decodecli.errors import DecodeError
from decodecli.files.rows import parse_json
from decodecli.files.text import read_small_file
from decodecli.profiles import catalog, files, values
from decodecli.profiles.dialects import llama_cpp, ollama, openai, textgen, transformers, vllm
from decodecli.profiles.dialects.conversion import Conversion
from decodecli.profiles.profile import Profile, build, build_strategy, validate

Dialect = Literal["transformers", "llama.cpp", "vllm", "textgen"]  # whose settings can be imported
Target = Literal[Dialect, "openai", "ollama"]

_READERS: dict[Dialect, Callable[[Conversion], None]] = {
    "transformers": transformers.to_profile,
    "llama.cpp": llama_cpp.to_profile,
    "vllm": vllm.to_profile,
    "textgen": textgen.to_profile,
}
_WRITERS: dict[Target, Callable[[Conversion, Profile], None]] = {
    "transformers": transformers.from_profile,
    "llama.cpp": llama_cpp.from_profile,
    "vllm": vllm.from_profile,
    "textgen": textgen.from_profile,
    "openai": openai.from_profile,
    "ollama": ollama.from_profile,
}
# Where an engine's stage is not quite ours, which is said in both directions.
_DIFFERENCES: dict[Target, Callable[[Profile], Iterable[str]]] = {
    "transformers": transformers.differences,
    "llama.cpp": llama_cpp.differences,
    "textgen": textgen.differences,
}
# What an engine can do, but not through the file that we write.
_SET_ELSEWHERE: dict[Target, dict[str, str]] = {
    "transformers": {
        "negative_prompt": "there it is generate's argument negative_prompt_ids",
        "system": "there it is a message for apply_chat_template",
        "tools": "there it is an argument of apply_chat_template",
        "chat_template_kwargs": "there these are arguments of apply_chat_template",
        "src_lang": "there it is an argument of the tokenizer",
        "tgt_lang": "there it is forced_bos_token_id, which takes the id of the language's token",
        "skip_special_tokens": "there it is an argument of tokenizer.decode",
    },
    "llama.cpp": {"skip_special_tokens": "there it is the server's flag --special"},
    "textgen": {"skip_special_tokens": "there it is a setting outside the preset"},
}
_SPECULATION = ("draft_model", "num_draft_tokens", "prompt_lookup_num_tokens")
_CAN_REMOVE_THE_LIKELIEST = {"typical_p", "xtc_probability"}


def read(path: Path) -> dict[str, Any]:
    """JSON or YAML, whatever the ending."""
    text = read_small_file(path, files.MAX_BYTES)
    try:
        found = parse_json(text) if path.suffix == ".json" else _parse_either(text, str(path))
    except ValueError as error:
        raise DecodeError(f"{path} is not valid: {error}") from None
    if not isinstance(found, dict):
        raise DecodeError(f'{path} should hold settings by name, such as {{"top_k": 40}}', "for the defaults, use {}")
    return found


def _parse_either(text: str, shown: str) -> Any:
    try:
        return parse_json(text)
    except ValueError:
        node = files.parse(text, shown)
    return None if node is None else values.untyped(node)


def to_profile(given: Mapping[str, Any], source: Dialect, origin: str) -> Conversion:
    """The result is a checked profile, less the keys that change nothing."""
    ledger = Conversion(given, origin)
    _READERS[source](ledger)
    ledger.close("no profile key does this")
    profile = _build(ledger.result, origin)

    ledger.result = profile.changed | {"max_new_tokens": profile.common.max_new_tokens}
    ordered = [stage for stage in profile.active_stages if stage.key in profile.common.order]
    if not profile.strategy.samples and len(ordered) < 2:
        ledger.result.pop("order", None)
    if profile.common.seed is not None:
        ledger.note("the same seed gives other draws here")
    _note_differences(ledger, profile, source)
    return ledger


def _build(stated: Mapping[str, Any], origin: str) -> Profile:
    # `files.setting` would read a grammar that looks like a file's name, and another engine's grammar is only text.
    settings = {
        key: files.Setting(values.from_python(key, value), origin) for key, value in stated.items() if value is not None
    }
    stages = [validate(stage, settings) for stage in catalog.all_stages()]
    if _is_greedy(stated, stages):
        settings["strategy"] = files.Setting("greedy", origin)
    idle = _idle_keys(build_strategy(origin, settings), stages)
    return build(origin, {key: setting for key, setting in settings.items() if key not in idle})


def _is_greedy(stated: Mapping[str, Any], stages: list[Stage]) -> bool:
    """Whether it samples at a temperature of 0, with no filter that could change the winner."""
    if stated["strategy"] != "sample" or stated.get("temperature") != 0:
        return False
    active = {stage.key: stage for stage in stages if stage.active}
    order = [key for key in stated.get("order", ()) if key in active]
    is_filter = [active[key].sampling for key in order]
    penalties_come_first = is_filter == sorted(is_filter)
    return penalties_come_first and not _CAN_REMOVE_THE_LIKELIEST & set(order)


def _idle_keys(strategy: Strategy, stages: list[Stage]) -> set[str]:
    """The keys of stages that are off, or that the strategy does not run. A profile would refuse them."""
    declared = {key for stage in stages for key in type(stage).model_fields}
    running = [stage for stage in stages if stage.active and strategy.takes(type(stage))]
    return declared - {key for part in (strategy, *running) for key in type(part).model_fields}


def from_profile(profile: Profile, target: Target) -> Conversion:
    ledger = Conversion(profile.changed, profile.name)
    _WRITERS[target](ledger, profile)
    if profile.common.seed is not None and profile.strategy.samples:
        ledger.note("a seed does not give the same draws there")
    if "chat" in ledger.unread:
        ledger.note(f"chat is {str(profile.common.chat).lower()}; build the prompt that way there")
    if profile.about.template is not None:
        ledger.note("the template is not applied there; build each prompt with it yourself")
    _note_differences(ledger, profile, target)
    if drafting := [key for key in _SPECULATION if key in ledger.unread]:
        ledger.note(f"{', '.join(drafting)}: drafts change no output, and are left out; set them up there")
    ledger.drop(["order", "seed", "chat", *_SPECULATION])
    for key, place in _SET_ELSEWHERE.get(target, {}).items():
        if key in ledger.unread:
            ledger.lose(key, place)
    ledger.close("it has no such setting")
    return ledger


def _note_differences(ledger: Conversion, profile: Profile, engine: Target) -> None:
    if engine in _DIFFERENCES:
        ledger.notes += _DIFFERENCES[engine](profile)


def render(settings: Mapping[str, Any], target: Target) -> str:
    if target == "textgen":
        return textgen.render(settings)
    if target == "ollama":
        return ollama.render(settings)
    return json.dumps(settings, indent=2) + "\n"
