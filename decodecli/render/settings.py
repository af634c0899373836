"""The settings that an output used, and those in which compared outputs differ, as they are typed after `--set`."""

import json
from collections.abc import Collection, Iterable, Mapping
from functools import cache, lru_cache
from typing import Any, NamedTuple, TypeVar

from decodecli.errors import DecodeError
from decodecli.profiles import catalog, files
from decodecli.profiles.common import Common
from decodecli.profiles.resolve import resolve
from decodecli.records.identity import model_label
from decodecli.records.output import Output, common_prefix_length
from decodecli.render import parts

K = TypeVar("K")
Settings = dict[str, Any]

_MAX_VALUE_LENGTH = 40
_CONTEXT = 12  # A long value keeps this many characters on each side of the part in which it differs.
_SHOWN_ELSEWHERE = ("model", "dtype", "template", "seed")  # Views give these lines of their own, if they are shared.
_OBVIOUS_IF_SHARED = ("strategy", "chat")
_UNSET: tuple[Any, ...] = (None, [], {})


class Description(NamedTuple):
    shared: str  # The settings that all the profiles have.
    own: dict[str, list[str]]  # For each profile, the lines under its name: what it does, and how it differs.


def used(output: Output) -> Settings:
    """The settings that had an effect, with the model and the template. The seed is a field of its own."""
    context = {"model": model_label(output.runtime), "dtype": output.runtime.get("dtype")}
    context["left_out"] = output.runtime.get("left_out")  # These are the settings that a server ran without.
    context["template"] = output.extra.get("template")
    return _resolved(output)[0] | {key: value for key, value in context.items() if value is not None}


def profile_identity(output: Output) -> str:
    """A key that is equal for all the outputs of one profile, although a prompt may set some keys for itself."""
    own_keys = catalog.per_prompt_keys(str(output.settings.get("strategy")))
    per_prompt = ("chat", "prefix", "tools", "chat_template_kwargs", *own_keys)
    return _shared_line(used(output), per_prompt, full=True)


def settings_line(output: Output, *, full: bool) -> str:
    return _shared_line(used(output), _SHOWN_ELSEWHERE, full=full)


def describe_profiles(outputs: Iterable[Output], *, full: bool) -> Description:
    firsts = {name: own[0] for name, own in parts.by_profile(outputs).items()}
    first = next(iter(firsts.values()))
    differing = _differing(firsts)
    hidden = {*_SHOWN_ELSEWHERE, *differing[first.profile], *(_OBVIOUS_IF_SHARED if len(firsts) > 1 else ())}
    lines = _own_lines(firsts, differing, full=full)
    own = {name: list(filter(None, [_purpose(output), lines[name]])) for name, output in firsts.items()}
    return Description(_shared_line(used(first), hidden, full=full), own)


def differences(outputs: Mapping[K, Output], *, full: bool) -> dict[K, str]:
    """For each output, its value of every setting in which the outputs differ, even where that is the default."""
    return _own_lines(outputs, _differing(outputs), full=full)


def _differing(outputs: Mapping[K, Output]) -> dict[K, Settings]:
    chosen = {name: used(output) for name, output in outputs.items()}
    seeds = {name: output.seed for name, output in outputs.items() if output.sample is not None}
    for name, seed in seeds.items() if len(set(seeds.values())) > 1 else ():
        chosen[name]["seed"] = seed
    every = {name: _resolved(output)[1] | chosen[name] for name, output in outputs.items()}
    keys = dict.fromkeys(key for own in chosen.values() for key in own)
    varying = [key for key in keys if len({_as_typed(own.get(key)) for own in every.values()}) > 1]
    return {
        name: {key: value for key, value in chosen[name].items() if key in varying}
        | {key: every[name][key] for key in varying if every[name].get(key) not in _UNSET}
        for name in outputs
    }


def _own_lines(outputs: Mapping[K, Output], differing: Mapping[K, Settings], *, full: bool) -> dict[K, str]:
    values: dict[str, set[str]] = {}
    for own in differing.values():
        for key, value in own.items():
            values.setdefault(key, set()).add(_as_typed(value))
    shown = {key: {text: text for text in texts} if full else _abridged(texts) for key, texts in values.items()}
    names = {name: output.profile.split(",") for name, output in outputs.items()}
    # A strategy beside only some of the names would suggest that the other profiles have none.
    are_strategies = all(own.get("strategy") == names[name][0] for name, own in differing.items())
    return {
        name: " ".join(
            f"{key}={shown[key][_as_typed(value)]}"
            for key, value in own.items()
            if not (key == "strategy" and are_strategies)
            and not (key == "model" and f"model={value}" in names[name][1:])
        )
        for name, own in differing.items()
    }


def _abridged(texts: Collection[str]) -> dict[str, str]:
    """Shorten the different values of one key. Only a start or an end that all of them have is left out."""
    if len(texts) == 1:
        return {text: parts.shorten(text, _MAX_VALUE_LENGTH) for text in texts}
    start = common_prefix_length(min(texts), max(texts))  # The first and the last in order share the least.
    tails = [text[start:][::-1] for text in texts]
    end = common_prefix_length(min(tails), max(tails))
    start, end = (shared - _CONTEXT if shared > 2 * _CONTEXT else 0 for shared in (start, end))
    return {text: "…" * bool(start) + text[start : len(text) - end] + "…" * bool(end) for text in texts}


def _shared_line(settings: Settings, hidden: Collection[str], *, full: bool) -> str:
    texts = {key: _as_typed(value) for key, value in settings.items() if key not in hidden}
    return " ".join(f"{key}={text if full else parts.shorten(text, _MAX_VALUE_LENGTH)}" for key, text in texts.items())


def _as_typed(value: Any) -> str:
    return value if isinstance(value, str) and value.isidentifier() else json.dumps(value, ensure_ascii=False)


def _resolved(output: Output) -> tuple[Settings, Settings]:
    """The record's settings that had an effect, and all of them."""
    effective, every = _resolve(json.dumps(output.settings | {"seed": None}))
    if "perplexity" in output.extra:  # A scored text is given whole, so no length limit applies to it.
        effective = {key: value for key, value in effective.items() if key != "max_new_tokens"}
    return effective, every


@lru_cache(maxsize=1024)  # The explorer asks at every frame, and a CSV file for every row.
def _resolve(as_json: str) -> tuple[Settings, Settings]:
    settings = json.loads(as_json)
    try:
        [profile] = resolve(settings)
    except DecodeError:  # A saved record may need a plug-in or an extra that is not installed here.
        defaults = {key: catalog.key_schema(key).get("default") for key in catalog.known_keys()}
        return {key: value for key, value in settings.items() if value != defaults.get(key)}, settings
    return profile.effective_settings, profile.settings


def _purpose(output: Output) -> str | None:
    """A shipped profile's description, if the settings still choose tokens as that profile does. Records hold none."""
    description, method = _shipped(output.profile)
    return description if method == _method(_resolved(output)[0]) else None


@cache
def _shipped(name: str) -> tuple[str | None, Settings]:
    if name not in files.shipped_names():
        return None, {}
    [shipped] = resolve(files.SHIPPED / f"{name}.yaml")
    return shipped.about.description, _method(shipped.changed)


def _method(settings: Settings) -> Settings:
    inputs = {*Common.model_fields, *(["choices"] if settings.get("strategy") == "classify" else [])}
    return {key: value for key, value in settings.items() if key not in inputs}
