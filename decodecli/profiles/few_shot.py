"""The stop strings that a few-shot text adds to a profile, on a local model and on a server."""

from dataclasses import replace

from decodecli.decoding.strategy import Ranker
from decodecli.profiles.profile import Profile
from decodecli.prompts.shots import Shots


def after_text_shots(profile: Profile, shots: Shots) -> tuple[Profile, list[str]]:
    """The profile for a prompt that follows its examples as plain text, and any note on where its outputs end.

    A base model has no turn to end, so after its answer it would invent the next example.
    """
    if profile.common.stop_strings or _ends_by_itself(profile):
        return profile, []
    if not shots.stops:
        problem = "the examples' answers have blank lines, so the output may run on into a next question"
        return profile, [f"{problem}; start the template with fixed text such as 'Question:', or set stop_strings"]
    common = profile.common.model_copy(update={"stop_strings": list(shots.stops)})
    note = f"after the examples, an output ends at {' or '.join(map(repr, shots.stops))}; stop_strings changes that"
    return replace(profile, common=common), [note]


def _ends_by_itself(profile: Profile) -> bool:
    return isinstance(profile.strategy, Ranker) or any(stage.constrains and stage.active for stage in profile.stages)
