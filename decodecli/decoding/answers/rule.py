"""What every rule that extracts an answer has in common."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from decodecli.decoding.answers.text import printable

PASSAGE_CHARACTERS = 72


class Found(NamedTuple):
    """A rule's reading of a text. The answer is None if the text has none, or has one that the rule cannot read."""

    answer: str | None = None
    start: int = 0  # `start` and `end` enclose the part of the text that was read.
    end: int = 0
    is_ambiguous: bool = False


class Extracted(NamedTuple):
    answer: str | None
    passage: str  # The part of the text that the answer came from, with a little of what surrounds it.
    is_ambiguous: bool = False  # The text had several different candidates, and nothing but order singled one out.


@dataclass(frozen=True)
class Rule:
    name: str
    read: Callable[[str], Found]
    read_reference: Callable[[str], str | None] | None = None  # By default a reference is read like an output.
    matches: Callable[[str, str], bool] = operator.eq  # This takes an answer and then an expected answer.

    def extract(self, text: str) -> Extracted:
        text = printable(text)
        found = self.read(text)
        return Extracted(found.answer, passage(text, found.start, found.end), found.is_ambiguous)

    def find(self, text: str) -> str | None:
        return self.read(printable(text)).answer

    def expected(self, reference: str) -> str | None:
        """The answer that a reference states. A guess would mark wrong outputs as right, so none is made."""
        if self.read_reference:
            return self.read_reference(printable(reference))
        found = self.read(printable(reference))
        return None if found.is_ambiguous else found.answer


def passage(text: str, start: int, end: int) -> str:
    """One short line that holds this part of the text. For an empty part, it is the end of the text."""
    if start == end:
        start = end = len(text.rstrip())
    end = min(end, start + PASSAGE_CHARACTERS)
    spare = PASSAGE_CHARACTERS - (end - start)
    last = min(max(end + spare // 3, PASSAGE_CHARACTERS), len(text.rstrip()))
    first = max(last - PASSAGE_CHARACTERS, 0)
    before, after = text[first:start], text[end:last]
    # A word that the window cuts is dropped, since half of a number would mislead.
    if first:
        before = "…" + before[next((at for at, one in enumerate(before) if one.isspace()), -1) + 1 :].lstrip()
    if text[last:].strip():
        after = (after.rpartition(" ")[0] if " " in after else after).rstrip() + "…"
    return " ".join((before + text[start:end] + after).split())
