"""Finding stop strings in text that arrives in pieces."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from decodecli.decoding.detokenize import Detokenizer

# The kinds of character in a tail: part of the output's text, or the first or a later character of a special token
# that the text leaves out.
_SHOWN = "t"
_HIDDEN_FIRST = "S"
_HIDDEN_LATER = "s"


class _Tail(NamedTuple):
    """The most recent characters, which are kept so that a stop string can span several tokens."""

    text: str = ""
    kinds: str = ""  # The kind of each character.

    def matches(self, stops: Sequence[str], old: int) -> Iterator[int]:
        """For each match that ends after the first `old` characters, the length of the output's text to cut."""
        for stop in stops:
            start = self.text.find(stop, max(0, old - len(stop) + 1))
            # The stop "end" is not meant to match inside <|im_end|>.
            while start >= 0 and self.kinds[start] == _HIDDEN_LATER:
                start = self.text.find(stop, start + 1)
            if start >= 0:
                yield self.kinds.count(_SHOWN, start)

    def undecided(self, stops: Sequence[str]) -> int:
        for start in range(len(self.text)):
            if any(stop.startswith(self.text[start:]) for stop in stops):
                return self.kinds.count(_SHOWN, start)
        return 0


@dataclass(frozen=True)
class StopScan:
    """The state of the search. A stop may match with special tokens left out or written out, so there are two tails."""

    detokenizer: Detokenizer
    tails: tuple[_Tail, ...] = (_Tail(), _Tail())
    matched: bool = False
    cut: int = 0  # After a match, the number of characters from the stop string's start to the end of the text.

    def skip(self, token: int) -> "StopScan":
        """Advance past a token in which no stop string may start."""
        return StopScan(self.detokenizer.advance(token)[1])

    def advance(self, token: int, stops: Sequence[str], *, may_stop: bool) -> "StopScan":
        piece, detokenizer = self.detokenizer.advance(token)
        shown = spelled = _Tail(piece, _SHOWN * len(piece))
        if self.detokenizer.hides(token):
            spelling = detokenizer.codec.spelling(token) or " "
            spelled = _Tail(spelling, _HIDDEN_FIRST.ljust(len(spelling), _HIDDEN_LATER))

        keep = max(map(len, stops))
        tails = []
        cuts: list[int] = []
        for old, new in zip(self.tails, (shown, spelled), strict=True):
            whole = _Tail(old.text + new.text, old.kinds + new.kinds)
            # Only matches that end in this piece count: any earlier match came before stopping was allowed.
            cuts += whole.matches(stops, len(old.text)) if may_stop else ()
            tails.append(_Tail(whole.text[-keep:], whole.kinds[-keep:]))
        if cuts:
            return StopScan(detokenizer, matched=True, cut=max(cuts))
        return StopScan(detokenizer, tuple(tails))

    def undecided(self, stops: Sequence[str]) -> int:
        """The number of characters at the end of the text that could be the start of a stop string."""
        return max(tail.undecided(stops) for tail in self.tails)
