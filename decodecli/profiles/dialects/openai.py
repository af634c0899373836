"""The body of a request to OpenAI's API. An import reads it as our server does, and an export writes a chat."""

from decodecli.profiles.dialects import chat, request, shared
from decodecli.profiles.dialects.conversion import Conversion
from decodecli.profiles.dialects.shared import COUNT_PENALTIES, NO_LIMIT, check_order
from decodecli.profiles.profile import Profile
from decodecli.stages.logit_bias import as_id_or_text

MAX_TEMPERATURE = 2

_MAX_PENALTY = 2
_MAX_BIAS = 100
_MAX_STOPS = 4
_MAX_OUTPUTS = 128
_ORDER = ["bad_words", "suppress_tokens", "logit_bias", *COUNT_PENALTIES, "temperature", "top_p"]


def to_profile(conversion: Conversion) -> None:
    result = conversion.result
    chat.read_prompt(conversion)
    request.read_profile_keys(conversion)
    is_completion = result.get("chat") is False
    request.read_fields(conversion, default_length=request.DEFAULT_COMPLETION_TOKENS if is_completion else NO_LIMIT)
    result.setdefault("strategy", "sample")
    request.drop_unused(conversion, {})
    if result.get("temperature") == 0 and result.get("num_return_sequences", 1) != 1:
        result.update(num_return_sequences=None, keep=None)
        conversion.note("at a temperature of 0 every output is the same, so the profile asks for one")


def from_profile(conversion: Conversion, profile: Profile) -> None:
    if profile.about.model is None:
        conversion.note("the profile names no model; add one, as in top_p,model=NAME")
    else:
        conversion.result["model"] = profile.about.model
    chat.check_prefix(conversion, profile)
    if profile.common.chat is False:
        conversion.lose("chat", "a chat request always uses the chat template")
    chat.write_messages(conversion, profile)
    if conversion.result["messages"][-1]["role"] == "assistant":
        conversion.note("the prefix is the last message; some servers continue it, but others begin a new turn")
    write_fields(conversion, profile)
    conversion.note("this format cannot turn off a server's own filters, such as top_k; use --to llama.cpp or vllm")


def write_fields(conversion: Conversion, profile: Profile) -> None:
    """Write all of a request but its model and its prompt."""
    write_sampling(conversion)
    _apply_limits(conversion)
    write_biases(conversion)
    conversion.lose_if_set(bad_words="OpenAI bans single ids only")
    if "json_schema" in conversion.pending:
        envelope = {"name": "output", "strict": True, "schema": shared.take_schema(conversion)}
        conversion.result["response_format"] = {"type": "json_schema", "json_schema": envelope}
        conversion.note("a strict schema at OpenAI needs every property required, and additionalProperties false")
    check_order(conversion, profile, _ORDER)


def write_sampling(conversion: Conversion) -> None:
    """Write OpenAI's sampling fields, within its ranges. vLLM has the same fields and ranges."""
    result = conversion.result
    strategy = shared.take_strategy(conversion)
    conversion.copy(temperature=1.0, top_p=1.0, **COUNT_PENALTIES)
    if strategy == "greedy":
        result["temperature"] = 0.0
    if result["temperature"] > MAX_TEMPERATURE:
        result["temperature"] = 1.0
        conversion.lose("temperature", f"{conversion.engine} takes at most {MAX_TEMPERATURE}")
    for key in COUNT_PENALTIES:
        if abs(result[key]) > _MAX_PENALTY:
            result[key] = 0.0
            conversion.lose(key, f"{conversion.engine} takes -{_MAX_PENALTY} to {_MAX_PENALTY}")
    result["n"] = conversion.take("num_return_sequences", 1)
    result["max_tokens"] = shared.take_length(conversion, unlimited=None)
    result["stop"] = conversion.take("stop_strings", [])
    shared.write_seed(conversion, 2**63)


def write_biases(conversion: Conversion) -> None:
    """A banned id becomes the strongest bias. Bad words that are not single ids stay pending."""
    given = conversion.take("logit_bias", {})
    by_id = {name: bias for name, bias in given.items() if isinstance(as_id_or_text(name), int)}
    biases = {name: bias for name, bias in by_id.items() if abs(bias) <= _MAX_BIAS}
    if len(by_id) < len(given):
        conversion.lose("logit_bias", f"{conversion.engine} takes ids, not text")
    if len(biases) < len(by_id):
        conversion.lose("logit_bias", f"{conversion.engine} takes -{_MAX_BIAS} to {_MAX_BIAS}")

    if banned := shared.take_banned_ids(conversion):
        biases |= {str(token): -_MAX_BIAS for token in banned}
        conversion.note(f"banned ids get a bias of -{_MAX_BIAS}")
    if biases:
        conversion.result["logit_bias"] = biases


def _apply_limits(conversion: Conversion) -> None:
    result = conversion.result
    if len(result["stop"]) > _MAX_STOPS:
        result["stop"] = result["stop"][:_MAX_STOPS]
        conversion.lose("stop_strings", f"OpenAI takes only the first {_MAX_STOPS}")
    for field in ("stop", "max_tokens"):
        if not result[field]:
            del result[field]
    if result["n"] > _MAX_OUTPUTS:
        result["n"] = 1
        conversion.lose("num_return_sequences", f"OpenAI takes at most {_MAX_OUTPUTS}")
