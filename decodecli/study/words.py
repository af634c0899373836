"""Splitting text into words and n-grams, in scripts that are written with spaces and in those that are not."""

import re
import unicodedata
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from decodecli.decoding.answers.numerals import numerals

UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}"

Split = Callable[[str], list[str]]

_STRAY_TEXTS = 0.01  # The share of a model's English outputs that may stray into another script.


@cache
def pattern(source: str) -> Any:
    """Compile with the regex module, which knows scripts and graphemes. The late import keeps start-up quick."""
    import regex

    return regex.compile(source)


def composed(text: str) -> str:
    return unicodedata.normalize("NFC", text)


def is_unspaced(text: str) -> bool:
    """Whether the text is mostly in a script without spaces. English with a Japanese name in it is not."""
    if text.isascii():
        return False
    characters = pattern(f"[{UNSPACED}]").findall(text)
    other_words = pattern(rf"[^\W\d{UNSPACED}]+").findall(text)
    return len(characters) > len(other_words)


def words(text: str) -> list[str]:
    """Split at spaces. In a text whose script has no spaces, each character is a word."""
    text = composed(text)
    return list(_unspaced_word().findall(text)) if is_unspaced(text) else text.split()


def splitter(texts: Sequence[str]) -> Split:
    """Choose how to split a corpus. An English corpus is split only at spaces, as it is for published figures."""
    if sum(map(is_unspaced, texts)) > _STRAY_TEXTS * len(texts):
        return words
    return lambda text: composed(text).split()


def ngrams(text: str, size: int, split: Split) -> list[tuple[str, ...]]:
    found = split(text)
    return list(zip(*(found[start:] for start in range(size)), strict=False))


def count_repeats(text: str, size: int, split: Split = words) -> tuple[int, int]:
    """The number of word n-grams that repeat an earlier one, and the total, for rep-n (Welleck et al., 2020)."""
    found = ngrams(text, size, split)
    return len(found) - len(set(found)), len(found)


def first_words(text: str, count: int) -> str:
    """The first `count` words, with their original spacing."""
    word = _unspaced_word() if is_unspaced(text) else re.compile(r"\S+")
    starts = [match.start() for match in word.finditer(text)]
    return text if len(starts) <= count else text[: starts[count]].rstrip()


def bare_words(text: str) -> list[str]:
    """The runs of letters and digits, in any script, in lower case and without punctuation."""
    letter = rf"(?![{UNSPACED}])[\p{{L}}\p{{M}}\p{{N}}]"
    return list(pattern(rf"(?=[{UNSPACED}])(?=\w)\X|(?:{letter})+").findall(composed(text).lower()))


def find_phrase(text: str, phrase: str) -> tuple[int, int] | None:
    """Where a phrase occurs as whole words and whole numbers, so that neither 3.7, 3/7, 2^7 nor -7 contains 7."""
    letter = rf"(?:(?![{UNSPACED}])\w)"  # Scripts without spaces need no word boundary.
    inside_a_word = pattern(rf"(?<={letter}){letter}|(?<=\d)[.,:]\d|(?<=\d[.,:])\d")
    numbers = numerals(text, len(text)) if re.search(r"\d", phrase) else []
    inside_a_number = {at for one in numbers for at in range(one.start + 1, one.end)}
    in_formulas = {(one.start, one.end) for one in numbers if one.in_formula}
    in_formulas -= {year.span(1) for year in re.finditer(r"\d/\d\d?/(\d{4})", text)}
    for found in re.finditer(f"(?={re.escape(phrase)})", text):
        edges = (found.start(), found.start() + len(phrase))
        cuts = any(edge in inside_a_number or inside_a_word.match(text, edge) for edge in edges)
        if not cuts and edges not in in_formulas:
            return edges
    return None


def non_ascii_share(texts: Sequence[str]) -> float:
    """The share of the texts' letters that are outside the English alphabet."""
    if all(text.isascii() for text in texts):
        return 0.0
    letters = [character for text in texts for character in text if character.isalpha()]
    return sum(not letter.isascii() for letter in letters) / max(len(letters), 1)


def _unspaced_word() -> Any:
    return pattern(rf"(?=[{UNSPACED}])\X|[^\s{UNSPACED}]+")
