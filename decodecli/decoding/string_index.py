"""An Aho-Corasick automaton, which finds many strings in a growing text at a cost that hardly depends on their number.

Its states are created when a text first reaches them, so building it only sorts the strings. A state never changes
its meaning, so branches can share states, which the libraries for this algorithm do not allow.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from operator import itemgetter


@dataclass(slots=True, eq=False, repr=False)
class MatchState:
    """Stands for the longest end of the text so far that is the start of some string."""

    strings: list[str]  # All the strings, sorted.
    candidates: range  # The indices of the strings that start with that end of the text.
    depth: int = 0  # The length of that end.
    fallback: "MatchState | None" = None  # The state of the next shorter such end.
    matches: tuple[int, ...] = ()  # The lengths of the strings that the text now ends with, longest first.
    _next: "dict[str, MatchState]" = field(default_factory=dict)

    @staticmethod
    def start(strings: Iterable[str]) -> "MatchState":
        """The state of an empty text."""
        ordered = sorted(set(strings))
        return MatchState(ordered, range(len(ordered)))

    def after(self, character: str) -> "MatchState":
        if known := self._next.get(character):
            return known
        unknown = []
        for state in self.suffixes():
            if character in state._next:
                break
            unknown.append(state)
        following = state._next.get(character, state)  # If no state knows the character, `state` is the start.
        for state in reversed(unknown):
            following = state._next[character] = state._child(character, following) or following
        return following

    def suffixes(self) -> "Iterator[MatchState]":
        """This state, and those of all the shorter ends that start a string, down to the empty one."""
        state: MatchState | None = self
        while state:
            yield state
            state = state.fallback

    def matches_within(self, text: str) -> bool:
        """Whether any string would be completed if the text continued with `text`."""
        state = self
        for character in text:
            state = state.after(character)
            if state.matches:
                return True
        return False

    def _child(self, character: str, fallback: "MatchState") -> "MatchState | None":
        key = itemgetter(slice(self.depth, self.depth + 1))
        first = bisect_left(self.strings, character, self.candidates.start, self.candidates.stop, key=key)
        stop = bisect_right(self.strings, character, first, self.candidates.stop, key=key)
        if first == stop:
            return None
        depth = self.depth + 1
        own = (depth,) if len(self.strings[first]) == depth else ()
        return MatchState(self.strings, range(first, stop), depth, fallback, own + fallback.matches)


def as_string(tokens: Iterable[int]) -> str:
    """One character for each token id, so that the automaton can search for sequences of tokens too."""
    return "".join(map(chr, tokens))
