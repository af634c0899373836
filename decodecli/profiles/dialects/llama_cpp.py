"""The body of a request to llama.cpp's server."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from decodecli.profiles.dialects import chat, gbnf, request, shared
from decodecli.profiles.dialects.conversion import Conversion
from decodecli.profiles.dialects.shared import (
    COUNT_PENALTIES,
    DRY,
    DRY_BREAKERS,
    LLAMA_CPP_WINDOW,
    MIROSTAT,
    NO_LIMIT,
    XTC,
    check_order,
    stage_order,
)
from decodecli.profiles.profile import Profile
from decodecli.stages.logit_bias import as_id_or_text


class _Sampler(NamedTuple):
    letter: str
    stages: list[str]


# The samplers are listed in llama.cpp's default order.
_SAMPLERS = {
    "penalties": _Sampler("e", ["repetition_penalty", *COUNT_PENALTIES]),
    "dry": _Sampler("d", ["dry_multiplier"]),
    "top_n_sigma": _Sampler("s", ["top_n_sigma"]),
    "top_k": _Sampler("k", ["top_k"]),
    "typ_p": _Sampler("y", ["typical_p"]),
    "top_p": _Sampler("p", ["top_p"]),
    "min_p": _Sampler("m", ["min_p"]),
    "xtc": _Sampler("x", ["xtc_probability"]),
    "temperature": _Sampler("t", ["temperature", "dynatemp_high"]),
}
_DEFAULT_SAMPLERS = list(_SAMPLERS)
_SAMPLERS["adaptive_p"] = _Sampler("a", [])  # This sampler runs last wherever it is listed, as in decode.
_ALIASES = {"typical_p": "typ_p", "typical": "typ_p", "typ": "typ_p", "temp": "temperature", "nucleus": "top_p"}
_BEFORE_ALL = ["logit_bias", "suppress_tokens", "bad_words", "min_new_tokens"]
_NO_SEED = 2**32 - 1


def differences(profile: Profile) -> Iterator[str]:
    settings = profile.changed
    if "dry_multiplier" in settings:
        breakers = profile.settings["dry_sequence_breakers"]
        if long := [repr(breaker) for breaker in breakers if len(breaker) > 1]:
            yield f"llama.cpp's DRY finds {', '.join(long)} across tokens, but decode finds a breaker only within one"
    if "thinking_budget" in settings:
        yield "llama.cpp's thinking budget applies only in a chat, with the tags of the model's template"
    reshapes = any(stage.sampling and stage.key != "temperature" for stage in profile.active_stages)
    if reshapes and settings.keys() & {"json_schema", "grammar", "choices"}:
        yield "llama.cpp applies filters before the constraint and decode after it, so the probabilities differ"


def to_profile(conversion: Conversion) -> None:
    ignored = "llama.cpp's server ignores this command-line spelling; write"
    conversion.lose_if_set(temp=f"{ignored} temperature", typical=f"{ignored} typical_p")
    _read_samplers(conversion)
    _read_ending(conversion)
    _read_biases(conversion)
    if (seed := conversion.take("seed", -1)) not in (-1, _NO_SEED):
        conversion.result["seed"] = seed
    conversion.result["num_return_sequences"] = conversion.take_first("n_cmpl", "n", default=1)
    conversion.result["grammar"] = gbnf.respell(conversion.take("grammar", "")) or None
    conversion.copy(json_schema=None)
    if (budget := conversion.take("thinking_budget_tokens", -1)) >= 0:
        conversion.result["thinking_budget"] = budget
    chat.read_prompt(conversion, always_continues=True)


def _read_samplers(conversion: Conversion) -> None:
    temperature = conversion.take("temperature", 0.8)
    adaptive = conversion.take_each({"adaptive_target": -1, "adaptive_decay": shared.ADAPTIVE_DECAY})
    keys_of = {
        "penalties": shared.read_penalties_as_llama_cpp(conversion),
        "dry": _dry_keys(conversion),
        "top_n_sigma": {"top_n_sigma": max(conversion.take("top_n_sigma", -1), 0)},
        "top_k": {"top_k": max(conversion.take("top_k", 40), 0)},
        "typ_p": {"typical_p": min(conversion.take("typical_p", 1.0), 1)},
        "top_p": {"top_p": min(conversion.take("top_p", 0.95), 1)},
        "min_p": {"min_p": max(conversion.take("min_p", 0.05), 0)},
        "xtc": conversion.take_each(XTC),
        "temperature": _temperature_keys(conversion, temperature),
        "adaptive_p": adaptive if adaptive["adaptive_target"] >= 0 else {},
    }
    names = _sampler_names(conversion)
    mirostat_version = conversion.take("mirostat", 0)
    mirostat_keys = conversion.take_each(MIROSTAT)
    if mirostat_version == 2:  # With Mirostat, llama.cpp runs no other sampler but a fixed temperature.
        conversion.result.update(strategy="mirostat", temperature=max(temperature, 0), **mirostat_keys)
        return
    if mirostat_version:
        conversion.lose("mirostat", "decode has only version 2")
    conversion.result.update(strategy="sample", order=_stages_of(names))
    for name in names:
        conversion.result |= keys_of[name]


def _dry_keys(conversion: Conversion) -> dict[str, Any]:
    keys = conversion.take_each(DRY)
    breakers = [breaker for breaker in conversion.take("dry_sequence_breakers", DRY_BREAKERS) if breaker != ""]
    if keys["dry_multiplier"] and "dry_penalty_last_n" not in conversion.pending:
        conversion.note(f"llama.cpp's DRY window is {LLAMA_CPP_WINDOW}; to match older servers, set dry_window: 0")
    window = shared.read_llama_cpp_window(conversion, "dry_penalty_last_n")
    return {} if window is None else keys | {"dry_sequence_breakers": breakers, "dry_window": window}


def _temperature_keys(conversion: Conversion, temperature: float) -> dict[str, Any]:
    spread = conversion.take("dynatemp_range", 0.0)
    exponent = conversion.take("dynatemp_exponent", 1)
    if spread <= 0:
        return {"temperature": max(temperature, 0)}
    return {
        "dynatemp_low": round(max(temperature - spread, 0), 12),
        "dynatemp_high": round(temperature + spread, 12),
        "dynatemp_exponent": exponent,
    }


def _sampler_names(conversion: Conversion) -> list[str]:
    """The samplers that are on. A request lists their names, or gives a string with one letter for each."""
    given = conversion.take("samplers", _DEFAULT_SAMPLERS, list, str)
    if isinstance(given, str):
        names = _names_of_letters(conversion, given)
    else:
        names = [_usual_name(conversion, str(name)) for name in given]
    for name in dict.fromkeys(names):
        if name not in _SAMPLERS:
            conversion.lose(f"samplers: {name}", "no such stage")
        elif names.count(name) > 1:
            conversion.lose(f"samplers: {name}", "the sampler is repeated")
    return [name for name in dict.fromkeys(names) if name in _SAMPLERS]


def _names_of_letters(conversion: Conversion, letters: str) -> list[str]:
    name_of = {sampler.letter: name for name, sampler in _SAMPLERS.items()}
    names = [name_of[letter] for letter in letters if letter in name_of]
    if len(set(names)) < len(letters):
        reason = "llama.cpp reads a string as one letter a sampler, and some are unknown or repeated; give a list"
        conversion.lose(f"samplers: {letters}", reason)
    elif letters in _SAMPLERS or letters in _ALIASES:
        conversion.note(f"llama.cpp reads samplers: {letters} as letters, which stand for {', '.join(names)}")
    return list(dict.fromkeys(names))


def _usual_name(conversion: Conversion, given: str) -> str:
    name = given.replace("-", "_")
    name = _ALIASES.get(name, name)
    if name != given and name in _SAMPLERS:
        conversion.note(f"samplers: {given} is read as {name}; older servers skip that spelling")
    return name


def _stages_of(names: list[str]) -> list[str]:
    return [key for name in names for key in _SAMPLERS[name].stages]


def _read_ending(conversion: Conversion) -> None:
    result = conversion.result
    most = conversion.take_first("n_predict", "max_completion_tokens", "max_tokens", default=-1)
    result["max_new_tokens"] = NO_LIMIT if most < 0 else most
    request.read_stops(conversion)
    if conversion.take("ignore_eos", False):
        result["min_new_tokens"] = result["max_new_tokens"]
        if result.get("stop_strings"):
            conversion.lose("ignore_eos", "decode's minimum length suspends stops too")


def _read_biases(conversion: Conversion) -> None:
    pairs = conversion.take("logit_bias", [], list, dict)
    if isinstance(pairs, dict):
        pairs = [[as_id_or_text(name), bias] for name, bias in pairs.items()]
    biases: dict[str, float] = {}
    banned = []
    for pair in pairs:
        match pair:
            case [int(token), False]:
                banned.append(token)
            # A profile can ban only ids, and it would read a text of digits as an id.
            case [str(text), int(bias) | float(bias)] if bias is False or isinstance(as_id_or_text(text), int):
                conversion.lose(f"logit_bias: {text!r}", "give its ids")
            case [int(token) | str(token), int(bias) | float(bias)]:
                biases[str(token)] = biases.get(str(token), 0) + bias
            case _:
                raise conversion.invalid("logit_bias", "should hold pairs such as [13, -2.0] or [13, false]")
    conversion.result.update(logit_bias=biases, suppress_tokens=banned)


def from_profile(conversion: Conversion, profile: Profile) -> None:
    result = conversion.result
    chat.write_prompt(conversion, profile)
    strategy = shared.take_strategy(conversion, also=["mirostat"])
    conversion.copy(temperature=1.0)
    if strategy == "mirostat":  # With Mirostat, llama.cpp runs no other sampler but a fixed temperature.
        result["mirostat"] = 2
        conversion.copy(**MIROSTAT)
    else:
        _write_samplers(conversion, profile)
    if strategy == "greedy":
        result["temperature"] = 0.0

    _write_ending(conversion)
    _write_biases(conversion)
    shared.write_seed(conversion, _NO_SEED)
    conversion.copy_if_set("thinking_budget", "thinking_budget_tokens")
    if gbnf.is_gbnf(conversion.pending.get("grammar", "")):
        conversion.copy(grammar="")
    if "choices" in conversion.pending:
        result["grammar"] = gbnf.one_of(conversion.take("choices"))
    conversion.lose_if_set(grammar="llama.cpp takes GBNF, not Lark", regex="write it as a grammar in GBNF")
    if "json_schema" in conversion.pending:
        result["json_schema"] = shared.take_schema(conversion)
    if "num_return_sequences" in conversion.pending:
        result["n_cmpl"] = conversion.take("num_return_sequences")
        conversion.note(f"llama.cpp needs a slot for each output; start it with --parallel {result['n_cmpl']} or more")
    conversion.lose_if_set(skip_special_tokens="in llama.cpp it is the server's flag --special")


def write_fields(conversion: Conversion, profile: Profile) -> None:
    """Write all of a request but its prompt, and also turn off what only the server's own flags could turn on."""
    from_profile(conversion, profile)
    conversion.result.setdefault("ignore_eos", False)


def _write_samplers(conversion: Conversion, profile: Profile) -> None:
    shared.write_penalties_as_llama_cpp(conversion)
    _write_dry(conversion)
    conversion.copy(top_n_sigma=-1, top_k=0, top_p=1.0, min_p=0.0, typical_p=1.0, **XTC)
    conversion.result.update(mirostat=0, dynatemp_range=0.0)
    if "dynatemp_high" in conversion.pending:
        _write_dynamic_temperature(conversion)

    name_of = {key: name for name, sampler in _SAMPLERS.items() for key in sampler.stages}
    used = [name_of[key] for key in stage_order(profile) if key in name_of]
    # Greedy decoding is a temperature of 0, so that sampler is always named.
    names = list(dict.fromkeys([*used, "temperature"]))
    if "adaptive_target" in conversion.pending:
        conversion.copy(adaptive_target=-1, adaptive_decay=shared.ADAPTIVE_DECAY)
        names.append("adaptive_p")
    conversion.result["samplers"] = names
    check_order(conversion, profile, [*_BEFORE_ALL, *_stages_of(names)])


def _write_dry(conversion: Conversion) -> None:
    result = conversion.result
    conversion.copy(**DRY)
    # llama.cpp's server refuses an empty list, and skips an empty breaker.
    result["dry_sequence_breakers"] = conversion.take("dry_sequence_breakers", DRY_BREAKERS) or [""]
    window = conversion.take("dry_window", NO_LIMIT)
    result["dry_penalty_last_n"] = window if result["dry_multiplier"] else 0


def _write_dynamic_temperature(conversion: Conversion) -> None:
    if conversion.result["temperature"] != 1:
        conversion.lose("temperature", "llama.cpp's dynamic temperature replaces it")
    low = conversion.take("dynatemp_low", 0.0)
    high = conversion.take("dynatemp_high")
    conversion.result["temperature"] = round((low + high) / 2, 12)
    conversion.result["dynatemp_range"] = round((high - low) / 2, 12)
    conversion.copy(dynatemp_exponent=1.0)


def _write_ending(conversion: Conversion) -> None:
    result = conversion.result
    never_ends = conversion.pending.get("min_new_tokens") == conversion.pending.get("max_new_tokens", 64)
    result["n_predict"] = shared.take_length(conversion, unlimited=-1)
    result["stop"] = conversion.take("stop_strings", [])
    if never_ends and not result["stop"]:
        conversion.drop(["min_new_tokens"])
        result["ignore_eos"] = True


def _write_biases(conversion: Conversion) -> None:
    biases = [[as_id_or_text(name), bias] for name, bias in conversion.take("logit_bias", {}).items()]
    bans = [[token, False] for token in shared.take_banned_ids(conversion)]
    conversion.result["logit_bias"] = biases + bans
    conversion.lose_if_set(bad_words="llama.cpp bans single ids only")
