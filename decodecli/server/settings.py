"""A request's fields as a profile. Nothing here reads a file or names a model."""

import hashlib
import json
import re
from typing import Any

from decodecli import DecodeError
from decodecli.errors import suggest
from decodecli.profiles import catalog, values
from decodecli.profiles.common import About
from decodecli.profiles.files import Setting, Settings
from decodecli.profiles.profile import Profile, build_strategy
from decodecli.profiles.resolve import resolve
from decodecli.server import limits
from decodecli.server.bodies import Body, ChatBody, CompletionBody
from decodecli.server.limits import Refusal
from decodecli.server.menu import Menu, names_a_model
from decodecli.study.collection import per_prompt_settings

_ORIGIN = "the request"
_COMPLETION_TOKENS = 16  # OpenAI's default.
# OpenAI's fields that we do not support, with any values at which they ask for nothing.
_UNSUPPORTED: dict[str, list[Any]] = {
    **{name: [] for name in ("audio", "moderation", "prediction", "prompt_cache_options", "prompt_cache_retention")},
    **{name: [] for name in ("reasoning_effort", "verbosity", "web_search_options")},
    "suffix": [""],
    "functions": [[]],
    "function_call": ["none"],
    "modalities": [["text"]],
    "parallel_tool_calls": [False, True],
    "service_tier": ["auto", "default"],
    "store": [False],
}


def profile_for(body: Body, menu: Menu) -> Profile:
    base = menu.find(body.model)
    keys = _other_keys(body)
    for field, key, value in _renamed(body, base):
        if keys.setdefault(key, value) != value:
            raise Refusal(f"{field} and another field both set {key}; remove one", field)
    if base is None:
        strategy = "greedy" if keys.get("temperature") == 0 else "sample"
        [base] = resolve({"strategy": strategy})
        keys.setdefault("max_new_tokens", limits.MOST_NEW_TOKENS if isinstance(body, ChatBody) else _COMPLETION_TOKENS)
    flags = {key: Setting(values.from_python(key, value), _ORIGIN) for key, value in keys.items()}
    flags["chat"] = Setting(isinstance(body, ChatBody), _ORIGIN)
    try:
        [profile] = resolve(base, _usable(flags, base))
    except DecodeError as error:
        message = str(error).removeprefix(f"{_ORIGIN}: ")
        raise Refusal(message, next((key for key in keys if key in re.findall(r"\w+", message)), None)) from None
    _check_size(profile, base)
    [named] = resolve(profile, {"name": Setting(_name(profile, base), _ORIGIN)})
    return named


def _other_keys(body: Body) -> dict[str, Any]:
    keys = {}
    for name, value in (body.model_extra or {}).items():
        if name in _UNSUPPORTED:
            if value not in _UNSUPPORTED[name]:
                raise Refusal(f"{name} is not supported", name, code="unsupported_parameter")
        elif name not in catalog.known_keys():
            advice = suggest(name, [*type(body).model_fields, *catalog.known_keys()])
            raise Refusal(f"unknown field {name!r:.60}{advice and '; '}{advice}", name, code="unknown_parameter")
        else:
            _check_allowed(name, value)
            keys[name] = value
    choice = getattr(body, "tool_choice", None)
    if (keys.get("tools") and choice != "none") or choice not in (None, "none", "auto"):
        cure = 'with tool_choice "none" they go to the chat template, and calls come back as text'
        raise Refusal(f"tools are not called here; {cure}", "tools", code="unsupported_parameter")
    if keys.get("top_k") == -1:  # That is how vLLM's clients turn it off.
        keys["top_k"] = 0
    return keys


def _check_allowed(key: str, value: Any) -> None:
    if key in About.model_fields or key == "chat" or names_a_model(key):
        raise Refusal(f"{key} cannot be set by a request; put it in a profile, and serve that with -p", key)
    endings = tuple(catalog.key_schema(key).get("files", ()))
    if isinstance(value, str) and "\n" not in value and value.endswith(endings):
        raise Refusal(f"{key} cannot name a file in a request; send its content", key)
    _check_length(key, value)


def _check_length(field: str, value: Any) -> None:
    if len(json.dumps(value, ensure_ascii=False)) > limits.MOST_SETTING_CHARACTERS:
        raise Refusal(f"{field} is longer than {limits.MOST_SETTING_CHARACTERS:,} characters", field)


def _renamed(body: Body, base: Profile | None) -> list[tuple[str, str, Any]]:
    """For each of OpenAI's fields that is set: its name, our key, and the value."""
    found: list[tuple[str, str, Any]] = []
    for field in ("max_tokens", "max_completion_tokens"):
        if count := getattr(body, field, None):
            found.append((field, "max_new_tokens", count))
    if body.stop is not None:
        found.append(("stop", "stop_strings", body.stop))
    if body.response_format and body.response_format.type != "text":
        named = body.response_format.json_schema
        if (named is None) == (body.response_format.type == "json_schema"):
            raise Refusal("response_format has json_schema if, and only if, that is its type", "response_format")
        found.append(("response_format", "json_schema", named.value if named else {"type": "object"}))

    best_of = body.best_of if isinstance(body, CompletionBody) else None
    selects = "select" in (body.model_extra or {}) or (base is not None and base.selection.select)
    if best_of and best_of != (body.n or 1):
        selects = True
        found += [("best_of", "num_return_sequences", best_of), ("best_of", "select", "mean_logprob")]
    if body.n:
        found.append(("n", "keep" if selects else "num_return_sequences", body.n))
    for field, _, value in found:
        _check_length(field, value)
    return found


def _usable(flags: Settings, base: Profile) -> Settings:
    """Without the sampling fields that the strategy has no use for, where they hold what clients send unasked."""
    strategy = build_strategy(base.name, {**base.given, **_of_strategy(flags)})
    idle: dict[str, list[Any]] = {}
    for stage in catalog.all_stages():
        if stage.sampling and not strategy.takes(stage):
            idle |= {key: [field.default] for key, field in stage.model_fields.items()}
    if "temperature" in idle:
        idle["temperature"].append(0)
    return {key: flag for key, flag in flags.items() if flag.value not in idle.get(key, ())}


def _of_strategy(flags: Settings) -> Settings:
    """The keys that decide whether a strategy samples."""
    return {key: flag for key, flag in flags.items() if key in ("strategy", "do_sample")}


def _check_size(profile: Profile, base: Profile) -> None:
    """What the server's own profile asks for is always allowed."""

    def sizes(one: Profile) -> dict[str, int]:
        outputs = one.common.num_return_sequences
        return {
            "new tokens": one.common.max_new_tokens,
            "outputs": outputs,
            "beams or candidates": one.strategy.rows(outputs),
        }

    most = (limits.MOST_NEW_TOKENS, limits.MOST_OUTPUTS, limits.MOST_ROWS)
    for (what, size), own, limit in zip(sizes(profile).items(), sizes(base).values(), most, strict=True):
        if size > max(own, limit):
            raise Refusal(f"the request asks for {size:,} {what}, above the limit of {limit:,}", code="limit_exceeded")


def _name(profile: Profile, base: Profile) -> str:
    """A report takes records of one name for one setting, so the name says what the request changed."""
    words = [base.name]
    for key, value in profile.settings.items():
        if key not in per_prompt_settings() and value != base.settings.get(key, catalog.key_schema(key).get("default")):
            text = value if isinstance(value, str) else json.dumps(value)
            if not re.fullmatch(r"[\w.+-]{1,20}", text):
                text = "#" + hashlib.sha256(text.encode()).hexdigest()[:8]
            words.append(f"{key}={text}")
    return ",".join(words)
