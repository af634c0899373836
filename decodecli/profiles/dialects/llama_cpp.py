"""The body of a request to llama.cpp's server."""

import re
from collections.abc import Sequence
from typing import Any

from decodecli.decoding.stages.logit_bias import as_id_or_text
from decodecli.errors import DecodeError
from decodecli.profiles.dialects.ledger import (
    DRY,
    DRY_BREAKERS,
    ENDLESS,
    MIROSTAT,
    PENALTY_WINDOWS,
    XTC,
    Ledger,
    check_order,
    sampler_of,
    shared_window,
)

# Its samplers in their default order, each with its letter and our stages.
_SAMPLERS = {
    "penalties": ("e", ["repetition_penalty", "frequency_penalty", "presence_penalty"]),
    "dry": ("d", ["dry_multiplier"]),
    "top_n_sigma": ("s", ["top_n_sigma"]),
    "top_k": ("k", ["top_k"]),
    "typ_p": ("y", ["typical_p"]),
    "top_p": ("p", ["top_p"]),
    "min_p": ("m", ["min_p"]),
    "xtc": ("x", ["xtc_probability"]),
    "temperature": ("t", ["temperature", "dynatemp_high"]),
}
_ALIASES = {"typical_p": "typ_p", "typical": "typ_p", "typ": "typ_p", "temp": "temperature", "nucleus": "top_p"}
_BEFORE_ALL = ["logit_bias", "suppress_tokens", "bad_words", "min_new_tokens"]
_INERT = [
    *("model", "prompt", "messages", "stream", "cache_prompt", "id_slot", "n_probs", "n_keep", "n_discard"),
    *("return_tokens", "timings_per_token", "post_sampling_probs", "response_fields"),
]


def to_profile(ledger: Ledger) -> None:
    result, settings, mirostat = ledger.result, _stage_settings(ledger), ledger.take("mirostat", 0)
    order = [key for name in _samplers(ledger) for key in _SAMPLERS[name][1]]
    rates = {key: ledger.take(key, default) for key, default in MIROSTAT.items()}
    if mirostat == 2:  # it then runs no other sampler
        result.update(strategy="mirostat", temperature=settings["fixed temperature"], **rates)
    else:
        if mirostat:
            ledger.lose("mirostat", "only version 2 is offered")
        result.update(strategy="sample", order=order)
        for key in order:
            result |= settings[key]

    most = ledger.take("n_predict", ledger.take("max_tokens", -1))
    result.update(max_new_tokens=ENDLESS if most < 0 else most, stop_strings=ledger.take("stop", None, str, list))
    if ledger.take("ignore_eos", False):
        result["min_new_tokens"] = result["max_new_tokens"]
        if result["stop_strings"]:
            ledger.lose("ignore_eos", "here a minimum length suspends stops too")
    seed = ledger.take("seed", -1)
    result.update(seed=None if seed in (-1, 2**32 - 1) else seed, num_return_sequences=ledger.take("n_cmpl", 1))
    result.update(grammar=ledger.take("grammar", "") or None, json_schema=ledger.take("json_schema"))
    _read_biases(ledger)
    ledger.drop(_INERT)
    ledger.drop_neutral(min_keep=0, n_indent=0, t_max_predict_ms=0, lora=[], adaptive_target=-1)
    ledger.drop_neutral(min_keep=1)


def _stage_settings(ledger: Ledger) -> dict[str, Any]:
    """For each of our stages, the keys that it would get."""
    take = ledger.take
    window, dry_window = take("repeat_last_n", 64), take("dry_penalty_last_n", -1)  # 0 is off; -1 is everything
    counting = {"count_prompt": True, "count_window": max(window, 0)}
    penalties = {
        "repetition_penalty": {"repetition_penalty": take("repeat_penalty", 1.0), "repetition_window": max(window, 0)},
        **{key: {key: take(key, 0.0), **counting} for key in ("frequency_penalty", "presence_penalty")},
    }
    dry = {key: take(key, default) for key, default in DRY.items()}
    dry |= {"dry_sequence_breakers": take("dry_sequence_breakers", DRY_BREAKERS), "dry_window": max(dry_window, 0)}
    temperature, spread = take("temperature", take("temp", 0.8)), take("dynatemp_range", 0.0)
    dynamic = {"dynatemp_low": max(temperature - spread, 0), "dynatemp_high": round(temperature + spread, 12)}
    dynamic |= {"dynatemp_low": round(dynamic["dynatemp_low"], 12), "dynatemp_exponent": take("dynatemp_exponent", 1)}
    return {
        **{key: keys if window else {} for key, keys in penalties.items()},
        "dry_multiplier": dry if dry_window else {},
        "top_n_sigma": {"top_n_sigma": max(take("top_n_sigma", -1), 0)},
        "top_k": {"top_k": max(take("top_k", 40), 0)},
        "typical_p": {"typical_p": min(take("typical_p", take("typical", 1.0)), 1)},
        "top_p": {"top_p": min(take("top_p", 0.95), 1)},
        "min_p": {"min_p": max(take("min_p", 0.05), 0)},
        "xtc_probability": {key: take(key, default) for key, default in XTC.items()},
        "temperature": {} if spread > 0 else {"temperature": max(temperature, 0)},
        "dynatemp_high": dynamic if spread > 0 else {},
        "fixed temperature": max(temperature, 0),
    }


def _samplers(ledger: Ledger) -> list[str]:
    """A list of names, names between semicolons, or a letter for each. One that is not named is off."""
    given = ledger.take("samplers", list(_SAMPLERS), list, str)
    letters = {letter: name for name, (letter, _) in _SAMPLERS.items()}
    if isinstance(given, str):
        given = (
            [letters[one] for one in given]
            if set(given) <= set(letters) and given != "temp"
            else re.split(" *[;,] *", given)
        )
    names = [_ALIASES.get(name, name) for name in (str(one).replace("-", "_") for one in given)]
    for name in names:
        if name not in _SAMPLERS or names.count(name) > 1:
            ledger.lose(f"samplers: {name}", "it is repeated" if name in _SAMPLERS else "no such stage")
    return [name for name in dict.fromkeys(names) if name in _SAMPLERS]


def _read_biases(ledger: Ledger) -> None:
    given, biases, banned = ledger.take("logit_bias", [], list, dict), dict[str, float](), []
    for entry in [[as_id_or_text(name), bias] for name, bias in given.items()] if isinstance(given, dict) else given:
        match entry:
            case [int(token), False]:
                banned.append(token)
            case [str(text), bool() | int() | float()] if isinstance(as_id_or_text(text), int) or entry[1] is False:
                ledger.lose(f"logit_bias: {text!r}", "give its ids")
            case [int(token) | str(token), int(bias) | float(bias)]:
                biases[str(token)] = biases.get(str(token), 0) + bias
            case _:
                raise DecodeError(f"{ledger.origin}: logit_bias should hold pairs such as [13, -2.0] or [13, false]")
    ledger.result.update(logit_bias=biases, suppress_tokens=banned)


def from_profile(ledger: Ledger, order: Sequence[str]) -> None:
    result, strategy = ledger.result, sampler_of(ledger, ["mirostat"])
    ledger.carry(temperature=1.0)
    if strategy == "mirostat":  # which there follows the temperature alone
        result["mirostat"] = 2
        ledger.carry(**MIROSTAT)
    else:
        _write_samplers(ledger, order)
    if strategy == "greedy":
        result["temperature"] = 0.0

    result.update(n_predict=ledger.take("max_new_tokens", 64), stop=ledger.take("stop_strings", []))
    if ledger.unread.get("min_new_tokens") == result["n_predict"] and not result["stop"]:
        result["ignore_eos"] = bool(ledger.take("min_new_tokens"))
    words = [word[0] if isinstance(word, list) and len(word) == 1 else word for word in ledger.take("bad_words", [])]
    if not all(isinstance(word, int) for word in words):
        ledger.lose("bad_words", "it bans single ids only")
    banned = [token for token in (*ledger.take("suppress_tokens", []), *words) if isinstance(token, int)]
    result["logit_bias"] = [[as_id_or_text(name), bias] for name, bias in ledger.take("logit_bias", {}).items()]
    result["logit_bias"] += [[token, False] for token in banned]
    if "::=" in ledger.unread.get("grammar", ""):  # GBNF
        ledger.carry(grammar="")
    for ours, theirs in (("json_schema", "json_schema"), ("seed", "seed"), ("num_return_sequences", "n_cmpl")):
        if ours in ledger.unread:
            result[theirs] = ledger.take(ours)


def _write_samplers(ledger: Ledger, order: Sequence[str]) -> None:
    result = ledger.result
    result["repeat_last_n"] = shared_window(ledger, PENALTY_WINDOWS) or -1
    result.update(repeat_penalty=ledger.take("repetition_penalty", 1.0), top_n_sigma=ledger.take("top_n_sigma", -1))
    ledger.carry(
        frequency_penalty=0.0, presence_penalty=0.0, top_k=0, top_p=1.0, min_p=0.0, typical_p=1.0, **XTC, **DRY
    )
    ledger.carry(dry_sequence_breakers=DRY_BREAKERS)
    result.update(dry_penalty_last_n=ledger.take("dry_window", -1), mirostat=0, dynatemp_range=0.0)
    if "dynatemp_high" in ledger.unread:
        if result["temperature"] != 1:
            ledger.lose("temperature", "there a dynamic temperature replaces it")
        low, high = ledger.take("dynatemp_low", 0.0), ledger.take("dynatemp_high")
        result.update(temperature=round((low + high) / 2, 12), dynatemp_range=round((high - low) / 2, 12))
        ledger.carry(dynatemp_exponent=1.0)

    name_of = {key: name for name, (_, keys) in _SAMPLERS.items() for key in keys}
    used = list(dict.fromkeys(name_of[key] for key in order if key in name_of))
    result["samplers"] = used + ["temperature"] * ("temperature" not in used)
    check_order(ledger, order, [*_BEFORE_ALL, *(key for name in used for key in _SAMPLERS[name][1])])
