"""Bookkeeping for a translation: every setting is carried over, harmless, or named as lost."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from decodecli.errors import DecodeError

ENDLESS = 1_000_000  # for "no limit": the model's window ends the output first

_NUMBER = (int, float)


class Ledger:
    def __init__(self, given: Mapping[str, Any], origin: str) -> None:
        self.origin = origin
        self.unread = {key: value for key, value in given.items() if value is not None}
        self.nulls = given.keys() - self.unread.keys()
        self.result: dict[str, Any] = {}
        self.lost: list[str] = []
        self.notes: list[str] = []  # differences too small to refuse over

    def take(self, key: str, default: Any = None, *kinds: type) -> Any:
        """The value, which must be of the default's kind unless `kinds` are named."""
        if key not in self.unread:
            return default
        value = self.unread.pop(key)
        kinds = kinds or (_NUMBER if type(default) in _NUMBER else (type(default),) if default is not None else ())
        if kinds and type(value) not in kinds:
            expected = " or ".join(dict.fromkeys("a number" if one in _NUMBER else one.__name__ for one in kinds))
            raise DecodeError(f"{self.origin}: {key} should be {expected}, got {value!r:.60}")
        return value

    def carry(self, **defaults: Any) -> None:
        """Keys that both sides spell and read alike."""
        self.result |= {key: self.take(key, default) for key, default in defaults.items()}

    def drop(self, keys: Iterable[str]) -> None:
        for key in keys:
            self.unread.pop(key, None)

    def drop_neutral(self, **neutral: Any) -> None:
        self.drop([key for key, value in neutral.items() if self.unread.get(key) == value])

    def lose(self, key: str, reason: str) -> None:
        self.drop([key])
        self.lost.append(f"{key} ({reason})")

    def close(self, reason: str) -> None:
        for key in list(self.unread):
            self.lose(key, reason)


def check_order(ledger: Ledger, ours: Sequence[str], theirs: Sequence[str]) -> None:
    """For an engine whose order is fixed. A swap that cannot change the result is no loss."""
    shared = [key for key in ours if key in theirs]
    for at, first in enumerate(shared):
        for second in shared[at + 1 :]:
            if theirs.index(first) > theirs.index(second) and not _commute(first, second):
                ledger.lose("order", f"there {second} always comes before {first}; set order: [{second}, {first}]")
                return


_REMOVALS = {"no_repeat_ngram_size", "bad_words", "min_length", "min_new_tokens", "suppress_tokens"}
_ADDITIONS = {"logit_bias", "frequency_penalty", "presence_penalty", "dry_multiplier"}
_COMMUTING = (
    _REMOVALS | _ADDITIONS,
    _REMOVALS | {"repetition_penalty"},
    {"temperature", "top_k"},
    {"temperature", "top_n_sigma"},
    {"top_k", "min_p"},
)


def _commute(first: str, second: str) -> bool:
    return any({first, second} <= group for group in _COMMUTING)


def sampler_of(ledger: Ledger, also: Sequence[str] = ()) -> str:
    """For an engine that only samples: greedy, sample, or one of `also`."""
    strategy = str(ledger.take("strategy"))
    if strategy in ("top_k", "top_p", "sample"):
        return "sample"
    if strategy in ("greedy", *also):
        return strategy
    ledger.lose("strategy", f"it has no {strategy}")
    if strategy == "contrastive":
        ledger.drop(["top_k"])
    return "greedy" if strategy in ("beam", "contrastive") else "sample"


def shared_window(ledger: Ledger, wanted: Mapping[str, str]) -> int:
    """For an engine with one window, prompt included, for the penalties `wanted`: each with our key for its window."""
    windows = {ledger.unread.get(window, 0) for penalty, window in wanted.items() if penalty in ledger.unread}
    if {"frequency_penalty", "presence_penalty"} & set(ledger.unread) and not ledger.take("count_prompt", False):
        ledger.lose("count_prompt", "there the frequency and presence penalties count the prompt too; set it to true")
    if len(windows) > 1:
        ledger.lose(" and ".join(dict.fromkeys(wanted.values())), "there one window serves all")
    ledger.drop(wanted.values())
    return int(min(windows, default=0))


PENALTY_WINDOWS = {
    "repetition_penalty": "repetition_window",
    "frequency_penalty": "count_window",
    "presence_penalty": "count_window",
}
DRY = {"dry_multiplier": 0, "dry_base": 1.75, "dry_allowed_length": 2}
DRY_BREAKERS = ["\n", ":", '"', "*"]
XTC = {"xtc_probability": 0, "xtc_threshold": 0.1}
MIROSTAT = {"mirostat_tau": 5, "mirostat_eta": 0.1}
