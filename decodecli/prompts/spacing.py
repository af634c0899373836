"""Whether a space goes between a prompt and the answer that follows it."""

import unicodedata

_OPENING = "([{\N{LEFT DOUBLE QUOTATION MARK}\N{LEFT SINGLE QUOTATION MARK}"
_QUOTES = "\"'`"


def needs_space(text: str) -> bool:
    """Whether a word that follows this text starts with a space.

    None is needed after whitespace, an opening bracket or quote, or Chinese or Japanese, which put none between words.
    """
    last = text[-1:]
    if not last.strip() or last in _OPENING:
        return False
    if last in _QUOTES:
        return bool(text[-2:-1].strip()) and text[-2] not in f"{_OPENING}:="
    is_wide = unicodedata.east_asian_width(last) in ("W", "F") and unicodedata.category(last) != "So"  # So is emoji.
    return not is_wide or unicodedata.name(last, "").startswith("HANGUL")
