"""Finding stop strings in text that arrives in pieces."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from decodecli.decoding.text import Cursor

# What each character of a tail is: in the output's text, or in the spelling of a special token that the text omits.
_SHOWN = "t"
_HIDDEN_FIRST = "S"
_HIDDEN_LATER = "s"


class _Tail(NamedTuple):
    """Just enough recent characters for a stop to straddle two pieces."""

    text: str = ""
    kinds: str = ""

    def matches(self, stops: Sequence[str], old: int) -> Iterator[int]:
        """The length of shown text to cut for each match that ends after the first `old` characters."""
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
    """A stop may match the text as it is shown, or with special tokens spelled out, so there is a tail of each."""

    cursor: Cursor
    tails: tuple[_Tail, ...] = (_Tail(), _Tail())
    matched: bool = False
    overshoot: int = 0  # Once a stop has matched: the characters from its start to the end of the text.

    def skip(self, token: int) -> "StopScan":
        """Past a token in which no stop may start."""
        return StopScan(self.cursor.advance(token)[1])

    def advance(self, token: int, stops: Sequence[str], *, armed: bool) -> "StopScan":
        piece, cursor = self.cursor.advance(token)
        shown = spelled = _Tail(piece, _SHOWN * len(piece))
        if self.cursor.hides(token):
            spelling = cursor.codec.spelling(token) or " "
            spelled = _Tail(spelling, _HIDDEN_FIRST.ljust(len(spelling), _HIDDEN_LATER))

        keep = max(map(len, stops))
        tails = []
        cuts: list[int] = []
        for old, new in zip(self.tails, (shown, spelled), strict=True):
            whole = _Tail(old.text + new.text, old.kinds + new.kinds)
            # Only matches that end in this piece count: earlier ones fell while stops were suspended.
            cuts += whole.matches(stops, len(old.text)) if armed else ()
            tails.append(_Tail(whole.text[-keep:], whole.kinds[-keep:]))
        if cuts:
            return StopScan(cursor, matched=True, overshoot=max(cuts))
        return StopScan(cursor, tuple(tails))

    def undecided(self, stops: Sequence[str]) -> int:
        """How many of the last characters may yet turn out to start a stop."""
        return max(tail.undecided(stops) for tail in self.tails)
