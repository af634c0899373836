"""Presets of text-generation-webui, which hold only what differs from its defaults."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

import yaml

from decodecli.errors import DecodeError
from decodecli.profiles.dialects.conversion import Conversion
from decodecli.profiles.dialects.order import stage_order, stages_before
from decodecli.profiles.dialects.shared import (
    ADAPTIVE_DECAY,
    DRY,
    DRY_BREAKERS,
    MIROSTAT,
    PENALTY_WINDOWS,
    XTC,
    take_strategy,
    take_window,
)
from decodecli.profiles.profile import Profile

_PENALTIES = {"repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0, "no_repeat_ngram_size": 0}
# It leaves these filters and the cutoffs to transformers, which skips them under do_sample: false.
_BORROWED_FILTERS = {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0, "typical_p": 1}
_CUTOFFS = ("epsilon_cutoff", "eta_cutoff")
_CUTOFF_UNITS = 10_000  # in a probability of 1
# Its own filters always run, as do XTC, the dynamic temperature and Mirostat.
_OWN_FILTERS = {"tfs": 1, "top_a": 0, "top_n_sigma": 0}
_DYNAMIC = {"dynatemp_low": 1, "dynatemp_high": 1, "dynatemp_exponent": 1}

_SMOOTHING = {"smoothing_factor": 0, "smoothing_curve": 1}

_TEMPERATURES = ["temperature", "dynamic_temperature", "quadratic_sampling"]
_DEFAULT_PRIORITY = [
    *("repetition_penalty", "presence_penalty", "frequency_penalty", "dry", "top_n_sigma", *_TEMPERATURES),
    *("top_k", "top_p", "typical_p", *_CUTOFFS, "tfs", "top_a", "min_p", "adaptive_p", "mirostat", "xtc"),
    "no_repeat_ngram",
]
# Samplers that a priority leaves out run first, in the order in which it makes them.
_ORDER_MADE = [
    *("no_repeat_ngram", *_BORROWED_FILTERS, *_CUTOFFS, "dry", "repetition_penalty", "presence_penalty"),
    *("frequency_penalty", *_OWN_FILTERS, "xtc", "dynamic_temperature", "quadratic_sampling", "adaptive_p", "mirostat"),
]
_WITHOUT_STAGE = ("encoder_repetition_penalty",)
_KEY_OF = {name: name for name in _DEFAULT_PRIORITY} | {
    "no_repeat_ngram": "no_repeat_ngram_size",
    "dry": "dry_multiplier",
    "dynamic_temperature": "dynatemp_high",
    "xtc": "xtc_probability",
    "quadratic_sampling": "smoothing_factor",
    "adaptive_p": "adaptive_target",
}


def differences(profile: Profile) -> Iterator[str]:
    order = stage_order(profile)
    if "dry_multiplier" in order:
        yield "its DRY breaks at a breaker's own last token; here at any token that holds the whole breaker"
    if "xtc_probability" in order:
        yield "its XTC sits out a step where it would remove EOS or a newline"
    keep_every_token = {*PENALTY_WINDOWS, "dry_multiplier", "temperature", "dynatemp_high", "smoothing_factor"}
    if cuts := [key for key in stages_before("tfs", profile) if key not in keep_every_token]:
        yield f"its tfs counts removed tokens as zeros, so after {', '.join(cuts)} it can keep more than ours does"


def render(settings: Mapping[str, Any]) -> str:
    return yaml.safe_dump(dict(settings), sort_keys=False)


def to_profile(ledger: Conversion) -> None:
    order = _read_priority(ledger)
    _read_penalties(ledger)
    ledger.carry(max_new_tokens=None, skip_special_tokens=True)  # Its requests hold these, though its presets do not.
    mirostat_version = ledger.take("mirostat_mode", 0)
    if mirostat_version not in (0, 2):
        ledger.lose("mirostat_mode", "only version 2 is offered")

    samples = ledger.take("do_sample", True)
    if samples:
        ledger.carry(**_BORROWED_FILTERS)
        ledger.result |= {key: ledger.take(key, 0) / _CUTOFF_UNITS for key in _CUTOFFS}
    if mirostat_version == 2:
        _read_mirostat(ledger, order)
    elif samples:
        ledger.result["strategy"] = "sample"
        _read_own_filters(ledger)
        _read_adaptive_p(ledger, order)
    else:
        _read_search(ledger)
        order.remove("temperature")
        order.append("temperature")  # Taking the best token is the last thing that it does.
    ledger.result["order"] = [key for key in order if key not in ("mirostat", "adaptive_target")]
    _read_methods(ledger)

    # It ignores what is left of these too.
    ledger.drop([*_BORROWED_FILTERS, *_CUTOFFS, *_OWN_FILTERS, *XTC, *_DYNAMIC, *MIROSTAT])
    ledger.drop(["penalty_alpha", "dynamic_temperature", *_SMOOTHING, "adaptive_decay"])
    ledger.drop_neutral(encoder_repetition_penalty=1, adaptive_target=0)


def _read_priority(ledger: Conversion) -> list[str]:
    """Our keys, in its order."""
    given = ledger.take("sampler_priority", _DEFAULT_PRIORITY, list, str)
    if isinstance(given, str):
        given = re.split("[,\n]", given)
    names = [str(name).strip() for name in given]
    for name in filter(None, names):
        if name not in _KEY_OF and name not in _WITHOUT_STAGE:
            raise DecodeError(f"{ledger.origin}: sampler_priority names {name!r}, which is not one of its samplers")

    listed = [name for name in dict.fromkeys(names) if name in _KEY_OF]
    order = [name for name in _ORDER_MADE if name not in listed] + listed
    if ledger.take("temperature_last", False):
        order = [name for name in order if name not in _TEMPERATURES] + _TEMPERATURES
    return [_KEY_OF[name] for name in order]


def _read_penalties(ledger: Conversion) -> None:
    ledger.carry(**_PENALTIES, **DRY)
    window = ledger.take("repetition_penalty_range", 1024)
    ledger.result.update(repetition_window=window, count_window=window, dry_window=window, count_prompt=True)
    breakers = ledger.take("dry_sequence_breakers", DRY_BREAKERS, list, str)
    if isinstance(breakers, str):
        breakers = _parse_breakers(breakers, ledger.origin)
    ledger.result["dry_sequence_breakers"] = breakers


def _parse_breakers(text: str, origin: str) -> Any:
    """A JSON list, whose brackets may be left off."""
    if not text.startswith("["):
        text = f"[{text}]"
    try:
        return json.loads(text, strict=False)
    except (ValueError, RecursionError):
        raise DecodeError(f"{origin}: dry_sequence_breakers should be quoted texts, with commas between") from None


def _read_own_filters(ledger: Conversion) -> None:
    ledger.carry(**_OWN_FILTERS, **XTC, **_SMOOTHING)
    if ledger.take("dynamic_temperature", False):
        ledger.carry(**_DYNAMIC)


def _read_adaptive_p(ledger: Conversion, order: list[str]) -> None:
    if ledger.unread.get("adaptive_target"):
        ledger.carry(adaptive_target=0, adaptive_decay=ADAPTIVE_DECAY)
        _end_chain_at("adaptive_target", ledger, order)


def _end_chain_at(last: str, ledger: Conversion, order: list[str]) -> None:
    """That sampler draws the token there and then, so later ones have nothing to choose from."""
    later = order[order.index(last) + 1 :]
    if ledger.result["no_repeat_ngram_size"] and "no_repeat_ngram_size" in later:
        ledger.lose("no_repeat_ngram_size", "there it runs after the token is drawn; move it up in sampler_priority")
    for key in later:
        ledger.result.pop(key, None)


def _read_methods(ledger: Conversion) -> None:
    ledger.carry(guidance_scale=1)
    ledger.result["negative_prompt"] = ledger.take("negative_prompt", "") or None
    lookup = ledger.take("prompt_lookup_num_tokens", 0)
    if ledger.result["strategy"] != "contrastive":
        ledger.result["prompt_lookup_num_tokens"] = lookup
    if ledger.result["negative_prompt"] and ledger.result["guidance_scale"] != 1:
        ledger.note("it reads negative_prompt as it stands; here it goes through the chat template if the prompt does")


def _read_mirostat(ledger: Conversion, order: list[str]) -> None:
    ledger.result["strategy"] = "mirostat"
    ledger.carry(**MIROSTAT)
    _read_own_filters(ledger)
    _end_chain_at("mirostat", ledger, order)


def _read_search(ledger: Conversion) -> None:
    """Under do_sample: false. Of the filters that still run, only XTC can remove the likeliest token."""
    top_k = ledger.take("top_k", 0)
    alpha = ledger.take("penalty_alpha", 0)
    excludes_top_choices = bool(ledger.unread.get("xtc_probability"))
    if alpha and top_k > 1:
        ledger.result.update(strategy="contrastive", top_k=top_k, penalty_alpha=alpha)
        if excludes_top_choices:
            ledger.lose("xtc_probability", "here contrastive search takes no filter")
    elif excludes_top_choices:
        ledger.result.update(strategy="sample", temperature=0)
        _read_own_filters(ledger)
    else:
        ledger.result["strategy"] = "greedy"


def from_profile(ledger: Conversion, profile: Profile) -> None:
    result = ledger.result
    strategy = take_strategy(ledger, also=["mirostat", "contrastive"])
    result["do_sample"] = strategy in ("sample", "mirostat")
    _write_penalties(ledger)
    _write_filters(ledger)
    if "amateur_model" not in ledger.unread:
        ledger.carry_if_set("guidance_scale")
        if ledger.unread.get("negative_prompt"):  # There an empty one is none.
            ledger.carry_if_set("negative_prompt")
    if strategy == "contrastive":
        ledger.carry(penalty_alpha=0.6)
    if strategy == "mirostat":
        result["mirostat_mode"] = 2
        ledger.carry(**MIROSTAT)
    if result["temperature"] == 0:
        _write_greedy(ledger, profile)

    name_of = {key: name for name, key in _KEY_OF.items()}
    used = [name_of[key] for key in stage_order(profile) if key in name_of]
    result["temperature_last"] = False
    unused = [name for name in _DEFAULT_PRIORITY if name != "adaptive_p"]  # Older releases do not know that name.
    result["sampler_priority"] = "\n".join(dict.fromkeys([*used, *unused]))
    ledger.note(f"a preset holds no length; set max_new_tokens to {ledger.take('max_new_tokens', 64)} there")


def _write_penalties(ledger: Conversion) -> None:
    ledger.result["repetition_penalty_range"] = take_window(ledger, PENALTY_WINDOWS | {"dry_multiplier": "dry_window"})
    ledger.carry(**_PENALTIES, **DRY)
    breakers = ledger.take("dry_sequence_breakers", DRY_BREAKERS)
    ledger.result["dry_sequence_breakers"] = ", ".join(map(json.dumps, breakers))


def _write_filters(ledger: Conversion) -> None:
    ledger.carry(**_BORROWED_FILTERS, **_OWN_FILTERS, **XTC)
    ledger.result |= {key: round(ledger.take(key, 0) * _CUTOFF_UNITS, 9) for key in _CUTOFFS}
    if "smoothing_factor" in ledger.unread:
        ledger.carry(**_SMOOTHING)
    if ledger.unread.get("adaptive_target"):  # There 0 is off.
        ledger.carry(adaptive_target=0, adaptive_decay=ADAPTIVE_DECAY)
    if "dynatemp_high" in ledger.unread:
        ledger.result["dynamic_temperature"] = True
        ledger.carry(**_DYNAMIC | {"dynatemp_low": 0})


def _write_greedy(ledger: Conversion, profile: Profile) -> None:
    """It refuses a temperature of 0. Under do_sample: false its own filters run, and the borrowed ones do not."""
    result = ledger.result
    result.update(do_sample=False, temperature=1)
    result.pop("mirostat_mode", None)
    # Here a stage after that temperature has one token before it, and changes nothing.
    deciding = stages_before("temperature", profile)
    matter = {"typical_p"} & set(deciding)
    if "xtc_probability" in deciding:
        matter |= set(stages_before("xtc_probability", profile)) & {*_BORROWED_FILTERS, *_CUTOFFS}
    else:
        result["xtc_probability"] = 0
    for key in sorted(matter):
        ledger.lose(key, "there greedy decoding skips this filter")
