"""Reading the fields of an OpenAI-style request, and those that vLLM adds, as profile keys.

`decode profile import` and `decode serve` both translate with this module. It writes only what a request states, so
that an import can add another engine's defaults, and the server can lay the result over a profile.
"""

from decodecli.profiles import catalog, values
from decodecli.profiles.common import About
from decodecli.profiles.dialects import gbnf, idle
from decodecli.profiles.dialects.conversion import Conversion
from decodecli.profiles.dialects.shared import NO_LIMIT
from decodecli.profiles.files import Setting, Settings
from decodecli.profiles.profile import build_strategy, validate

DEFAULT_COMPLETION_TOKENS = 16  # This is the default of /v1/completions, at OpenAI and in vLLM.
CONSTRAINTS = {"json": "json_schema", "regex": "regex", "choice": "choices", "grammar": "grammar"}  # By vLLM's names.

_RENAMED = {"min_tokens": "min_new_tokens", "thinking_token_budget": "thinking_budget"}
# Clients send these fields whatever the model. None of them changes which token is the likeliest.
_USUAL_FILTERS = ("temperature", "top_p", "top_k", "min_p")


def names_a_model(key: str) -> bool:
    return key == "model" or bool(catalog.key_schema(key).get("model"))


def may_set(key: str) -> bool:
    """Whether a request may set this profile key under its own name."""
    return key in catalog.known_keys() and key not in (*About.model_fields, "chat") and not names_a_model(key)


def read_profile_keys(conversion: Conversion) -> None:
    """Read the fields that are named as profile keys are, which include `temperature` and `seed`."""
    for key in list(filter(may_set, conversion.pending)):
        value = conversion.take(key)
        conversion.set(key, key, 0 if (key, value) == ("top_k", -1) else value)  # vLLM turns top-k off with -1.


def read_fields(conversion: Conversion, *, default_length: int, selects: bool = False) -> None:
    """Read the fields that decode names differently. `selects` says that the profile ranks its outputs already."""
    for field, key in _RENAMED.items():
        if field in conversion.pending:
            conversion.set(field, key, conversion.take(field))
    read_stops(conversion)
    _read_length(conversion, default_length)
    _read_counts(conversion, selects)
    _read_structured_outputs(conversion)
    read_response_format(conversion)
    _read_reasoning_effort(conversion)


def drop_unused(conversion: Conversion, base: Settings) -> None:
    """Drop the keys that the strategy would refuse, if they are off, or if clients send them to every model.

    `base` holds the settings that the request overrides.
    """
    deciding = [key for key in ("strategy", "do_sample") if key in conversion.result]
    own = {key: Setting(conversion.result[key], conversion.origin) for key in deciding}
    strategy = build_strategy(conversion.origin, base | own)
    taken = catalog.keys_taken(strategy)
    for key, value in list(conversion.result.items()):
        if key in _USUAL_FILTERS and key not in taken:
            validate(catalog.owners()[key], {key: Setting(values.from_python(key, value), conversion.origin)})
            is_met = (value == 0 and not strategy.samples) if key == "temperature" else idle.is_off(key, value)
            if not is_met:
                conversion.note(f"{key} has no effect, since the strategy {strategy.key} does not use it")
            del conversion.result[key]
        elif key == "top_k" and idle.is_off(key, value) and key in type(strategy).model_fields:
            del conversion.result[key]  # The client is turning the filter off, not asking for no candidates.
        elif key not in taken and (value is strategy.samples if key == "do_sample" else idle.is_off(key, value)):
            del conversion.result[key]


def read_response_format(conversion: Conversion) -> None:
    match conversion.take("response_format", None, dict):
        case None:
            return
        case {"type": "text", **rest} if not any(rest.values()):
            return
        # The second form is llama.cpp's.
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}} | {
            "type": "json_object" | "json_schema",
            "schema": dict(schema),
        }:
            conversion.set("response_format", "json_schema", schema)
        case {"type": "json_object", **rest} if not any(rest.values()):
            conversion.set("response_format", "json_schema", {"type": "object"})
        case _:
            forms = '{"type": "text"}, {"type": "json_object"} or {"type": "json_schema", "json_schema": {"schema": …}}'
            raise conversion.invalid("response_format", f"should be {forms}")


def read_stops(conversion: Conversion) -> None:
    given = conversion.take("stop", None, str, list)
    if given is None:
        return
    listed = [given] if isinstance(given, str) else given
    stops = [stop for stop in listed if stop != ""]
    if stops != listed:
        conversion.note("an empty string in stop has no effect")
    if stops or not listed:
        conversion.set("stop", "stop_strings", stops)


def _read_length(conversion: Conversion, default: int) -> None:
    fields = [field for field in ("max_completion_tokens", "max_tokens") if field in conversion.pending]
    lengths = [conversion.take(field, 0) for field in fields]
    if len(set(lengths)) > 1:
        conversion.note("max_tokens has no effect, since max_completion_tokens replaces it")
    if fields:  # Clients of llama.cpp and LM Studio ask for no limit with -1.
        conversion.set(fields[0], "max_new_tokens", NO_LIMIT if lengths[0] == -1 else lengths[0])
    result = conversion.result
    result.setdefault("max_new_tokens", default)
    if not conversion.take("ignore_eos", False):
        return
    result["min_new_tokens"] = result["max_new_tokens"]
    conversion.note("with ignore_eos, vLLM generates EOS and continues, but decode never chooses EOS")
    if result.get("stop_strings") or result.get("stop_token_ids"):
        conversion.lose("ignore_eos", "decode's minimum length suspends stops too")


def _read_counts(conversion: Conversion, selects: bool) -> None:
    outputs = conversion.take("n", None, int)
    candidates = conversion.take("best_of", None, int)
    if candidates not in (None, outputs or 1):
        if candidates < (outputs or 1):
            raise conversion.invalid("best_of", f"should be at least n, which is {outputs or 1}")
        conversion.set("best_of", "num_return_sequences", candidates)
        conversion.set("best_of", "select", "mean_logprob")
    if outputs is not None:
        conversion.set("n", "keep" if selects or "select" in conversion.result else "num_return_sequences", outputs)


def _read_structured_outputs(conversion: Conversion) -> None:
    """Older releases of vLLM take each kind as a field of its own, such as `guided_json`."""
    given = [("structured_outputs", *pair) for pair in conversion.take("structured_outputs", {}).items()]
    given += [(f"guided_{kind}", kind, conversion.take(f"guided_{kind}")) for kind in CONSTRAINTS]
    for field, kind, value in given:
        if kind == "grammar" and isinstance(value, str):
            conversion.set(field, "grammar", gbnf.respell(value))
        elif kind in CONSTRAINTS and value is not None:
            conversion.set(field, CONSTRAINTS[kind], value)
        elif kind == "json_object" and value is True:
            conversion.set(field, "json_schema", {"type": "object"})
        elif value:
            conversion.lose(f"{field}.{kind}", "no such constraint")


def _read_reasoning_effort(conversion: Conversion) -> None:
    """As in vLLM, the effort goes to the chat template, where it also turns thinking on or off."""
    effort = conversion.take("reasoning_effort", None, str)
    if effort is None:
        return
    own = conversion.result.get("chat_template_kwargs") or {}
    if conversion.result.get("chat") is False:
        conversion.note("reasoning_effort has no effect without a chat template")
    elif isinstance(own, dict):  # Any other value is refused when the profile is built.
        variables = {"reasoning_effort": effort, "enable_thinking": effort != "none"}
        conversion.result["chat_template_kwargs"] = variables | own
