"""The body of a request to an OpenAI-style /v1/chat/completions, with only the fields that OpenAI defines."""

from decodecli.decoding.stages.logit_bias import as_id_or_text
from decodecli.profiles.dialects import chat
from decodecli.profiles.dialects.conversion import Conversion
from decodecli.profiles.dialects.order import check_order
from decodecli.profiles.dialects.shared import COUNTING, take_banned_ids, take_schema, take_strategy, write_seed
from decodecli.profiles.profile import Profile

MAX_TEMPERATURE = 2

_MAX_PENALTY = 2
_MAX_BIAS = 100
_MAX_STOPS = 4
_MAX_OUTPUTS = 128
_ORDER = ["bad_words", "suppress_tokens", "logit_bias", *COUNTING, "temperature", "top_p"]


def from_profile(ledger: Conversion, profile: Profile) -> None:
    if profile.about.model is None:
        ledger.note("the profile names no model; add one, as in top_p,model=NAME")
    else:
        ledger.result["model"] = profile.about.model
    chat.write_chat(ledger, profile)
    if ledger.result["messages"][-1]["role"] == "assistant":
        ledger.note("the prefix is the last message; only some servers write on from it, and others begin a new turn")

    write_sampling(ledger)
    _hold_to_limits(ledger)
    write_biases(ledger)
    if ledger.take("bad_words"):
        ledger.lose("bad_words", "it bans single ids only")
    if "json_schema" in ledger.unread:
        envelope = {"name": "output", "strict": True, "schema": take_schema(ledger)}
        ledger.result["response_format"] = {"type": "json_schema", "json_schema": envelope}
        ledger.note("a strict schema at OpenAI needs every property required, and additionalProperties false")
    check_order(ledger, profile, _ORDER)
    ledger.note("it cannot switch off a server's own filters, such as top_k; for those use --to llama.cpp or vllm")


def write_sampling(ledger: Conversion) -> None:
    """OpenAI's fields, within its ranges, which vLLM shares."""
    result = ledger.result
    strategy = take_strategy(ledger)
    ledger.carry(temperature=1.0, top_p=1.0, **COUNTING)
    if strategy == "greedy":
        result["temperature"] = 0.0
    if result["temperature"] > MAX_TEMPERATURE:
        result["temperature"] = 1.0
        ledger.lose("temperature", f"it takes at most {MAX_TEMPERATURE}")
    for key in COUNTING:
        if abs(result[key]) > _MAX_PENALTY:
            result[key] = 0.0
            ledger.lose(key, f"it takes -{_MAX_PENALTY} to {_MAX_PENALTY}")
    result["n"] = ledger.take("num_return_sequences", 1)
    result["max_tokens"] = ledger.take("max_new_tokens", 64)
    result["stop"] = ledger.take("stop_strings", [])
    write_seed(ledger, 2**63)


def write_biases(ledger: Conversion) -> None:
    """A banned id becomes the strongest bias. Bad words that are not single ids stay unread."""
    given = ledger.take("logit_bias", {})
    by_id = {name: bias for name, bias in given.items() if isinstance(as_id_or_text(name), int)}
    biases = {name: bias for name, bias in by_id.items() if abs(bias) <= _MAX_BIAS}
    if len(by_id) < len(given):
        ledger.lose("logit_bias", "it takes ids, not text")
    if len(biases) < len(by_id):
        ledger.lose("logit_bias", f"its server holds a bias within {_MAX_BIAS} of 0")

    if banned := take_banned_ids(ledger):
        biases |= {str(token): -_MAX_BIAS for token in banned}
        ledger.note(f"banned ids get a bias of -{_MAX_BIAS}")
    if biases:
        ledger.result["logit_bias"] = biases


def _hold_to_limits(ledger: Conversion) -> None:
    result = ledger.result
    if len(result["stop"]) > _MAX_STOPS:
        result["stop"] = result["stop"][:_MAX_STOPS]
        ledger.lose("stop_strings", f"it takes only the first {_MAX_STOPS}")
    if not result["stop"]:
        del result["stop"]
    if result["n"] > _MAX_OUTPUTS:
        result["n"] = 1
        ledger.lose("num_return_sequences", f"it takes at most {_MAX_OUTPUTS}")
