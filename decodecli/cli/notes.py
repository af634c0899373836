"""The notes and errors of records, on standard error."""

from collections.abc import Iterable

from decodecli import Output
from decodecli.cli.terminal import say
from decodecli.render.parts import counted

_MOST_NOTES = 20
_MOST_IDS = 100  # For each profile.


class Notes:
    """Each note is said once, however many records have it. Outputs that were cut short are counted at the end."""

    def __init__(self, *, names_profiles: bool, strict: bool) -> None:
        self._names_profiles = names_profiles
        self._strict = strict
        self._failures = 0
        self._said: set[str] = set()
        self._unsaid = 0
        self._cut_short = 0
        self._cut_ids: dict[str, dict[str, None]] = {}  # For each profile, its prompts' ids in order.

    @property
    def status(self) -> int:
        if self._failures or (self._strict and self._cut_short):
            return 1
        return 0

    def add(self, output: Output) -> None:
        for note in output.notes:
            self._say_once(note)
        if output.extra.get("cut_short"):
            self.count_cut_short(output.profile, output.id)
        if output.error:
            self._failures += 1
            say(f"{output.profile}: {output.error}" if self._names_profiles else output.error, "error")

    def count_cut_short(self, profile: str, prompt_id: str) -> None:
        self._cut_short += 1
        self._cut_ids.setdefault(profile, {})[prompt_id] = None

    def close(self) -> None:
        if self._unsaid:
            say(f"{counted(self._unsaid, 'more note')} not shown; JSON and CSV records hold them all")
        if not self._cut_short:
            return
        summary = f"{counted(self._cut_short, 'output')} cut short of the constraint: {self._cut_places()}"
        if self._strict:
            say(summary, "error")
        else:
            say(f"{summary}; --strict makes that an error")

    def _say_once(self, note: str) -> None:
        if note in self._said:
            return
        if len(self._said) < _MOST_NOTES:
            self._said.add(note)
            say(note)
        else:
            self._unsaid += 1

    def _cut_places(self) -> str:
        profiles_of: dict[str, list[str]] = {}
        for profile, ids in self._cut_ids.items():
            profiles_of.setdefault(_prompts(ids), []).append(profile)
        if not self._names_profiles:
            return "; ".join(profiles_of)
        return "; ".join(f"{prompts} under {', '.join(profiles)}" for prompts, profiles in profiles_of.items())


def _prompts(ids: Iterable[str]) -> str:
    every = list(ids)
    noun = "prompt" if len(every) == 1 else "prompts"
    listed = f"{noun} {', '.join(every[:_MOST_IDS])}"
    if len(every) > _MOST_IDS:
        listed += f" and {len(every) - _MOST_IDS:,} more, whose JSON records have cut_short"
    return listed
