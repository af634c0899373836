"""What a word is, in scripts that are written with spaces and in those that are not."""

import re
import unicodedata
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}"

Split = Callable[[str], list[str]]

_STRAY_TEXTS = 0.01  # the share of a model's English outputs that may wander into another script


@cache
def pattern(source: str) -> Any:
    """Compiled by regex, which knows scripts and graphemes. It is imported late, so that start-up stays quick."""
    import regex

    return regex.compile(source)


def composed(text: str) -> str:
    return unicodedata.normalize("NFC", text)


def is_unspaced(text: str) -> bool:
    """Whether it is mostly in a script without spaces. A Japanese name does not make an English text so."""
    if text.isascii():
        return False
    characters = pattern(f"[{UNSPACED}]").findall(text)
    other_words = pattern(rf"[^\W\d{UNSPACED}]+").findall(text)
    return len(characters) > len(other_words)


def words(text: str) -> list[str]:
    """What lies between spaces. In a text that has no use for them, each character of its script is a word."""
    text = composed(text)
    return list(_unspaced_word().findall(text)) if is_unspaced(text) else text.split()


def splitter(texts: Sequence[str]) -> Split:
    """`words`; but an English corpus is split at spaces throughout, as it is for published figures."""
    if sum(map(is_unspaced, texts)) > _STRAY_TEXTS * len(texts):
        return words
    return lambda text: composed(text).split()


def first_words(text: str, count: int) -> str:
    """With its spacing as it was."""
    word = _unspaced_word() if is_unspaced(text) else re.compile(r"\S+")
    starts = [match.start() for match in word.finditer(text)]
    return text if len(starts) <= count else text[: starts[count]].rstrip()


def bare_words(text: str) -> list[str]:
    """Letters and digits of any script, in lower case and without punctuation."""
    letter = rf"(?![{UNSPACED}])[\p{{L}}\p{{M}}\p{{N}}]"
    return list(pattern(rf"(?=[{UNSPACED}])(?=\w)\X|(?:{letter})+").findall(composed(text).lower()))


def non_ascii_share(texts: Sequence[str]) -> float:
    """The share of their letters that are outside the English alphabet."""
    if all(text.isascii() for text in texts):
        return 0.0
    letters = [character for text in texts for character in text if character.isalpha()]
    return sum(not letter.isascii() for letter in letters) / max(len(letters), 1)


def _unspaced_word() -> Any:
    return pattern(rf"(?=[{UNSPACED}])\X|[^\s{UNSPACED}]+")
