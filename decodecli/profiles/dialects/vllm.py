"""vLLM's `SamplingParams`, or the body of a request to its server."""

from decodecli.profiles.dialects import chat, openai, request
from decodecli.profiles.dialects.conversion import Conversion
from decodecli.profiles.dialects.shared import COUNT_PENALTIES, NO_LIMIT, check_order, take_schema
from decodecli.profiles.profile import Profile

_PENALTIES = {"repetition_penalty": 1.0, **COUNT_PENALTIES}
_FILTERS = {"temperature": 1.0, "min_p": 0.0, "top_k": 0, "top_p": 1.0}
_ORDER = ["bad_words", "min_new_tokens", "suppress_tokens", "logit_bias", *_PENALTIES, *_FILTERS]
_MIN_TEMPERATURE = 0.01
_RAISED = f"vLLM raises a temperature between 0 and {_MIN_TEMPERATURE} to {_MIN_TEMPERATURE}"


def to_profile(conversion: Conversion) -> None:
    if unset := [key for key in (*_FILTERS, "repetition_penalty") if key not in conversion.pending]:
        conversion.note(
            f"vLLM's server would fill {', '.join(unset)} from the model's generation config, but this profile "
            "leaves them off; `decode profile import --from-model NAME` shows those values"
        )
    _read_filters(conversion)
    conversion.copy(**_PENALTIES, stop_token_ids=None, logit_bias=None, bad_words=None, skip_special_tokens=True)
    if (seed := conversion.take("seed", -1)) != -1:
        conversion.result["seed"] = seed
    unlimited = "messages" in conversion.pending or "max_tokens" in conversion.nulls
    chat.read_prompt(conversion)
    request.read_fields(conversion, default_length=NO_LIMIT if unlimited else request.DEFAULT_COMPLETION_TOKENS)
    if "select" in conversion.result:
        conversion.result["select"] = "logprob"  # vLLM ranks `best_of` by the sum, and OpenAI by the mean.


def _read_filters(conversion: Conversion) -> None:
    filters = conversion.take_each(_FILTERS)
    if filters["temperature"] == 0:
        conversion.result["strategy"] = "greedy"
        return
    if 0 < filters["temperature"] < _MIN_TEMPERATURE:
        filters["temperature"] = _MIN_TEMPERATURE
        conversion.note(_RAISED)
    if filters["temperature"] > openai.MAX_TEMPERATURE:
        conversion.note(f"newer releases of vLLM refuse a temperature above {openai.MAX_TEMPERATURE}")
    if filters["top_k"] == -1:
        filters["top_k"] = 0
    conversion.result.update(filters, strategy="sample", order=list(_FILTERS))


def from_profile(conversion: Conversion, profile: Profile) -> None:
    """Neutral values are written too, or vLLM's server would fill them from the model's generation config."""
    result = conversion.result
    chat.write_prompt(conversion, profile)
    if "tools" in result:  # A profile's tools only go to the chat template. By default, vLLM would also parse calls.
        result["tool_choice"] = "none"
    openai.write_sampling(conversion)
    conversion.copy(min_p=0.0, top_k=0, repetition_penalty=1.0)
    result["min_tokens"] = conversion.take("min_new_tokens", 0)
    if result["min_tokens"] >= NO_LIMIT:
        result.update(min_tokens=0, ignore_eos=True)
        conversion.note("with ignore_eos, vLLM generates EOS and continues, but decode never chooses EOS")
    if result["max_tokens"] is None:
        conversion.note("max_tokens is null, for no limit; /v1/completions may read that as 16, so give it a number")
    if result["top_p"] == 0:  # vLLM refuses 0, which in decode keeps one token.
        result.update(top_p=1.0, top_k=1)
    if result["temperature"] == 0:  # vLLM refuses several greedy outputs.
        result["n"] = 1
    if 0 < result["temperature"] < _MIN_TEMPERATURE:
        conversion.note(_RAISED)

    conversion.copy_if_set("skip_special_tokens")
    if "thinking_budget" in conversion.pending:
        conversion.copy_if_set("thinking_budget", "thinking_token_budget")
        conversion.note("vLLM applies a thinking budget only with a reasoning configuration, which also names the tags")
    openai.write_biases(conversion)
    _write_bad_words(conversion)
    _write_stop_ids(conversion)
    for kind, key in request.CONSTRAINTS.items():
        if key in conversion.pending:
            result["structured_outputs"] = {kind: take_schema(conversion) if kind == "json" else conversion.take(key)}
    check_order(conversion, profile, _ORDER)


def _write_bad_words(conversion: Conversion) -> None:
    words = conversion.take("bad_words", [])
    texts = [word for word in words if isinstance(word, str)]
    if texts:
        conversion.result["bad_words"] = texts
    if len(texts) < len(words):
        conversion.lose("bad_words", "vLLM takes no sequences of ids")


def _write_stop_ids(conversion: Conversion) -> None:
    stops = [stop if isinstance(stop, list) else [stop] for stop in conversion.take("stop_token_ids", [])]
    single = [ids[0] for ids in stops if len(ids) == 1]
    if single:
        conversion.result["stop_token_ids"] = single
    if len(single) < len(stops):
        conversion.lose("stop_token_ids", "vLLM takes no sequences of ids")
