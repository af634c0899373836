"""vLLM's `SamplingParams`, or the body of a request to its server."""

from collections.abc import Sequence

from decodecli.decoding.stages.logit_bias import as_id_or_text
from decodecli.profiles.dialects.ledger import ENDLESS, Ledger, check_order, sampler_of

_PENALTIES = {"repetition_penalty": 1.0, "frequency_penalty": 0.0, "presence_penalty": 0.0}
_FILTERS = {"temperature": 1.0, "min_p": 0.0, "top_k": 0, "top_p": 1.0}
_ORDER = ["bad_words", "min_new_tokens", "suppress_tokens", "logit_bias", *_PENALTIES, *_FILTERS]
_CONSTRAINTS = {"json": "json_schema", "regex": "regex", "choice": "choices", "grammar": "grammar"}
_INERT = [
    "model",
    "prompt",
    "messages",
    "stream",
    "stream_options",
    "user",
    "logprobs",
    "prompt_logprobs",
    "detokenize",
]
_GREEDY_BELOW = 1e-5
_BAN = -100  # the strongest bias that its server takes


def to_profile(ledger: Ledger) -> None:
    result, filters = ledger.result, {key: ledger.take(key, default) for key, default in _FILTERS.items()}
    if 0 <= filters["temperature"] < _GREEDY_BELOW:
        result["strategy"] = "greedy"
    else:
        top_k = 0 if filters["top_k"] == -1 else filters["top_k"]
        result.update(filters, strategy="sample", top_k=top_k, order=list(_FILTERS))
    ledger.carry(**_PENALTIES, stop_token_ids=None, logit_bias=None, bad_words=None, seed=None)
    result.update(num_return_sequences=ledger.take("n", 1), stop_strings=ledger.take("stop", None, str, list))
    most = ledger.take(
        "max_completion_tokens", ledger.take("max_tokens", ENDLESS if "max_tokens" in ledger.nulls else 16)
    )
    result.update(max_new_tokens=most, min_new_tokens=ledger.take("min_tokens", 0))
    if ledger.take("ignore_eos", False):
        result["min_new_tokens"] = most
        ledger.notes.append("with ignore_eos it writes EOS and goes on; here EOS is never chosen")
        if result["stop_strings"] or result["stop_token_ids"]:
            ledger.lose("ignore_eos", "here a minimum length suspends stops too")
    for kind, value in ledger.take("structured_outputs", {}).items():
        if kind in _CONSTRAINTS:
            result[_CONSTRAINTS[kind]] = value
        elif value:
            ledger.lose(f"structured_outputs.{kind}", "no such constraint")
    ledger.drop(_INERT)
    ledger.drop_neutral(skip_special_tokens=True, spaces_between_special_tokens=True, include_stop_str_in_output=False)


def from_profile(ledger: Ledger, order: Sequence[str]) -> None:
    result, strategy = ledger.result, sampler_of(ledger)
    ledger.carry(**_FILTERS, **_PENALTIES)
    if strategy == "greedy":
        result["temperature"] = 0.0
    result.update(n=ledger.take("num_return_sequences", 1), max_tokens=ledger.take("max_new_tokens", 64))
    result.update(min_tokens=ledger.take("min_new_tokens", 0), stop=ledger.take("stop_strings", []))

    stops = [ids if isinstance(ids, list) else [ids] for ids in ledger.take("stop_token_ids", [])]
    words, biases = ledger.take("bad_words", []), ledger.take("logit_bias", {})
    banned = [*ledger.take("suppress_tokens", []), *(word for word in words if isinstance(word, int))]
    ids = {name: bias for name, bias in biases.items() if isinstance(as_id_or_text(name), int)}
    more = {
        "stop_token_ids": [ids[0] for ids in stops if len(ids) == 1],
        "bad_words": [word for word in words if isinstance(word, str)],
        "logit_bias": ids | {str(token): _BAN for token in banned},
        "structured_outputs": {kind: ledger.take(key) for kind, key in _CONSTRAINTS.items() if key in ledger.unread},
    }
    result |= {key: value for key, value in more.items() if value}
    if "seed" in ledger.unread:
        ledger.carry(seed=0)
    if banned:
        ledger.notes.append(f"banned ids get a bias of {_BAN}")
    for key, lists in (("stop_token_ids", stops), ("bad_words", words)):
        if any(isinstance(one, list) and (len(one) > 1 or key == "bad_words") for one in lists):
            ledger.lose(key, "it takes no ids in a row")
    if len(ids) < len(biases):
        ledger.lose("logit_bias", "it takes ids, not text")
    for key in ("frequency_penalty", "presence_penalty"):
        if abs(result[key]) > 2:
            result[key] = 0.0
            ledger.lose(key, "it takes -2 to 2")
    if any(abs(bias) > -_BAN for bias in ids.values()):
        ledger.lose("logit_bias", "its server holds a bias within 100 of 0")
    if result["top_p"] == 0:  # which it refuses
        result.update(top_p=1.0, top_k=1)
    if result["temperature"] == 0:
        result["n"] = 1
    check_order(ledger, order, _ORDER)
