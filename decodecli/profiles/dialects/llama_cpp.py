"""The body of a request to llama.cpp's server."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from decodecli.decoding.stages.logit_bias import as_id_or_text
from decodecli.errors import DecodeError
from decodecli.profiles.dialects import chat, gbnf, shared
from decodecli.profiles.dialects.conversion import Conversion
from decodecli.profiles.dialects.order import check_order, stage_order
from decodecli.profiles.dialects.shared import COUNTING, DRY, DRY_BREAKERS, ENDLESS, MIROSTAT, XTC
from decodecli.profiles.profile import Profile


class _Sampler(NamedTuple):
    letter: str
    stages: list[str]


# In their default order.
_SAMPLERS = {
    "penalties": _Sampler("e", ["repetition_penalty", *COUNTING]),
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
_SAMPLERS["adaptive_p"] = _Sampler("a", [])  # It runs last wherever it is named, as ours does.
_ALIASES = {"typical_p": "typ_p", "typical": "typ_p", "typ": "typ_p", "temp": "temperature", "nucleus": "top_p"}
# Its command line's spellings, with those of a request.
_FLAGS = {"temp": "temperature", "typical": "typical_p"}
_BEFORE_ALL = ["logit_bias", "suppress_tokens", "bad_words", "min_new_tokens"]
_INERT = [
    *("model", "stream", "stream_options", "cache_prompt", "id_slot", "n_probs", "n_keep", "n_discard"),
    *("return_tokens", "timings_per_token", "post_sampling_probs", "response_fields"),
]
_DEFAULT_WINDOW = 64
_NO_SEED = 2**32 - 1


def differences(profile: Profile) -> Iterator[str]:
    settings = profile.changed
    if "dry_multiplier" in settings:
        breakers = profile.settings["dry_sequence_breakers"]
        if long := [repr(breaker) for breaker in breakers if len(breaker) > 1]:
            yield f"its DRY finds {', '.join(long)} across tokens; here a breaker counts only within one token"
    if "thinking_budget" in settings:
        yield "its thinking budget holds only in a chat, with the tags of the model's template"
    reshapes = any(stage.sampling and stage.key != "temperature" for stage in profile.active_stages)
    if reshapes and settings.keys() & {"json_schema", "grammar"}:
        yield "it filters before it asks the constraint, and here the constraint comes first, so the chances differ"


def to_profile(ledger: Conversion) -> None:
    for flag, key in _FLAGS.items():
        if flag in ledger.unread:
            ledger.lose(flag, f"its server ignores that spelling; write {key}")
    _read_samplers(ledger)
    _read_ending(ledger)
    _read_biases(ledger)
    if (seed := ledger.take("seed", -1)) not in (-1, _NO_SEED):
        ledger.result["seed"] = seed
    ledger.result["num_return_sequences"] = ledger.take_first("n_cmpl", "n", default=1)
    ledger.result["grammar"] = gbnf.respell(ledger.take("grammar", "")) or None
    ledger.carry(json_schema=None)
    if (budget := ledger.take("thinking_budget_tokens", -1)) >= 0:
        ledger.result["thinking_budget"] = budget

    # Its server writes on from the assistant's last message without being asked.
    continues = ledger.take("continue_final_message", False)
    chat.read_prompt(ledger, continues=True)
    ledger.drop(_INERT)
    ledger.drop_neutral(add_generation_prompt=not continues)
    ledger.drop_neutral(min_keep=0, n_indent=0, t_max_predict_ms=0, lora=[])
    ledger.drop_neutral(min_keep=1)


def _read_samplers(ledger: Conversion) -> None:
    temperature = ledger.take("temperature", 0.8)
    keys_of = {
        "penalties": _penalty_keys(ledger),
        "dry": _dry_keys(ledger),
        "top_n_sigma": {"top_n_sigma": max(ledger.take("top_n_sigma", -1), 0)},
        "top_k": {"top_k": max(ledger.take("top_k", 40), 0)},
        "typ_p": {"typical_p": min(ledger.take("typical_p", 1.0), 1)},
        "top_p": {"top_p": min(ledger.take("top_p", 0.95), 1)},
        "min_p": {"min_p": max(ledger.take("min_p", 0.05), 0)},
        "xtc": ledger.take_each(XTC),
        "temperature": _temperature_keys(ledger, temperature),
        "adaptive_p": _adaptive_keys(ledger),
    }
    names = _sampler_names(ledger)
    mirostat_version = ledger.take("mirostat", 0)
    mirostat_keys = ledger.take_each(MIROSTAT)
    if mirostat_version == 2:  # Only the fixed temperature runs beside it.
        ledger.result.update(strategy="mirostat", temperature=max(temperature, 0), **mirostat_keys)
        return
    if mirostat_version:
        ledger.lose("mirostat", "only version 2 is offered")
    ledger.result.update(strategy="sample", order=_stages_of(names))
    for name in names:
        ledger.result |= keys_of[name]


def _adaptive_keys(ledger: Conversion) -> dict[str, Any]:
    keys = ledger.take_each({"adaptive_target": -1, "adaptive_decay": shared.ADAPTIVE_DECAY})
    return keys if keys["adaptive_target"] >= 0 else {}


def _penalty_keys(ledger: Conversion) -> dict[str, Any]:
    keys = {"repetition_penalty": ledger.take("repeat_penalty", 1.0), **ledger.take_each(COUNTING)}
    window = _take_window(ledger, "repeat_last_n")
    if window is None:
        return {}
    return keys | {"repetition_window": window, "count_window": window, "count_prompt": True}


def _dry_keys(ledger: Conversion) -> dict[str, Any]:
    keys = ledger.take_each(DRY)
    breakers = [breaker for breaker in ledger.take("dry_sequence_breakers", DRY_BREAKERS) if breaker != ""]
    if keys["dry_multiplier"] and "dry_penalty_last_n" not in ledger.unread:
        ledger.note(f"its DRY window is {_DEFAULT_WINDOW}; for older servers, which see everything, set dry_window: 0")
    window = _take_window(ledger, "dry_penalty_last_n")
    if window is None:
        return {}
    return keys | {"dry_sequence_breakers": breakers, "dry_window": window}


def _take_window(ledger: Conversion, key: str) -> int | None:
    """None if the window turns its penalty off, and 0 if it is the whole text."""
    window: int = ledger.take(key, _DEFAULT_WINDOW)
    if window == 0:
        return None
    return window if 0 < window < ENDLESS else 0


def _temperature_keys(ledger: Conversion, temperature: float) -> dict[str, Any]:
    spread = ledger.take("dynatemp_range", 0.0)
    exponent = ledger.take("dynatemp_exponent", 1)
    if spread <= 0:
        return {"temperature": max(temperature, 0)}
    return {
        "dynatemp_low": round(max(temperature - spread, 0), 12),
        "dynatemp_high": round(temperature + spread, 12),
        "dynatemp_exponent": exponent,
    }


def _sampler_names(ledger: Conversion) -> list[str]:
    """A list of names, or a string with a letter for each. A sampler that is not named is off."""
    given = ledger.take("samplers", _DEFAULT_SAMPLERS, list, str)
    if isinstance(given, str):
        names = _names_of_letters(ledger, given)
    else:
        names = [_usual_name(ledger, str(name)) for name in given]
    for name in dict.fromkeys(names):
        if name not in _SAMPLERS:
            ledger.lose(f"samplers: {name}", "no such stage")
        elif names.count(name) > 1:
            ledger.lose(f"samplers: {name}", "it is repeated")
    return [name for name in dict.fromkeys(names) if name in _SAMPLERS]


def _names_of_letters(ledger: Conversion, letters: str) -> list[str]:
    name_of = {sampler.letter: name for name, sampler in _SAMPLERS.items()}
    names = [name_of[letter] for letter in letters if letter in name_of]
    if len(set(names)) < len(letters):
        reason = "its server reads a string as one letter a sampler, and some are unknown or repeated; give a list"
        ledger.lose(f"samplers: {letters}", reason)
    elif letters in _SAMPLERS or letters in _ALIASES:
        ledger.note(f"its server reads samplers: {letters} as letters, which stand for {', '.join(names)}")
    return list(dict.fromkeys(names))


def _usual_name(ledger: Conversion, given: str) -> str:
    name = given.replace("-", "_")
    name = _ALIASES.get(name, name)
    if name != given and name in _SAMPLERS:
        ledger.note(f"samplers: {given} is read as {name}; older servers skip that spelling")
    return name


def _stages_of(names: list[str]) -> list[str]:
    return [key for name in names for key in _SAMPLERS[name].stages]


def _read_ending(ledger: Conversion) -> None:
    result = ledger.result
    most = ledger.take_first("n_predict", "max_completion_tokens", "max_tokens", default=-1)
    result["max_new_tokens"] = ENDLESS if most < 0 else most
    result["stop_strings"] = ledger.take("stop", None, str, list)
    if ledger.take("ignore_eos", False):
        result["min_new_tokens"] = result["max_new_tokens"]
        if result["stop_strings"]:
            ledger.lose("ignore_eos", "here a minimum length suspends stops too")


def _read_biases(ledger: Conversion) -> None:
    pairs = ledger.take("logit_bias", [], list, dict)
    if isinstance(pairs, dict):
        pairs = [[as_id_or_text(name), bias] for name, bias in pairs.items()]
    biases: dict[str, float] = {}
    banned = []
    for pair in pairs:
        match pair:
            case [int(token), False]:
                banned.append(token)
            # Here only ids can be banned, and a text of digits would be read as an id.
            case [str(text), int(bias) | float(bias)] if bias is False or isinstance(as_id_or_text(text), int):
                ledger.lose(f"logit_bias: {text!r}", "give its ids")
            case [int(token) | str(token), int(bias) | float(bias)]:
                biases[str(token)] = biases.get(str(token), 0) + bias
            case _:
                raise DecodeError(f"{ledger.origin}: logit_bias should hold pairs such as [13, -2.0] or [13, false]")
    ledger.result.update(logit_bias=biases, suppress_tokens=banned)


def from_profile(ledger: Conversion, profile: Profile) -> None:
    result = ledger.result
    chat.write_prompt(ledger, profile)
    strategy = shared.take_strategy(ledger, also=["mirostat"])
    ledger.carry(temperature=1.0)
    if strategy == "mirostat":  # Only the fixed temperature runs beside it.
        result["mirostat"] = 2
        ledger.carry(**MIROSTAT)
    else:
        _write_samplers(ledger, profile)
    if strategy == "greedy":
        result["temperature"] = 0.0

    _write_ending(ledger)
    _write_biases(ledger)
    shared.write_seed(ledger, _NO_SEED)
    ledger.carry_if_set("thinking_budget", "thinking_budget_tokens")
    if gbnf.is_gbnf(ledger.unread.get("grammar", "")):
        ledger.carry(grammar="")
    if "json_schema" in ledger.unread:
        result["json_schema"] = shared.take_schema(ledger)
    if "num_return_sequences" in ledger.unread:
        result["n_cmpl"] = ledger.take("num_return_sequences")
        ledger.note(f"its server needs a slot for each output; start it with --parallel {result['n_cmpl']} or more")


def _write_samplers(ledger: Conversion, profile: Profile) -> None:
    shared.write_penalties_as_llama_cpp(ledger)
    _write_dry(ledger)
    ledger.carry(top_n_sigma=-1, top_k=0, top_p=1.0, min_p=0.0, typical_p=1.0, **XTC)
    ledger.result.update(mirostat=0, dynatemp_range=0.0)
    if "dynatemp_high" in ledger.unread:
        _write_dynamic_temperature(ledger)

    name_of = {key: name for name, sampler in _SAMPLERS.items() for key in sampler.stages}
    used = [name_of[key] for key in stage_order(profile) if key in name_of]
    # Greedy decoding is a temperature of 0, so that sampler is always named.
    names = list(dict.fromkeys([*used, "temperature"]))
    if "adaptive_target" in ledger.unread:
        ledger.carry(adaptive_target=-1, adaptive_decay=shared.ADAPTIVE_DECAY)
        names.append("adaptive_p")
    ledger.result["samplers"] = names
    check_order(ledger, profile, [*_BEFORE_ALL, *_stages_of(names)])


def _write_dry(ledger: Conversion) -> None:
    result = ledger.result
    ledger.carry(**DRY)
    # Its server refuses an empty list, and skips an empty breaker.
    result["dry_sequence_breakers"] = ledger.take("dry_sequence_breakers", DRY_BREAKERS) or [""]
    window = ledger.take("dry_window", ENDLESS)
    result["dry_penalty_last_n"] = window if result["dry_multiplier"] else 0


def _write_dynamic_temperature(ledger: Conversion) -> None:
    if ledger.result["temperature"] != 1:
        ledger.lose("temperature", "there a dynamic temperature replaces it")
    low = ledger.take("dynatemp_low", 0.0)
    high = ledger.take("dynatemp_high")
    ledger.result["temperature"] = round((low + high) / 2, 12)
    ledger.result["dynatemp_range"] = round((high - low) / 2, 12)
    ledger.carry(dynatemp_exponent=1.0)


def _write_ending(ledger: Conversion) -> None:
    result = ledger.result
    result["n_predict"] = ledger.take("max_new_tokens", 64)
    result["stop"] = ledger.take("stop_strings", [])
    if ledger.unread.get("min_new_tokens") == result["n_predict"] and not result["stop"]:
        ledger.drop(["min_new_tokens"])
        result["ignore_eos"] = True


def _write_biases(ledger: Conversion) -> None:
    biases = [[as_id_or_text(name), bias] for name, bias in ledger.take("logit_bias", {}).items()]
    bans = [[token, False] for token in shared.take_banned_ids(ledger)]
    ledger.result["logit_bias"] = biases + bans
    if "bad_words" in ledger.unread:
        ledger.lose("bad_words", "it bans single ids only")
