"""Presets of text-generation-webui, which hold only what differs from its defaults."""

import json
import re
from collections.abc import Sequence

from decodecli.errors import DecodeError
from decodecli.profiles.dialects.ledger import (
    DRY,
    DRY_BREAKERS,
    MIROSTAT,
    PENALTY_WINDOWS,
    XTC,
    Ledger,
    sampler_of,
    shared_window,
)

_PENALTIES = {"repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0, "no_repeat_ngram_size": 0}
_FILTERS = {
    "temperature": 1,
    "top_n_sigma": 0,
    "top_k": 0,
    "top_p": 1,
    "typical_p": 1,
    "tfs": 1,
    "top_a": 0,
    "min_p": 0,
}
_CUTOFFS, _CUTOFFS_IN_ONE = ("epsilon_cutoff", "eta_cutoff"), 10_000
_DYNAMIC = {"dynatemp_low": 1, "dynatemp_high": 1, "dynatemp_exponent": 1}
_PRIORITY = [
    *("no_repeat_ngram", "repetition_penalty", "presence_penalty", "frequency_penalty", "dry", "top_n_sigma"),
    *("temperature", "dynamic_temperature", "top_k", "top_p", "typical_p", *_CUTOFFS, "tfs", "top_a", "min_p"),
    *("mirostat", "xtc"),
]
_KEY_OF = {name: name for name in _PRIORITY} | {
    "no_repeat_ngram": "no_repeat_ngram_size",
    "dry": "dry_multiplier",
    "dynamic_temperature": "dynatemp_high",
    "xtc": "xtc_probability",
}
_WITHOUT_STAGE = ("quadratic_sampling", "encoder_repetition_penalty", "adaptive_p")


def to_profile(ledger: Ledger) -> None:
    result, order, window = ledger.result, _priority(ledger), ledger.take("repetition_penalty_range", 1024)
    ledger.carry(**_PENALTIES, **DRY)
    result.update(repetition_window=window, count_window=window, dry_window=window, count_prompt=True)
    result["dry_sequence_breakers"] = _breakers(ledger)
    alpha, mirostat = ledger.take("penalty_alpha", 0), ledger.take("mirostat_mode", 0)

    if ledger.take("do_sample", True):
        ledger.carry(**_FILTERS, **XTC, **(_DYNAMIC if ledger.take("dynamic_temperature", False) else {}))
        result |= {key: ledger.take(key, 0) / _CUTOFFS_IN_ONE for key in _CUTOFFS}
        result["strategy"] = "mirostat" if mirostat == 2 else "sample"
        if mirostat == 2:
            ledger.carry(**MIROSTAT)
            # It draws the token there and then, so later stages have nothing to choose from.
            for key in order[order.index("mirostat") + 1 :]:
                result.pop(key, None)
        elif mirostat:
            ledger.lose("mirostat_mode", "only version 2 is offered")
    else:
        top_k = ledger.take("top_k", 0)
        contrastive = {"strategy": "contrastive", "top_k": top_k, "penalty_alpha": alpha}
        result |= contrastive if alpha and top_k > 1 else {"strategy": "greedy"}
    result["order"] = [key for key in order if key != "mirostat"]
    ledger.carry(max_new_tokens=None)
    _note_differences(ledger)
    ledger.drop([*_FILTERS, *_CUTOFFS, *XTC, *_DYNAMIC, *MIROSTAT, "dynamic_temperature", "smoothing_curve"])
    ledger.drop(["adaptive_decay"])
    ledger.drop_neutral(smoothing_factor=0, guidance_scale=1, encoder_repetition_penalty=1, adaptive_target=0)


def _priority(ledger: Ledger) -> list[str]:
    """Our keys in its order. A sampler that the list leaves out runs last."""
    given = ledger.take("sampler_priority", _PRIORITY, list, str)
    names = [str(name).strip() for name in (re.split("[,\n]", given) if isinstance(given, str) else given)]
    if unknown := [name for name in names if name and name not in (*_PRIORITY, *_WITHOUT_STAGE)]:
        raise DecodeError(f"{ledger.origin}: sampler_priority names {unknown[0]!r}, which is not one of its samplers")
    penalties = [name for name in _PRIORITY[: _PRIORITY.index("dry") + 1] if name not in names]
    names = [name for name in dict.fromkeys([*penalties, *names, *_PRIORITY]) if name in _PRIORITY]
    if ledger.take("temperature_last", False):
        names.sort(key=lambda name: name.endswith("temperature"))
    return [_KEY_OF[name] for name in names]


def _breakers(ledger: Ledger) -> object:
    given = ledger.take("dry_sequence_breakers", DRY_BREAKERS, list, str)
    try:
        return (
            json.loads(given if given.startswith("[") else f"[{given}]", strict=False)
            if isinstance(given, str)
            else given
        )
    except (ValueError, RecursionError):
        raise DecodeError(
            f"{ledger.origin}: dry_sequence_breakers should be quoted texts, with commas between"
        ) from None


def _note_differences(ledger: Ledger) -> None:
    if ledger.result.get("dry_multiplier"):
        ledger.notes.append("its DRY breaks at a breaker's own token; here at any token that holds the breaker")
    if ledger.result.get("xtc_probability"):
        ledger.notes.append("its XTC sits out a step where it would remove EOS or a newline")


def from_profile(ledger: Ledger, order: Sequence[str]) -> None:
    result, strategy = ledger.result, sampler_of(ledger, ["mirostat", "contrastive"])
    result["do_sample"] = strategy in ("sample", "mirostat")
    result["repetition_penalty_range"] = shared_window(ledger, PENALTY_WINDOWS | {"dry_multiplier": "dry_window"})
    ledger.carry(
        **_PENALTIES, **DRY, **_FILTERS, **XTC, **({"penalty_alpha": 0.6} if strategy == "contrastive" else {})
    )
    result["dry_sequence_breakers"] = json.dumps(ledger.take("dry_sequence_breakers", DRY_BREAKERS))[1:-1]
    result |= {key: round(ledger.take(key, 0) * _CUTOFFS_IN_ONE, 9) for key in _CUTOFFS}
    if result["temperature"] == 0:  # which it refuses
        result.update(do_sample=False, temperature=1)
        for key in {"xtc_probability", "typical_p"} & set(order[: order.index("temperature")]):
            ledger.lose(key, "there greedy decoding runs no filter")
    if "dynatemp_high" in ledger.unread:
        result["dynamic_temperature"] = True
        ledger.carry(**_DYNAMIC | {"dynatemp_low": 0})
    if strategy == "mirostat":
        result["mirostat_mode"] = 2
        ledger.carry(**MIROSTAT)

    name_of = {key: name for name, key in _KEY_OF.items()}
    used = [name_of[key] for key in order if key in name_of]
    result.update(temperature_last=False, sampler_priority="\n".join(dict.fromkeys([*used, *_PRIORITY])))
    ledger.notes.append(f"a preset holds no length; set max_new_tokens to {ledger.take('max_new_tokens', 64)} there")
    _note_differences(ledger)
