"""Presets of text-generation-webui (textgen), which hold only the settings that differ from its defaults."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

import yaml

from decodecli.profiles.dialects import shared
from decodecli.profiles.dialects.conversion import Conversion
from decodecli.profiles.dialects.shared import DRY, MIROSTAT, PENALTY_WINDOWS, XTC, stage_order, stages_before
from decodecli.profiles.profile import Profile

_PENALTIES = {"repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0, "no_repeat_ngram_size": 0}
# textgen leaves these filters and the cutoffs to transformers, which skips them under do_sample: false.
_HF_FILTERS = {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0, "typical_p": 1}
_CUTOFFS = ("epsilon_cutoff", "eta_cutoff")
_CUTOFF_UNITS = 10_000  # textgen gives the cutoffs in units of 1e-4.
# textgen's own filters always run, as do XTC, the dynamic temperature and Mirostat.
_OWN_FILTERS = {"tfs": 1, "top_a": 0, "top_n_sigma": 0}
_DYNAMIC = {"dynatemp_low": 1, "dynatemp_high": 1, "dynatemp_exponent": 1}

_SMOOTHING = {"smoothing_factor": 0, "smoothing_curve": 1}

_TEMPERATURES = ["temperature", "dynamic_temperature", "quadratic_sampling"]
_DEFAULT_PRIORITY = [
    *("repetition_penalty", "presence_penalty", "frequency_penalty", "dry", "top_n_sigma", *_TEMPERATURES),
    *("top_k", "top_p", "typical_p", *_CUTOFFS, "tfs", "top_a", "min_p", "adaptive_p", "mirostat", "xtc"),
    "no_repeat_ngram",
]
# Samplers that `sampler_priority` leaves out run first, in the order in which textgen creates them.
_CREATION_ORDER = [
    *("no_repeat_ngram", *_HF_FILTERS, *_CUTOFFS, "dry", "repetition_penalty", "presence_penalty"),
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
        yield "textgen's DRY breaks at a breaker's last token, and decode's at any token that holds the whole breaker"
    if "xtc_probability" in order:
        yield "textgen's XTC skips a step where it would remove EOS or a newline"
    keep_every_token = {*PENALTY_WINDOWS, "dry_multiplier", "temperature", "dynatemp_high", "smoothing_factor"}
    if cuts := [key for key in stages_before("tfs", profile) if key not in keep_every_token]:
        yield f"textgen's tfs counts removed tokens as zeros, so after {', '.join(cuts)} it can keep more than decode's"


def render(settings: Mapping[str, Any]) -> str:
    return yaml.safe_dump(dict(settings), sort_keys=False)


def to_profile(conversion: Conversion) -> None:
    order = _read_priority(conversion)
    _read_penalties(conversion)
    conversion.copy(max_new_tokens=None, skip_special_tokens=True)  # Requests hold these, but presets do not.
    mirostat_version = conversion.take("mirostat_mode", 0)
    if mirostat_version not in (0, 2):
        conversion.lose("mirostat_mode", "decode has only version 2")

    samples = conversion.take("do_sample", True)
    if samples:
        conversion.copy(**_HF_FILTERS)
        conversion.result |= {key: conversion.take(key, 0) / _CUTOFF_UNITS for key in _CUTOFFS}
    if mirostat_version == 2:
        conversion.result["strategy"] = "mirostat"
        conversion.copy(**MIROSTAT)
        _read_own_filters(conversion)
        _end_chain_at("mirostat", conversion, order)
    elif samples:
        conversion.result["strategy"] = "sample"
        _read_own_filters(conversion)
        if conversion.pending.get("adaptive_target"):
            conversion.copy(adaptive_target=0, adaptive_decay=shared.ADAPTIVE_DECAY)
            _end_chain_at("adaptive_target", conversion, order)
    else:
        _read_search(conversion)
        order.remove("temperature")
        order.append("temperature")  # textgen takes the top token after all its other samplers.
    conversion.result["order"] = [key for key in order if key not in ("mirostat", "adaptive_target")]
    _read_methods(conversion)

    # textgen also ignores any of these keys that are still pending.
    conversion.drop([*_HF_FILTERS, *_CUTOFFS, *_OWN_FILTERS, *XTC, *_DYNAMIC, *MIROSTAT])
    conversion.drop(["penalty_alpha", "dynamic_temperature", *_SMOOTHING, "adaptive_decay"])
    conversion.drop_neutral(adaptive_target=0, seed=-1)


def _read_priority(conversion: Conversion) -> list[str]:
    """The keys of our stages, in the order in which textgen runs them."""
    given = conversion.take("sampler_priority", _DEFAULT_PRIORITY, list, str)
    if isinstance(given, str):
        given = re.split("[,\n]", given)
    names = [str(name).strip() for name in given]
    for name in filter(None, names):
        if name not in _KEY_OF and name not in _WITHOUT_STAGE:
            raise conversion.invalid("sampler_priority", f"names {name!r}, which is not one of textgen's samplers")

    listed = [name for name in dict.fromkeys(names) if name in _KEY_OF]
    order = [name for name in _CREATION_ORDER if name not in listed] + listed
    if conversion.take("temperature_last", False):
        order = [name for name in order if name not in _TEMPERATURES] + _TEMPERATURES
    return [_KEY_OF[name] for name in order]


def _read_penalties(conversion: Conversion) -> None:
    conversion.copy(**_PENALTIES, **DRY)
    window = conversion.take("repetition_penalty_range", 1024)
    conversion.result.update(repetition_window=window, count_window=window, dry_window=window, count_prompt=True)
    breakers = conversion.take("dry_sequence_breakers", shared.DRY_BREAKERS, list, str)
    if isinstance(breakers, str):  # The text is a JSON list, whose brackets may be left off.
        try:
            breakers = json.loads(breakers if breakers.startswith("[") else f"[{breakers}]", strict=False)
        except (ValueError, RecursionError):
            raise conversion.invalid("dry_sequence_breakers", "should be quoted texts, separated by commas") from None
    conversion.result["dry_sequence_breakers"] = breakers


def _read_own_filters(conversion: Conversion) -> None:
    conversion.copy(**_OWN_FILTERS, **XTC, **_SMOOTHING)
    if conversion.take("dynamic_temperature", False):
        conversion.copy(**_DYNAMIC)


def _end_chain_at(last: str, conversion: Conversion, order: list[str]) -> None:
    """Drop the samplers after `last`, which draws the token itself and leaves them nothing to choose from."""
    later = order[order.index(last) + 1 :]
    if conversion.result["no_repeat_ngram_size"] and "no_repeat_ngram_size" in later:
        conversion.lose("no_repeat_ngram_size", "it runs after the token is drawn; move it up in sampler_priority")
    for key in later:
        conversion.result.pop(key, None)


def _read_methods(conversion: Conversion) -> None:
    conversion.copy(guidance_scale=1)
    conversion.result["negative_prompt"] = conversion.take("negative_prompt", "") or None
    lookup = conversion.take("prompt_lookup_num_tokens", 0)
    if conversion.result["strategy"] != "contrastive":
        conversion.result["prompt_lookup_num_tokens"] = lookup
    if conversion.result["negative_prompt"] and conversion.result["guidance_scale"] != 1:
        conversion.note("textgen uses negative_prompt as raw text, but decode wraps it in the prompt's chat template")


def _read_search(conversion: Conversion) -> None:
    """Pick the strategy for do_sample: false. Of the filters that still run, only XTC can remove the top token."""
    top_k = conversion.take("top_k", 0)
    alpha = conversion.take("penalty_alpha", 0)
    excludes_top_choices = bool(conversion.pending.get("xtc_probability"))
    if alpha and top_k > 1:
        conversion.result.update(strategy="contrastive", top_k=top_k, penalty_alpha=alpha)
        if excludes_top_choices:
            conversion.lose("xtc_probability", "decode's contrastive search takes no filter")
    elif excludes_top_choices:
        conversion.result.update(strategy="sample", temperature=0)
        _read_own_filters(conversion)
    else:
        conversion.result["strategy"] = "greedy"


def from_profile(conversion: Conversion, profile: Profile) -> None:
    result = conversion.result
    strategy = shared.take_strategy(conversion, also=["mirostat", "contrastive"])
    result["do_sample"] = strategy in ("sample", "mirostat")
    _write_stages(conversion)
    if "amateur_model" not in conversion.pending:
        conversion.copy_if_set("guidance_scale")
        if conversion.pending.get("negative_prompt"):  # textgen treats an empty negative prompt as none.
            conversion.copy_if_set("negative_prompt")
    if strategy == "contrastive":
        conversion.copy(penalty_alpha=0.6)
    if strategy == "mirostat":
        result["mirostat_mode"] = 2
        conversion.copy(**MIROSTAT)
    if result["temperature"] == 0:
        _write_greedy(conversion, profile)

    name_of = {key: name for name, key in _KEY_OF.items()}
    used = [name_of[key] for key in stage_order(profile) if key in name_of]
    result["temperature_last"] = False
    unused = [name for name in _DEFAULT_PRIORITY if name != "adaptive_p"]  # Older releases refuse that name.
    result["sampler_priority"] = "\n".join(dict.fromkeys([*used, *unused]))
    length = conversion.take("max_new_tokens", 64)
    conversion.note(f"a preset holds no length; set max_new_tokens to {length} in textgen")
    conversion.lose_if_set(skip_special_tokens="in textgen it is a setting outside the preset")


def _write_stages(conversion: Conversion) -> None:
    window_keys = PENALTY_WINDOWS | {"dry_multiplier": "dry_window"}
    conversion.result["repetition_penalty_range"] = shared.take_window(conversion, window_keys)
    conversion.copy(**_PENALTIES, **DRY)
    breakers = conversion.take("dry_sequence_breakers", shared.DRY_BREAKERS)
    conversion.result["dry_sequence_breakers"] = ", ".join(map(json.dumps, breakers))

    conversion.copy(**_HF_FILTERS, **_OWN_FILTERS, **XTC)
    conversion.result |= {key: round(conversion.take(key, 0) * _CUTOFF_UNITS, 9) for key in _CUTOFFS}
    if "smoothing_factor" in conversion.pending:
        conversion.copy(**_SMOOTHING)
    if conversion.pending.get("adaptive_target"):  # In textgen, 0 turns it off.
        conversion.copy(adaptive_target=0, adaptive_decay=shared.ADAPTIVE_DECAY)
    if "dynatemp_high" in conversion.pending:
        conversion.result["dynamic_temperature"] = True
        conversion.copy(**_DYNAMIC | {"dynatemp_low": 0})


def _write_greedy(conversion: Conversion, profile: Profile) -> None:
    """Write a temperature of 0, which textgen refuses, as do_sample: false. Only textgen's own filters run then."""
    result = conversion.result
    result.update(do_sample=False, temperature=1)
    result.pop("mirostat_mode", None)
    # A temperature of 0 leaves one token, so only the stages before it can change the result.
    deciding = stages_before("temperature", profile)
    matter = {"typical_p"} & set(deciding)
    if "xtc_probability" in deciding:
        matter |= set(stages_before("xtc_probability", profile)) & {*_HF_FILTERS, *_CUTOFFS}
    else:
        result["xtc_probability"] = 0
    for key in sorted(matter):
        conversion.lose(key, "textgen's greedy decoding skips this filter")
