"""Finding stop strings in text that arrives in pieces."""

from typing import NamedTuple

from decodecli.decoding.string_index import MatchState

# The kinds of character in a tail: part of the output's text, or the first or a later character of a special token
# that the text leaves out.
_SHOWN = "t"
_HIDDEN_FIRST = "S"
_HIDDEN_LATER = "s"


class _Tail(NamedTuple):
    """The end of the text that could be the start of a stop string."""

    state: MatchState
    kinds: str = ""  # The kind of each of its characters.

    def advance(self, text: str, new_kinds: str) -> "tuple[list[int], _Tail]":
        """For each match that ends in the new text, the length of the output's text to cut. Also the new tail."""
        kinds = self.kinds + new_kinds
        state = self.state
        cuts = []
        for end, character in enumerate(text, len(self.kinds) + 1):
            state = state.after(character)
            # The stop "end" is not meant to match inside <|im_end|>.
            starts = (end - length for length in state.matches if kinds[end - length] != _HIDDEN_LATER)
            if state.matches and (start := next(starts, None)) is not None:
                cuts.append(kinds.count(_SHOWN, start))
        return cuts, _Tail(state, kinds[len(kinds) - state.depth :])


class StopScan(NamedTuple):
    """The state of the search. A stop may match with special tokens left out or written out, so there are two tails."""

    shown: _Tail
    spelled: _Tail
    matched: bool = False
    cut: int = 0  # After a match, the number of characters from the stop string's start to the end of the text.

    @staticmethod
    def start(stops: MatchState) -> "StopScan":
        return StopScan(_Tail(stops), _Tail(stops))

    def advance(self, text: str, hidden: str, *, may_stop: bool) -> "StopScan":
        """Read a token's text. `hidden` is the spelling of a special token that the text leaves out."""
        kinds = _SHOWN * len(text)
        cuts, shown = self.shown.advance(text, kinds)
        if hidden:
            text, kinds = hidden, _HIDDEN_FIRST.ljust(len(hidden), _HIDDEN_LATER)
        more_cuts, spelled = self.spelled.advance(text, kinds)
        if may_stop and (cuts or more_cuts):
            return StopScan(shown, spelled, matched=True, cut=max(cuts + more_cuts))
        return StopScan(shown, spelled)

    @property
    def undecided(self) -> int:
        """The number of characters at the end of the text that are, or may become, part of a stop string."""
        return self.cut if self.matched else max(tail.kinds.count(_SHOWN) for tail in (self.shown, self.spelled))
