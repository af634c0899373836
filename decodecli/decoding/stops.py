"""Finding stop strings in text that arrives in pieces."""

from collections.abc import Sequence
from dataclasses import dataclass

from decodecli.decoding.text import Cursor


@dataclass(frozen=True)
class StopScan:
    cursor: Cursor
    tail: str = ""  # just enough recent text for a stop to straddle two pieces
    overshoot: int = 0  # once a stop has matched: characters from its start to the end of the text

    def advance(self, token: int, stops: Sequence[str], *, forced: bool, armed: bool) -> "StopScan":
        piece, cursor = self.cursor.advance(token)
        if forced:
            return StopScan(cursor)
        text = self.tail + piece
        if armed:
            # Only matches that end in this piece count: earlier ones fell while stops were suspended.
            starts = [text.find(stop, max(0, len(self.tail) - len(stop) + 1)) for stop in stops]
            if found := [start for start in starts if start >= 0]:
                return StopScan(cursor, overshoot=len(text) - min(found))
        return StopScan(cursor, text[-max(map(len, stops)) :])

    def undecided(self, stops: Sequence[str]) -> int:
        """How many of the last characters may yet turn out to start a stop."""
        starts = range(len(self.tail))
        return next((len(self.tail) - at for at in starts if any(s.startswith(self.tail[at:]) for s in stops)), 0)
