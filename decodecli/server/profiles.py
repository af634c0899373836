"""The served profiles, and how a request's fields override one. No request may name a file or load a model."""

import hashlib
import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from decodecli import DecodeError, Workbench
from decodecli.errors import suggest
from decodecli.profiles import catalog, files, values
from decodecli.profiles.files import Setting, Settings
from decodecli.profiles.profile import Profile, build_strategy
from decodecli.profiles.resolve import resolve
from decodecli.server import protocol
from decodecli.server.protocol import APIError, Body, ChatBody, CompletionBody
from decodecli.study.collection import per_prompt_settings

_ORIGIN = "the request"
_DEFAULT_COMPLETION_TOKENS = 16  # This is OpenAI's default.
# The fields of OpenAI's API that we do not support. The listed values ask for nothing, so they are accepted.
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


class ServedProfiles:
    """The profiles that a request may name as its `model`."""

    def __init__(self, bench: Workbench, model_name: str, given: Sequence[Profile]) -> None:
        if given:
            bench.check(given)  # This loads any other model that they need, so that no request can cause a load.
        # The model's own name stands for no profile, unless a profile has that name too.
        self.by_name: dict[str, Profile | None] = {model_name: None} | {profile.name: profile for profile in given}
        self._why_not_served: dict[str, str] = {}
        for profile in resolve(files.SHIPPED / f"{name}.yaml" for name in files.shipped_names()):
            try:
                if any(map(protocol.names_a_model, profile.given)):
                    raise DecodeError("it needs models of its own", f"start the server with -p {profile.name}")
                bench.check(profile)
            except DecodeError as error:
                self._why_not_served[profile.name] = error.describe(protocol.as_field, with_place=False)
            else:
                self.by_name[profile.name] = self.by_name.get(profile.name) or profile

    def find(self, name: str) -> Profile | None:
        if name not in self.by_name:
            reason = self._why_not_served.get(name, f"choose from {', '.join(self.by_name)}")
            raise APIError(f"the model {name!r:.80} is not served here: {reason}", "model", 404, "model_not_found")
        return self.by_name[name]

    def for_request(self, body: Body) -> Profile:
        """The profile that the request names, with the request's fields applied."""
        base = self.find(body.model)
        is_chat = isinstance(body, ChatBody)
        keys = _extra_keys(body)
        for field, key, value in _openai_keys(body, base):
            _check_length(field, value)
            if keys.setdefault(key, value) != value:
                raise APIError(f"{field} and another field both set {key}; remove one", field)
        if base is None:
            [base] = resolve({"strategy": "greedy" if keys.get("temperature") == 0 else "sample"})
            keys.setdefault("max_new_tokens", protocol.MAX_NEW_TOKENS if is_chat else _DEFAULT_COMPLETION_TOKENS)
        flags = {key: Setting(values.from_python(key, value), _ORIGIN) for key, value in keys.items()}
        flags["chat"] = Setting(is_chat, _ORIGIN)
        [profile] = resolve(base, _without_unused_defaults(flags, base))
        _check_size(profile, base)
        return resolve(profile, {"name": Setting(_logged_name(profile, base), _ORIGIN)})[0]


def _extra_keys(body: Body) -> dict[str, Any]:
    """The profile keys that the request sets under their own names."""
    keys = {}
    for name, value in (body.model_extra or {}).items():
        if name not in _UNSUPPORTED:
            _check_key(body, name, value)
            keys[name] = value
        elif value not in _UNSUPPORTED[name]:
            raise APIError(f"{name} is not supported", name, code="unsupported_parameter")
    choice = getattr(body, "tool_choice", None)
    if (keys.get("tools") and choice != "none") or choice not in (None, "none", "auto"):
        hint = 'with tool_choice "none" they go to the chat template, and calls come back as text'
        raise APIError(f"tools are not called here; {hint}", "tools", code="unsupported_parameter")
    if keys.get("top_k") == -1:  # Clients of vLLM turn top-k off with -1.
        keys["top_k"] = 0
    return keys


def _check_key(body: Body, key: str, value: Any) -> None:
    if key not in catalog.known_keys():
        hint = suggest(key, [*type(body).model_fields, *catalog.known_keys()])
        raise APIError(f"unknown field {key!r:.60}{hint and '; '}{hint}", key, code="unknown_parameter")
    if not protocol.request_may_set(key):
        raise APIError(f"{key} cannot be set by a request; put it in a profile, and serve that with -p", key)
    suffixes = tuple(catalog.key_schema(key).get("files", ()))
    if isinstance(value, str) and "\n" not in value and value.endswith(suffixes):
        raise APIError(f"{key} cannot name a file in a request; send its content", key)
    _check_length(key, value)


def _check_length(field: str, value: Any) -> None:
    if len(json.dumps(value, ensure_ascii=False)) > protocol.MAX_VALUE_CHARACTERS:
        raise APIError(f"{field} is longer than {protocol.MAX_VALUE_CHARACTERS:,} characters", field)


def _openai_keys(body: Body, base: Profile | None) -> Iterator[tuple[str, str, Any]]:
    """Translate the fields that OpenAI names differently. Yields each field's name, our key, and the value."""
    for field in ("max_tokens", "max_completion_tokens"):
        if count := getattr(body, field, None):
            yield field, "max_new_tokens", count
    if body.stop is not None:
        yield "stop", "stop_strings", body.stop
    if body.response_format and body.response_format.type != "text":
        schema = body.response_format.json_schema
        if (schema is None) == (body.response_format.type == "json_schema"):
            raise APIError("response_format has json_schema if, and only if, that is its type", "response_format")
        yield "response_format", "json_schema", schema.value if schema else {"type": "object"}

    selects = "select" in (body.model_extra or {}) or (base is not None and base.selection.select)
    if isinstance(body, CompletionBody) and body.best_of and body.best_of != (body.n or 1):
        selects = True
        yield "best_of", "num_return_sequences", body.best_of
        yield "best_of", "select", "mean_logprob"
    if body.n:
        yield "n", "keep" if selects else "num_return_sequences", body.n


def _without_unused_defaults(flags: Settings, base: Profile) -> Settings:
    """Drop the neutral sampling values that clients send unasked, if the strategy would refuse those keys."""
    decide_sampling = {key: flag for key, flag in flags.items() if key in ("strategy", "do_sample")}
    strategy = build_strategy(base.name, base.given | decide_sampling)
    neutral: dict[str, list[Any]] = {}
    for stage in catalog.all_stages():
        if stage.sampling and not strategy.takes(stage):
            neutral |= {key: [field.default] for key, field in stage.model_fields.items()}
    if "temperature" in neutral:
        neutral["temperature"].append(0)
    return {key: flag for key, flag in flags.items() if flag.value not in neutral.get(key, ())}


def _check_size(profile: Profile, base: Profile) -> None:
    """Enforce the limits. A request may always ask for as much as the served profile does."""

    def sizes(one: Profile) -> tuple[int, ...]:
        outputs = one.common.num_return_sequences
        return one.common.max_new_tokens, outputs, one.strategy.rows(outputs)

    names = "new tokens", "outputs", "beams or candidates"
    limits = protocol.MAX_NEW_TOKENS, protocol.MAX_OUTPUTS, protocol.MAX_ROWS
    for name, size, served, limit in zip(names, sizes(profile), sizes(base), limits, strict=True):
        if size > max(served, limit):
            raise APIError(f"the request asks for {size:,} {name}, above the limit of {limit:,}", code="limit_exceeded")


def _logged_name(profile: Profile, base: Profile) -> str:
    """The profile's name with what the request changed, because a report groups records by that name."""
    words = [base.name]
    for key, value in profile.settings.items():
        if key not in per_prompt_settings() and value != base.settings.get(key, catalog.key_schema(key).get("default")):
            text = value if isinstance(value, str) else json.dumps(value)
            if not re.fullmatch(r"[\w.+-]{1,20}", text):
                text = "#" + hashlib.sha256(text.encode()).hexdigest()[:8]
            words.append(f"{key}={text}")
    return ",".join(words)
