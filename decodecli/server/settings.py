"""How a request's fields override a served profile. No request may name a file or load a model."""

import hashlib
import json
import re
from dataclasses import dataclass, replace
from typing import Any

from decodecli import ChatFormat, DecodeError
from decodecli.errors import suggest
from decodecli.profiles import catalog, values
from decodecli.profiles.dialects import idle, request
from decodecli.profiles.dialects.conversion import Conversion, is_same
from decodecli.profiles.files import Setting, Settings
from decodecli.profiles.profile import Profile
from decodecli.profiles.resolve import resolve
from decodecli.server import protocol
from decodecli.server.protocol import APIError, Body, ChatBody, CompletionBody
from decodecli.server.security import check_messages
from decodecli.server.tool_choice import read_tool_choice
from decodecli.server.tool_use import Chat, prepare_chat, refuse_faulty_tool
from decodecli.study.collection import per_prompt_settings

_ORIGIN = "the request"
# An error names these fields for a key that the request did not set.
_USUAL_FIELDS = {"max_new_tokens": "max_tokens", "stop_strings": "stop", "num_return_sequences": "n"}


@dataclass(frozen=True)
class RequestSettings:
    base: Profile  # The served profile.
    profile: Profile  # The same profile with the request's fields applied.
    generates: bool  # False if the request asks for no new tokens.
    copies: int  # How often the one output is returned, if the request asks for several that would be identical.
    fields: dict[str, str]  # The request's own name for each profile key, and for the prompt.
    notes: list[str]  # Every choice gets these notes.
    length_note: str | None  # A choice gets this note if it reaches a length limit that the request did not choose.
    chat: Chat | None  # A chat's prompt, and how to read its outputs.


def read_settings(body: Body, served: Profile | None, chat_format: ChatFormat) -> RequestSettings:
    """`served` is the profile that the request names, or None if it names the loaded model."""
    given = dict(body.model_extra or {})
    _check_fields(body, given)
    choice = read_tool_choice(body, given)
    generates = not (isinstance(body, CompletionBody) and is_same(given.get("max_tokens"), 0))
    if not generates:
        del given["max_tokens"]
    if served:
        base = served
        length = served.common.max_new_tokens
    else:  # The loaded model's name stands for OpenAI's defaults.
        is_greedy = given.get("temperature") == 0 and not given.get("while_thinking")
        [base] = resolve({"strategy": "greedy" if is_greedy else "sample"})
        length = protocol.MAX_NEW_TOKENS if isinstance(body, ChatBody) else request.DEFAULT_COMPLETION_TOKENS
    conversion = Conversion(given, _ORIGIN, "decode")
    chat = None
    try:
        _translate(conversion, body, base, length)
        if isinstance(body, ChatBody):
            check_messages(body.messages)
            chat = prepare_chat(body.messages, choice, chat_format, conversion, base)
        length_note = _limit_length(conversion, base, is_served=served is not None)
        profile, copies = _apply(conversion, base)
    except DecodeError as error:
        if choice.mode == "required" and error.key == "json_schema":
            refuse_faulty_tool(choice)
        raise APIError.from_error(error, _fields(conversion, body)) from None
    _note_order(conversion, profile)
    fields = _fields(conversion, body)
    _check_size(profile, copies, base, fields)
    profile = replace(profile, name=_logged_name(profile, base))
    return RequestSettings(base, profile, generates, copies, fields, conversion.notes, length_note, chat)


def _fields(conversion: Conversion, body: Body) -> dict[str, str]:
    return _USUAL_FIELDS | conversion.fields | {"prompt": "messages" if isinstance(body, ChatBody) else "prompt"}


def _check_fields(body: Body, given: dict[str, Any]) -> None:
    for field, value in (given | body.model_dump(include=protocol.LOGGED_FIELDS)).items():
        if len(json.dumps(value, ensure_ascii=False)) > protocol.MAX_VALUE_CHARACTERS:
            message = f"{field:.60} is longer than {protocol.MAX_VALUE_CHARACTERS:,} characters"
            raise APIError(message, field, code="limit_exceeded")


def _translate(conversion: Conversion, body: Body, base: Profile, default_length: int) -> None:
    """Turn every field into profile keys or a note, or else refuse the request."""
    result = conversion.result
    result["chat"] = is_chat = isinstance(body, ChatBody)
    request.read_profile_keys(conversion)
    if is_chat and "reasoning_effort" in conversion.pending:
        result.setdefault("chat_template_kwargs", base.common.chat_template_kwargs)
    request.read_fields(conversion, default_length=default_length, selects=bool(base.selection.select))
    _fit_candidates(conversion, base)
    request.drop_unused(conversion, base.given)

    # vLLM's switches for building the prompt are accepted if they ask for what the server does anyway.
    last = body.messages[-1] if isinstance(body, ChatBody) else {}
    continues = last.get("role") == "assistant" and not last.get("tool_calls")
    conversion.drop_neutral(continue_final_message=continues, add_generation_prompt=not continues)
    conversion.drop_neutral(add_special_tokens=not is_chat)
    idle.drop(conversion)
    for option in ("include_obfuscation", "continuous_usage_stats"):
        if getattr(body.stream_options, option):
            conversion.note(f"stream_options.{option} has no effect in decode")

    for field, reason in conversion.lost:
        raise APIError(f"{field:.60} is not supported: {reason}", field, code="unsupported_parameter")
    for field in conversion.pending:
        raise _refusal(field, body)
    for key, value in result.items():
        suffixes = tuple(catalog.key_schema(key).get("files", ()))
        if isinstance(value, str) and "\n" not in value and value.endswith(suffixes):
            raise DecodeError(f"{key} cannot name a file in a request", "send its content", key=key)


def _fit_candidates(conversion: Conversion, base: Profile) -> None:
    """With `select`, `n` is the number of outputs to return, so at least that many have to be generated."""
    result = conversion.result
    candidates = result.get("num_return_sequences", base.common.num_return_sequences)
    if conversion.fields.get("keep") != "n" or type(candidates) is not int or not 0 < candidates < result["keep"]:
        return
    wanted = result["keep"]
    if "num_return_sequences" in result or base.selection.select:
        cause = f"{wanted:,} outputs cannot be returned, since select ranks only {candidates:,}"
        raise DecodeError(cause, "lower n", "set num_return_sequences to at least n", key="keep")
    conversion.set("n", "num_return_sequences", wanted)
    conversion.note("select ranked the n outputs and discarded none; set num_return_sequences to choose among more")


def _refusal(field: str, body: Body) -> APIError:
    if field in catalog.known_keys():
        return APIError(f"{field} cannot be set by a request; put it in a profile, and serve that with -p", field)
    if field in idle.OFF_VALUES:
        accepted = " or ".join(map(json.dumps, idle.OFF_VALUES[field]))
        message = f"{field} is not supported; leave it out{accepted and ', or set it to '}{accepted}"
        return APIError(message, field, code="unsupported_parameter")
    hint = suggest(field[:60], [*type(body).model_fields, *_USUAL_FIELDS.values(), *catalog.known_keys()])
    return APIError(f"unknown field {field!r:.60}{hint and '; '}{hint}", field, code="unknown_parameter")


def _limit_length(conversion: Conversion, base: Profile, *, is_served: bool) -> str | None:
    """Lower the length to the server's limit. Returns the note for an output that then reaches the length."""
    result = conversion.result
    asked = result["max_new_tokens"]
    limit = max(protocol.MAX_NEW_TOKENS, base.common.max_new_tokens)
    if "max_new_tokens" not in conversion.fields:
        source = f"the limit of the profile {base.name}" if is_served else "the default"
        fix = "; set max_tokens to allow more" if asked < limit else ""
        return f"the output was cut off at {asked:,} tokens, which is {source}{fix}"
    if not isinstance(asked, int | float) or asked <= limit:
        return None
    result["max_new_tokens"] = limit
    if isinstance(minimum := result.get("min_new_tokens"), int | float) and limit < minimum <= asked:
        result["min_new_tokens"] = limit
    return f"the output was cut off at {limit:,} tokens, which is this server's limit"


def _apply(conversion: Conversion, base: Profile) -> tuple[Profile, int]:
    """The profile with the request's keys, and how many copies of each output to return."""
    flags = _as_flags(conversion.result)
    try:
        return resolve(base, flags)[0], 1
    except DecodeError as error:
        if error.key != "num_return_sequences":
            raise
        # A profile refuses several outputs that would be identical, but OpenAI returns them.
        asked = base.settings | {key: flag.value for key, flag in flags.items()}
        candidates = asked["num_return_sequences"]
        copies = asked["keep"] if asked["select"] else candidates
        [single] = resolve(base, flags | _as_flags({"num_return_sequences": 1, "keep": 1}))
        if single.outputs_can_differ or not (type(candidates) is type(copies) is int and 1 <= copies <= candidates):
            raise
    conversion.note(
        f"these settings always give the same output, so it was generated once and not {candidates:,} times"
    )
    return single, copies


def _as_flags(keys: dict[str, Any]) -> Settings:
    return {key: Setting(values.from_python(key, value), _ORIGIN) for key, value in keys.items()}


def _note_order(conversion: Conversion, profile: Profile) -> None:
    active = {stage.key for stage in profile.active_stages}
    if {"min_p", "top_p"} <= active & conversion.fields.keys() and not profile.common.order:
        conversion.note('min_p ran after top_p; for vLLM\'s order, set "order": ["temperature", "min_p"]')


def _check_size(profile: Profile, copies: int, base: Profile, fields: dict[str, str]) -> None:
    """Enforce the limits. A request may always ask for as much as the served profile does."""
    outputs, served = profile.common.num_return_sequences, base.common.num_return_sequences
    if outputs * copies > max(served, protocol.MAX_OUTPUTS):
        field = fields["num_return_sequences"]
        message = f"{field}: the request asks for {outputs * copies:,} outputs, above the limit of"
        raise APIError(f"{message} {protocol.MAX_OUTPUTS}", field, code="limit_exceeded")
    if (rows := profile.strategy.rows(outputs)) > max(base.strategy.rows(served), protocol.MAX_ROWS):
        message = f"the request asks for {rows:,} beams or candidates, above the limit of {protocol.MAX_ROWS}"
        raise APIError(message, code="limit_exceeded")
    # All the candidates of a selection are ranked at once, while other requests wait.
    limit = protocol.MAX_MBR_TOKENS if profile.selection.select == "mbr" else protocol.MAX_RANKED_TOKENS
    tokens = outputs * profile.common.max_new_tokens if profile.selection.select else 0
    if tokens > max(limit, served * base.common.max_new_tokens):
        message = f"the outputs to rank could hold {tokens:,} tokens, above the limit of {limit:,}; lower max_tokens"
        raise APIError(message, code="limit_exceeded")


def _logged_name(profile: Profile, base: Profile) -> str:
    """The profile's name with what the request changed, because a report groups records by that name."""
    words = [base.name]
    per_prompt = per_prompt_settings(profile.strategy.key)
    for key, value in profile.settings.items():
        if key not in per_prompt and value != base.settings.get(key, catalog.key_schema(key).get("default")):
            text = value if isinstance(value, str) else json.dumps(value)
            if not re.fullmatch(r"[\w.+-]{1,20}", text):
                text = "#" + hashlib.sha256(text.encode()).hexdigest()[:8]
            words.append(f"{key}={text}")
    return ",".join(words)
