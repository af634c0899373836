"""Whether an engine's fixed order of stages gives the same result as a profile's."""

from collections.abc import Sequence
from itertools import combinations

from decodecli.profiles.dialects.conversion import Conversion
from decodecli.profiles.profile import Profile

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
# No filter among these removes the likeliest token, so a temperature of 0 may stand anywhere among them.
_COMMUTING_WHEN_GREEDY = {"temperature", "top_k", "top_p", "min_p"}


def stage_order(profile: Profile) -> list[str]:
    """The keys of the active stages, first to last."""
    return [stage.key for stage in profile.active_stages]


def stages_before(key: str, profile: Profile) -> list[str]:
    """Nothing comes before a stage that is off."""
    order = stage_order(profile)
    return order[: order.index(key)] if key in order else []


def check_order(ledger: Conversion, profile: Profile, theirs: Sequence[str]) -> None:
    """A swap that cannot change the result is no loss."""
    groups = list(_COMMUTING)
    if profile.settings.get("temperature") == 0:
        groups.append(_COMMUTING_WHEN_GREEDY)
    ours = [key for key in stage_order(profile) if key in theirs]
    for first, second in combinations(ours, 2):
        swapped = theirs.index(first) > theirs.index(second)
        if swapped and not any({first, second} <= group for group in groups):
            cure = ", ".join(sorted(ours, key=theirs.index))
            ledger.lose("order", f"there {second} always comes before {first}; set order: [{cure}]")
            return
