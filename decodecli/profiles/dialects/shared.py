"""Defaults and rules that several engines have in common."""

from collections.abc import Mapping, Sequence
from itertools import combinations
from typing import Any

from decodecli.files.rows import parse_json
from decodecli.profiles.dialects.conversion import Conversion
from decodecli.profiles.profile import Profile

NO_LIMIT = 1_000_000  # The model's context length ends a text before this many tokens.
LLAMA_CPP_WINDOW = 64  # By default, llama.cpp's penalties look at this many tokens.

DRY = {"dry_multiplier": 0, "dry_base": 1.75, "dry_allowed_length": 2}
DRY_BREAKERS = ["\n", ":", '"', "*"]
XTC = {"xtc_probability": 0, "xtc_threshold": 0.1}
ADAPTIVE_DECAY = 0.9
MIROSTAT = {"mirostat_tau": 5, "mirostat_eta": 0.1}
COUNT_PENALTIES = {"frequency_penalty": 0.0, "presence_penalty": 0.0}

# Each penalty, with the profile key that holds its window.
PENALTY_WINDOWS = {
    "repetition_penalty": "repetition_window",
    "frequency_penalty": "count_window",
    "presence_penalty": "count_window",
}

_REMOVALS = {"no_repeat_ngram_size", "bad_words", "min_length", "min_new_tokens", "suppress_tokens"}
_ADDITIONS = {"logit_bias", "frequency_penalty", "presence_penalty", "dry_multiplier"}
# Two stages of one group give the same result in either order.
_COMMUTING = (
    _REMOVALS | _ADDITIONS,
    _REMOVALS | {"repetition_penalty"},
    {"temperature", "top_k"},
    {"temperature", "top_n_sigma"},
    {"top_k", "min_p"},
)
# None of these filters removes the top token, so a temperature of 0 may come anywhere among them.
_COMMUTING_WHEN_GREEDY = {"temperature", "top_k", "top_p", "min_p"}


def take_strategy(conversion: Conversion, also: Sequence[str] = ()) -> str:
    """The closest strategy that the engine has, which is greedy, sample, or one of `also`."""
    strategy = str(conversion.take("strategy"))
    if strategy in ("top_k", "top_p", "sample"):
        return "sample"
    if strategy in ("greedy", *also):
        return strategy
    conversion.lose("strategy", f"{conversion.engine} has no {strategy}")
    if strategy == "contrastive":
        conversion.drop(["top_k"])  # In contrastive search, top_k counts candidates and is not the filter.
    return "greedy" if strategy in ("beam", "contrastive") else "sample"


def take_window(conversion: Conversion, window_keys: Mapping[str, str]) -> int:
    """The window for an engine whose penalties all share one, which includes the prompt. 0 is the whole text."""
    windows = {conversion.pending.get(key, 0) for penalty, key in window_keys.items() if penalty in conversion.pending}
    if COUNT_PENALTIES.keys() & conversion.pending.keys() and not conversion.take("count_prompt", False):
        conversion.lose("count_prompt", f"{conversion.engine}'s penalties count the prompt too; set it to true")
    if len(windows) > 1:
        keys = " and ".join(dict.fromkeys(window_keys.values()))
        conversion.lose(keys, f"{conversion.engine} has one window for all of them")
    conversion.drop(window_keys.values())
    return int(min(windows, default=0))


def take_schema(conversion: Conversion) -> Any:
    """The JSON schema as an object. A profile holds a schema that came from a file as text."""
    schema = conversion.take("json_schema")
    return parse_json(schema) if isinstance(schema, str) else schema


def take_banned_ids(conversion: Conversion) -> list[int]:
    """The suppressed tokens, and the bad words that are one id. Other bad words stay pending."""
    banned = list(conversion.take("suppress_tokens", []))
    for word in conversion.take("bad_words", []):
        match word:
            case int(token) | [int(token)]:
                banned.append(token)
            case _:
                conversion.pending.setdefault("bad_words", []).append(word)
    return list(dict.fromkeys(banned))


def write_seed(conversion: Conversion, limit: int) -> None:
    """Wrap the seed into the engine's range. A profile takes any integer, but most engines treat -1 as no seed."""
    if "seed" not in conversion.pending:
        return
    seed = conversion.take("seed")
    conversion.result["seed"] = seed % limit
    if not 0 <= seed < limit:
        conversion.note(f"the seed {seed} is outside {conversion.engine}'s range, so it is written as {seed % limit}")


def take_length(conversion: Conversion, unlimited: int | None) -> int | None:
    """The length limit, or `unlimited` if the profile has the number that an import writes for no limit."""
    length: int = conversion.take("max_new_tokens", 64)
    return length if length < NO_LIMIT else unlimited


def read_llama_cpp_window(conversion: Conversion, key: str) -> int | None:
    """A penalty's window, which is 0 for the whole text, or None if the penalty is turned off."""
    window: int = conversion.take(key, LLAMA_CPP_WINDOW)
    if window == 0:
        return None
    return window if 0 < window < NO_LIMIT else 0


def read_penalties_as_llama_cpp(conversion: Conversion) -> dict[str, Any]:
    keys = {"repetition_penalty": conversion.take("repeat_penalty", 1.0), **conversion.take_each(COUNT_PENALTIES)}
    window = read_llama_cpp_window(conversion, "repeat_last_n")
    if window is None:
        return {}
    return keys | {"repetition_window": window, "count_window": window, "count_prompt": True}


def write_penalties_as_llama_cpp(conversion: Conversion) -> None:
    """llama.cpp reads a window of 0 as off, and its newer servers refuse -1, so the whole text needs a number."""
    penalises = bool(PENALTY_WINDOWS.keys() & conversion.pending.keys())
    window = take_window(conversion, PENALTY_WINDOWS) or NO_LIMIT
    conversion.result["repeat_last_n"] = window if penalises else 0
    conversion.result["repeat_penalty"] = conversion.take("repetition_penalty", 1.0)
    conversion.copy(**COUNT_PENALTIES)


def stage_order(profile: Profile) -> list[str]:
    """The keys of the active stages, first to last."""
    return [stage.key for stage in profile.active_stages]


def stages_before(key: str, profile: Profile) -> list[str]:
    """The keys of the stages that run before `key`. The list is empty if that stage is off."""
    order = stage_order(profile)
    return order[: order.index(key)] if key in order else []


def check_order(conversion: Conversion, profile: Profile, theirs: Sequence[str]) -> None:
    """Report a loss if the engine's fixed order of stages could give a different result from the profile's order."""
    groups = list(_COMMUTING)
    if profile.settings.get("temperature") == 0:
        groups.append(_COMMUTING_WHEN_GREEDY)
    ours = [key for key in stage_order(profile) if key in theirs]
    for first, second in combinations(ours, 2):
        swapped = theirs.index(first) > theirs.index(second)
        if swapped and not any({first, second} <= group for group in groups):
            order = ", ".join(sorted(ours, key=theirs.index))
            conversion.lose("order", f"{conversion.engine} runs {second} before {first}; set order: [{order}]")
            return
