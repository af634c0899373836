"""Importing and exporting profiles: the table of engines, and the steps that all of them share."""

import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

from decodecli.decoding.selection import Selection
from decodecli.decoding.stage import Stage
from decodecli.decoding.strategy import Ranker
from decodecli.errors import DecodeError
from decodecli.files.rows import parse_json
from decodecli.profiles import catalog, files, values
from decodecli.profiles.common import About, Common
from decodecli.profiles.dialects import idle, llama_cpp, modelfile, ollama, openai, request, textgen, transformers, vllm
from decodecli.profiles.dialects.conversion import Conversion
from decodecli.profiles.profile import Profile, build, build_strategy, stage_keys, validate

Dialect = Literal["transformers", "llama.cpp", "vllm", "textgen", "openai", "ollama"]


class _Engine(NamedTuple):
    name: str
    from_profile: Callable[[Conversion, Profile], None]
    to_profile: Callable[[Conversion], None]
    # Notes on stages that the engine implements a little differently. Both import and export show them.
    differences: Callable[[Profile], Iterable[str]] = lambda profile: ()
    render: Callable[[Mapping[str, Any]], str] = lambda settings: json.dumps(settings, indent=2) + "\n"


_ENGINES: dict[Dialect, _Engine] = {
    "transformers": _Engine(
        "transformers", transformers.from_profile, transformers.to_profile, transformers.differences
    ),
    "llama.cpp": _Engine("llama.cpp", llama_cpp.from_profile, llama_cpp.to_profile, llama_cpp.differences),
    "vllm": _Engine("vLLM", vllm.from_profile, vllm.to_profile),
    "textgen": _Engine("textgen", textgen.from_profile, textgen.to_profile, textgen.differences, textgen.render),
    "openai": _Engine("OpenAI", openai.from_profile, openai.to_profile),
    "ollama": _Engine("Ollama", ollama.from_profile, ollama.to_profile, render=modelfile.render),
}
_OLLAMA_REQUEST = _Engine("Ollama", ollama.request_from_profile, ollama.to_profile)
# These write a request without its model and its prompt. The other engines' exports do that as they are.
_WRITE_FIELDS = {"openai": openai.write_fields, "ollama": ollama.write_fields, "llama.cpp": llama_cpp.write_fields}
# The keys that a client applies itself, by building each prompt and by making one request for each sample.
_APPLIED_BY_CLIENT = ("chat", "system", "tools", "chat_template_kwargs", "prefix", "seed", "num_return_sequences")
_SPECULATION = ("draft_model", "num_draft_tokens", "prompt_lookup_num_tokens")
_CAN_REMOVE_TOP_TOKEN = {"typical_p", "xtc_probability"}


def read(path: Path, source: Dialect) -> dict[str, Any]:
    """Read another engine's settings. A file that does not end in .json may hold JSON or YAML."""
    text = files.read_text(path)
    if source == "ollama" and modelfile.is_modelfile(text):
        return modelfile.parse(text, str(path))
    try:
        found = parse_json(text)
    except ValueError as error:
        if path.suffix == ".json":
            raise DecodeError(f"{path} is not valid: {error}") from None
        found = values.read_untyped(text, str(path))
    if not isinstance(found, dict):
        raise DecodeError(f'{path} should hold settings by name, such as {{"top_k": 40}}', "for the defaults, use {}")
    return found


def to_profile(given: Mapping[str, Any], source: Dialect, origin: str) -> Conversion:
    """Import settings. The conversion's result is a valid profile, without the keys that change nothing."""
    engine = _ENGINES[source]
    conversion = Conversion(given, origin, engine.name)
    engine.to_profile(conversion)
    # Most engines have a server that takes OpenAI's fields too.
    request.read_response_format(conversion)
    conversion.drop(idle.DELIVERY)
    idle.drop(conversion)
    for key in filter(request.may_set, list(conversion.pending)):
        conversion.lose(key, f"an import from {engine.name} does not read it; add it to the profile yourself")
    conversion.lose_rest("no profile key does this")
    profile = _build(conversion.result, origin)
    for key, field in conversion.fields.items():
        value = conversion.result.get(key)
        if value and key not in profile.given and not idle.is_off(key, value):
            conversion.note(f"{field} has no effect beside the other settings, so it is left out")

    conversion.result = profile.effective_settings
    ordered = [stage for stage in profile.active_stages if stage.key in profile.common.order]
    if not profile.strategy.samples and len(ordered) < 2:
        conversion.result.pop("order", None)
    if profile.common.seed is not None:
        conversion.note(f"the same seed gives different samples in decode and in {engine.name}")
    conversion.notes += engine.differences(profile)
    return conversion


def _build(stated: Mapping[str, Any], origin: str) -> Profile:
    # Another engine's grammar is always text, so this avoids `files.setting`, which could take it for a file's name.
    settings = {
        key: files.Setting(values.from_python(key, value), origin) for key, value in stated.items() if value is not None
    }
    stages = [validate(stage, settings) for stage in catalog.all_stages()]
    if _is_greedy(stated, stages, stage_keys(validate(Common, settings).order)):
        settings["strategy"] = files.Setting("greedy", origin)
    # A profile would refuse the keys of stages that are off, or that the strategy does not run.
    strategy = build_strategy(origin, settings)
    running = [stage for stage in stages if stage.active and strategy.takes(type(stage))]
    unused = {key for stage in stages for key in type(stage).model_fields}
    unused -= {key for part in (strategy, *running) for key in type(part).model_fields}
    return build(origin, {key: setting for key, setting in settings.items() if key not in unused})


def _is_greedy(stated: Mapping[str, Any], stages: list[Stage], listed: list[str]) -> bool:
    """Whether the settings sample at a temperature of 0, with no filter that could change the top token."""
    if stated["strategy"] != "sample" or stated.get("temperature") != 0:
        return False
    active = {stage.key: stage for stage in stages if stage.active}
    order = [key for key in listed if key in active]
    is_filter = [active[key].sampling for key in order]
    penalties_come_first = is_filter == sorted(is_filter)
    return penalties_come_first and not _CAN_REMOVE_TOP_TOKEN & set(order)


def from_profile(profile: Profile, target: Dialect, *, as_request: bool = False) -> Conversion:
    """Export a profile. Ollama has two formats, and `as_request` chooses its request in place of a Modelfile."""
    return _export(profile, _engine(target, as_request), profile.changed)


def to_request_fields(profile: Profile, target: Dialect) -> Conversion:
    """The fields for one sample from the engine's server, without the model, the prompt and the seed."""
    if isinstance(profile.strategy, Ranker):
        cause = f"{profile.strategy.key} needs the probability of each choice's tokens, which a server does not give"
        fixes = "use the model's own folder or GGUF file", "use greedy with choices, which gives no probabilities"
        raise DecodeError(cause, *fixes, key="strategy")
    defaults = {key: Common.model_fields[key].default for key in _APPLIED_BY_CLIENT}
    common = profile.common.model_copy(update=defaults)
    sampling = replace(profile, about=validate(About, {}), common=common, selection=validate(Selection, {}))
    settings = {key: value for key, value in sampling.changed.items() if key not in ("thinking_tags", "think_first")}
    engine = _ENGINES[target]
    conversion = _export(
        sampling, engine._replace(from_profile=_WRITE_FIELDS.get(target, engine.from_profile)), settings
    )
    if profile.think_first and settings.keys() & {"stop_strings", *request.CONSTRAINTS.values()}:
        conversion.lose("think_first", "the server decides whether stops and constraints act inside a thought")
    return conversion


def _export(profile: Profile, engine: _Engine, settings: Mapping[str, Any]) -> Conversion:
    conversion = Conversion(settings, profile.name, engine.name)
    engine.from_profile(conversion, profile)
    if profile.common.seed is not None and profile.strategy.samples:
        conversion.note(f"the same seed gives different samples in decode and in {engine.name}")
    if "chat" in conversion.pending:
        conversion.note(f"chat is {str(profile.common.chat).lower()}; build the prompt that way in {engine.name}")
    if profile.about.template is not None:
        conversion.note(f"{engine.name} does not apply the template; build each prompt with it yourself")
    conversion.notes += engine.differences(profile)
    if drafting := ", ".join(key for key in _SPECULATION if key in conversion.pending):
        conversion.note(f"{drafting}: drafts change no output, and are left out; set them up in {engine.name}")
    conversion.drop(["order", "seed", "chat", *_SPECULATION])
    conversion.lose_rest(f"{engine.name} has no such setting")
    return conversion


def render(settings: Mapping[str, Any], target: Dialect, *, as_request: bool = False) -> str:
    return _engine(target, as_request).render(settings)


def _engine(target: Dialect, as_request: bool) -> _Engine:
    return _OLLAMA_REQUEST if as_request and target == "ollama" else _ENGINES[target]
