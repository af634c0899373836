"""vLLM's `SamplingParams`, or the body of a request to its server."""

from decodecli.profiles.dialects import chat, gbnf, openai
from decodecli.profiles.dialects.conversion import Conversion
from decodecli.profiles.dialects.order import check_order
from decodecli.profiles.dialects.shared import COUNTING, ENDLESS, take_schema
from decodecli.profiles.profile import Profile

_PENALTIES = {"repetition_penalty": 1.0, **COUNTING}
_FILTERS = {"temperature": 1.0, "min_p": 0.0, "top_k": 0, "top_p": 1.0}
_ORDER = ["bad_words", "min_new_tokens", "suppress_tokens", "logit_bias", *_PENALTIES, *_FILTERS]
_CONSTRAINTS = {"json": "json_schema", "regex": "regex", "choice": "choices", "grammar": "grammar"}
_INERT = ["model", "stream", "stream_options", "user", "logprobs", "top_logprobs", "prompt_logprobs", "detokenize"]
_LEAST_TEMPERATURE = 0.01  # It raises any other but 0 to this.
_RAISED = f"it raises a temperature below {_LEAST_TEMPERATURE} to that"


def to_profile(ledger: Conversion) -> None:
    _note_unset_keys(ledger)
    _read_filters(ledger)
    ledger.carry(**_PENALTIES, stop_token_ids=None, logit_bias=None, bad_words=None, skip_special_tokens=True)
    ledger.result["num_return_sequences"] = ledger.take("n", 1)
    ledger.result["stop_strings"] = ledger.take("stop", None, str, list)
    if (seed := ledger.take("seed", -1)) != -1:
        ledger.result["seed"] = seed
    ledger.carry_if_set("thinking_token_budget", "thinking_budget")
    _read_lengths(ledger)
    _read_constraint(ledger)

    continues = ledger.take("continue_final_message", False)
    chat.read_prompt(ledger, continues=continues)
    ledger.drop(_INERT)
    ledger.drop_neutral(add_generation_prompt=not continues)
    ledger.drop_neutral(spaces_between_special_tokens=True, include_stop_str_in_output=False)


def _note_unset_keys(ledger: Conversion) -> None:
    if unset := [key for key in (*_FILTERS, "repetition_penalty") if key not in ledger.unread]:
        ledger.note(
            f"its server would fill {', '.join(unset)} from the model's generation config, where this profile is "
            "neutral; `decode profile import --from-model NAME` shows those values"
        )


def _read_filters(ledger: Conversion) -> None:
    filters = ledger.take_each(_FILTERS)
    if filters["temperature"] == 0:
        ledger.result["strategy"] = "greedy"
        return
    if 0 < filters["temperature"] < _LEAST_TEMPERATURE:
        filters["temperature"] = _LEAST_TEMPERATURE
        ledger.note(_RAISED)
    if filters["temperature"] > openai.MAX_TEMPERATURE:
        ledger.note(f"its newer releases refuse a temperature above {openai.MAX_TEMPERATURE}")
    if filters["top_k"] == -1:
        filters["top_k"] = 0
    ledger.result.update(filters, strategy="sample", order=list(_FILTERS))


def _read_lengths(ledger: Conversion) -> None:
    result = ledger.result
    unlimited = "messages" in ledger.unread or "max_tokens" in ledger.nulls
    most = ledger.take_first("max_completion_tokens", "max_tokens", default=ENDLESS if unlimited else 16)
    result["max_new_tokens"] = most
    result["min_new_tokens"] = ledger.take("min_tokens", 0)
    if ledger.take("ignore_eos", False):
        result["min_new_tokens"] = most
        ledger.note("with ignore_eos it writes EOS and goes on; here EOS is never chosen")
        if result["stop_strings"] or result["stop_token_ids"]:
            ledger.lose("ignore_eos", "here a minimum length suspends stops too")


def _read_constraint(ledger: Conversion) -> None:
    for kind, value in ledger.take("structured_outputs", {}).items():
        if kind == "grammar" and isinstance(value, str):
            ledger.result["grammar"] = gbnf.respell(value)
        elif kind in _CONSTRAINTS:
            ledger.result[_CONSTRAINTS[kind]] = value
        elif value:
            ledger.lose(f"structured_outputs.{kind}", "no such constraint")


def from_profile(ledger: Conversion, profile: Profile) -> None:
    """Neutral values are written too, or its server would fill them from the model's generation config."""
    result = ledger.result
    chat.write_prompt(ledger, profile)
    openai.write_sampling(ledger)
    ledger.carry(min_p=0.0, top_k=0, repetition_penalty=1.0)
    result["min_tokens"] = ledger.take("min_new_tokens", 0)
    if result["top_p"] == 0:  # It refuses 0, which keeps one token here.
        result.update(top_p=1.0, top_k=1)
    if result["temperature"] == 0:  # It refuses several greedy outputs.
        result["n"] = 1
    if 0 < result["temperature"] < _LEAST_TEMPERATURE:
        ledger.note(_RAISED)

    ledger.carry_if_set("skip_special_tokens")
    if "thinking_budget" in ledger.unread:
        ledger.carry_if_set("thinking_budget", "thinking_token_budget")
        ledger.note("its server needs a reasoning configuration for a thinking budget, which also names the tags")
    openai.write_biases(ledger)
    _write_bad_words(ledger)
    _write_stop_ids(ledger)
    _write_constraint(ledger)
    check_order(ledger, profile, _ORDER)


def _write_bad_words(ledger: Conversion) -> None:
    words = ledger.take("bad_words", [])
    texts = [word for word in words if isinstance(word, str)]
    if texts:
        ledger.result["bad_words"] = texts
    if len(texts) < len(words):
        ledger.lose("bad_words", "it takes no ids in a row")


def _write_stop_ids(ledger: Conversion) -> None:
    stops = [stop if isinstance(stop, list) else [stop] for stop in ledger.take("stop_token_ids", [])]
    single = [ids[0] for ids in stops if len(ids) == 1]
    if single:
        ledger.result["stop_token_ids"] = single
    if len(single) < len(stops):
        ledger.lose("stop_token_ids", "it takes no ids in a row")


def _write_constraint(ledger: Conversion) -> None:
    for kind, key in _CONSTRAINTS.items():
        if key in ledger.unread:
            value = take_schema(ledger) if kind == "json" else ledger.take(key)
            ledger.result["structured_outputs"] = {kind: value}
