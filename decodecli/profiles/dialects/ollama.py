"""Ollama's settings: a Modelfile or a request, or for an import also its options. Its samplers are llama.cpp's."""

import re
from collections.abc import Mapping
from typing import Any

from decodecli.profiles.dialects import chat, modelfile, request, shared
from decodecli.profiles.dialects.conversion import Conversion
from decodecli.profiles.dialects.shared import NO_LIMIT, check_order
from decodecli.profiles.profile import Profile

THINKING_VARIABLES = {"enable_thinking", "reasoning_effort"}  # The template variables for which `think` stands.

_FILTERS = {"top_k": 40, "typical_p": 1.0, "top_p": 0.9, "min_p": 0.0, "temperature": 0.8}  # In Ollama's order.
_ORDER = [*shared.PENALTY_WINDOWS, *_FILTERS]
_OPTIONS = [*_FILTERS, *shared.COUNT_PENALTIES, "repeat_penalty", "repeat_last_n", "num_predict", "seed", "stop"]
_REMOVED_OPTIONS = ("mirostat", "mirostat_tau", "mirostat_eta", "tfs_z", "penalize_newline")
_ESCAPED_BRACES = '{{ "{{" }}'  # Two bare braces would open an action of Go's templates.


def to_profile(conversion: Conversion) -> None:
    pending = conversion.pending
    if pending.keys() & {"options", "model", "messages", "prompt"}:
        conversion.lose_if_set(**dict.fromkeys(_OPTIONS, "in a request, Ollama reads it only under options"))
        pending |= {key: value for key, value in conversion.take("options", {}).items() if value is not None}
    base = conversion.take_first("FROM", "model", default="")
    conversion.note(
        f"Ollama fills unset keys from the model's own Modelfile, but this profile has Ollama's defaults; "
        f"`ollama show --modelfile {base or 'NAME'}` shows those values"
    )
    _read_options(conversion)
    _read_prompt(conversion)
    if output_format := conversion.take("format", None, str, dict):
        conversion.result["json_schema"] = {"type": "object"} if output_format == "json" else output_format
    if (think := conversion.take("think", None, bool, str)) is not None:
        effort = {"reasoning_effort": think} if isinstance(think, str) else {}
        conversion.result["chat_template_kwargs"] = {"enable_thinking": bool(think), **effort}
    conversion.lose_if_set(ADAPTER="a profile cannot name one; pass --adapter")
    conversion.drop(["LICENSE", "REQUIRES", "DRAFT", "PARSER"])


def _read_options(conversion: Conversion) -> None:
    result = conversion.result
    result.update(shared.read_penalties_as_llama_cpp(conversion), strategy="sample", order=_ORDER)
    conversion.copy(**_FILTERS)
    result.update({key: max(result[key], 0) for key in ("top_k", "min_p", "temperature")})
    result.update({key: min(result[key], 1) for key in ("top_p", "typical_p")})
    length = conversion.take("num_predict", -1)
    result["max_new_tokens"] = length if length > 0 else NO_LIMIT
    request.read_stops(conversion)
    if (seed := conversion.take("seed", -1)) != -1:
        result["seed"] = seed
    if removed := [key for key in _REMOVED_OPTIONS if key in conversion.pending]:
        conversion.note(f"Ollama no longer applies {', '.join(removed)}, so neither does this profile")
        conversion.drop(removed)


def _read_prompt(conversion: Conversion) -> None:
    result = conversion.result
    examples = conversion.take("MESSAGE", [])
    system = conversion.take_first("system", "SYSTEM", default="")
    match examples:
        case [{"role": "system", "content": str(text)}] if not system:
            system = text
        case [_, *_]:
            conversion.lose("MESSAGE", "a profile holds no turns of a chat; put them in the prompt's messages")
    result["system"] = system or None
    conversion.drop(["prompt"])  # Unlike other servers, Ollama puts a request's prompt through the template.
    chat.read_prompt(conversion, always_continues=True)

    template = conversion.take_first("template", "TEMPLATE", default="")
    if conversion.take("RENDERER"):  # Ollama's built-in code for this model's chats replaces the template.
        template = ""
    if conversion.take("raw", False):
        template = "{{ .Prompt }}"
    raw = re.fullmatch(r"\{\{ ?\.Prompt ?\}\}(.*)", template, re.DOTALL)
    if raw and "{{" not in raw[1].replace(_ESCAPED_BRACES, ""):
        if result["system"]:
            conversion.note("the template leaves the system message out, so this profile does too")
        result.update(chat=False, system=None, prefix=raw[1].replace(_ESCAPED_BRACES, "{{") or None)
        if raw[1]:
            chat.note_prefix(conversion)
    elif re.search(r"\.(Messages|System|Response)\b", template):
        conversion.note("the chat template is not imported, since decode uses the model's own")
    elif template:
        conversion.lose("TEMPLATE", "decode cannot run Go's templates; use the keys template and chat")


def from_profile(conversion: Conversion, profile: Profile) -> None:
    """Write a Modelfile."""
    result = conversion.result
    result["FROM"] = "./model.gguf"
    if profile.about.model is not None:
        _write_text(conversion, "FROM", profile.about.model, key="model")
    conversion.note(f"FROM is {result['FROM']}; it must name a GGUF file, a folder or one of Ollama's own models")
    _write_template(conversion, profile)
    if "system" in conversion.pending:
        _write_text(conversion, "SYSTEM", conversion.take("system"), key="system")

    _write_options(conversion, profile)
    if (result["temperature"], result["top_p"]) != (1, 1):
        conversion.note(
            "Ollama's /v1 routes reset temperature and top_p to 1 when a request omits them; "
            f"send temperature {result['temperature']:g} and top_p {result['top_p']:g} there, or use /api/chat"
        )
    if stops := [stop for stop in conversion.take("stop_strings", []) if _can_hold(conversion, "stop_strings", stop)]:
        result["stop"] = stops
        conversion.note("these stops replace the base model's own; add any that it needs")


def _write_options(conversion: Conversion, profile: Profile) -> None:
    """Neutral values are written too, or Ollama's defaults and the base model's would fill them in."""
    result = conversion.result
    strategy = shared.take_strategy(conversion)
    conversion.copy(temperature=1.0, top_k=0, top_p=1.0, min_p=0.0)
    if strategy == "greedy":
        result["temperature"] = 0.0
    shared.write_penalties_as_llama_cpp(conversion)
    if result["repeat_last_n"]:
        conversion.note("older releases of Ollama run some models on their own sampler, which ignores the penalties")
    result["num_predict"] = shared.take_length(conversion, unlimited=-1)
    shared.write_seed(conversion, 2**31)
    check_order(conversion, profile, _ORDER)


def write_fields(conversion: Conversion, profile: Profile) -> None:
    """Write all of a request but its model and its prompt."""
    rest, conversion.result = conversion.result, {}
    _write_options(conversion, profile)
    conversion.result = rest | {"options": conversion.result | {"stop": conversion.take("stop_strings", [])}}
    if "json_schema" in conversion.pending:
        conversion.result["format"] = shared.take_schema(conversion)


def request_from_profile(conversion: Conversion, profile: Profile) -> None:
    """Write a request to `/api/chat`, or for raw text to `/api/generate`."""
    result = conversion.result
    if profile.about.model is None:
        conversion.note("the profile names no model; add one, as in top_p,model=NAME")
    else:
        result["model"] = profile.about.model.removeprefix("ollama:")
    chat.check_prefix(conversion, profile)
    if profile.common.chat is False:
        conversion.drop(["chat"])
        result.update(prompt=(profile.about.prompt or "") + conversion.take("prefix", ""), raw=True)
        if profile.about.prompt is None:
            conversion.note("put your own text at the start of prompt")
    else:
        if "prefix" in conversion.pending:
            conversion.note("the prefix is the last message; some of Ollama's templates start a new turn after it")
        chat.write_messages(conversion, profile)
    variables = conversion.take("chat_template_kwargs", {})
    if (think := think_field(variables)) is not None:
        result["think"] = think
    if unknown := variables.keys() - THINKING_VARIABLES:
        conversion.lose("chat_template_kwargs", f"Ollama's templates do not take {min(unknown)}")
    result["stream"] = False
    write_fields(conversion, profile)
    options = conversion.result["options"]
    if options["stop"]:
        conversion.note("these stops replace the model's own; add any that it needs")
    elif "messages" in result:
        del options["stop"]  # An empty list would remove the stops with which the model's template ends a turn.
    conversion.note(f"send the request to /api/{'chat' if 'messages' in result else 'generate'}, not to a /v1 route")


def think_field(variables: Mapping[str, Any]) -> bool | str | None:
    """A request's `think`, which is a switch or a level of effort, for these variables of a chat template."""
    effort = variables.get("reasoning_effort")
    if variables.get("enable_thinking") is False or effort == "none":
        return False
    return effort or variables.get("enable_thinking")


def _can_hold(conversion: Conversion, key: str, text: str) -> bool:
    if reason := modelfile.why_not_held(text):
        conversion.lose(key, reason)
    return reason is None


def _write_text(conversion: Conversion, instruction: str, text: str, *, key: str) -> None:
    if _can_hold(conversion, key, text):
        conversion.result[instruction] = text


def _write_template(conversion: Conversion, profile: Profile) -> None:
    """A chat keeps the base model's template. Raw text gets one that adds only the prefix."""
    conversion.drop(["chat"])
    prefix = conversion.take("prefix", "")
    if profile.common.chat is not False:
        if prefix:
            conversion.lose("prefix", "a Modelfile can hold a prefix only with chat: false")
        return
    conversion.result["TEMPLATE"] = "{{ .Prompt }}"
    if prefix:
        literal = prefix.replace("{{", _ESCAPED_BRACES)
        _write_text(conversion, "TEMPLATE", "{{ .Prompt }}" + literal, key="prefix")
        chat.note_prefix(conversion)
