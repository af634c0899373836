"""Defaults and rules that several engines have in common."""

from collections.abc import Mapping, Sequence
from typing import Any

from decodecli.files.rows import parse_json
from decodecli.profiles.dialects.conversion import Conversion

ENDLESS = 1_000_000  # stands for "no limit": the model's window ends the text first

DRY = {"dry_multiplier": 0, "dry_base": 1.75, "dry_allowed_length": 2}
DRY_BREAKERS = ["\n", ":", '"', "*"]
XTC = {"xtc_probability": 0, "xtc_threshold": 0.1}
ADAPTIVE_DECAY = 0.9
MIROSTAT = {"mirostat_tau": 5, "mirostat_eta": 0.1}
COUNTING = {"frequency_penalty": 0.0, "presence_penalty": 0.0}

# Each penalty, with the profile key that holds its window.
PENALTY_WINDOWS = {
    "repetition_penalty": "repetition_window",
    "frequency_penalty": "count_window",
    "presence_penalty": "count_window",
}


def take_strategy(ledger: Conversion, also: Sequence[str] = ()) -> str:
    """For an engine that only samples: greedy, sample, or one of `also`."""
    strategy = str(ledger.take("strategy"))
    if strategy in ("top_k", "top_p", "sample"):
        return "sample"
    if strategy in ("greedy", *also):
        return strategy
    ledger.lose("strategy", f"it has no {strategy}")
    if strategy == "contrastive":
        ledger.drop(["top_k"])  # It counts the search's candidates, and is not the filter.
    return "greedy" if strategy in ("beam", "contrastive") else "sample"


def take_window(ledger: Conversion, window_keys: Mapping[str, str]) -> int:
    """For an engine that gives these penalties one window, prompt included. 0 is the whole text."""
    windows = {ledger.unread.get(key, 0) for penalty, key in window_keys.items() if penalty in ledger.unread}
    if COUNTING.keys() & ledger.unread.keys() and not ledger.take("count_prompt", False):
        ledger.lose("count_prompt", "there the frequency and presence penalties count the prompt too; set it to true")
    if len(windows) > 1:
        ledger.lose(" and ".join(dict.fromkeys(window_keys.values())), "there one window serves all")
    ledger.drop(window_keys.values())
    return int(min(windows, default=0))


def take_schema(ledger: Conversion) -> Any:
    """A schema that came from a file is held as text, and engines want the object."""
    schema = ledger.take("json_schema")
    return parse_json(schema) if isinstance(schema, str) else schema


def take_banned_ids(ledger: Conversion) -> list[int]:
    """The suppressed tokens, and the bad words that are one id. Other bad words stay unread."""
    banned = list(ledger.take("suppress_tokens", []))
    for word in ledger.take("bad_words", []):
        match word:
            case int(token) | [int(token)]:
                banned.append(token)
            case _:
                ledger.unread.setdefault("bad_words", []).append(word)
    return list(dict.fromkeys(banned))


def write_seed(ledger: Conversion, limit: int) -> None:
    """Any integer is a seed here. Engines hold fewer, and most read -1 as no seed."""
    if "seed" not in ledger.unread:
        return
    seed = ledger.take("seed")
    ledger.result["seed"] = seed % limit
    if not 0 <= seed < limit:
        ledger.note(f"the seed {seed} is outside its range, so it is written as {seed % limit}")


def write_penalties_as_llama_cpp(ledger: Conversion) -> None:
    """llama.cpp reads a window of 0 as off, and its newer servers refuse -1, so the whole text needs a number."""
    penalises = bool(PENALTY_WINDOWS.keys() & ledger.unread.keys())
    window = take_window(ledger, PENALTY_WINDOWS) or ENDLESS
    ledger.result["repeat_last_n"] = window if penalises else 0
    ledger.result["repeat_penalty"] = ledger.take("repetition_penalty", 1.0)
    ledger.carry(**COUNTING)
