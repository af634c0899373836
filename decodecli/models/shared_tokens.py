"""Comparing two vocabularies. Models can share ids if one only adds tokens, as a chat model does to its base."""

from collections.abc import Sequence
from itertools import zip_longest

Spellings = Sequence[str | None]  # Each token's entry in a vocabulary, by id. An id with no token has None.


def added_tokens(ours: Spellings, theirs: Spellings) -> list[int]:
    """The ids that have a token only in `ours`."""
    return [token for token, (own, other) in enumerate(zip_longest(ours, theirs)) if own is not None and other is None]


def conflict(ours: Spellings, theirs: Spellings) -> str | None:
    """Describe how two vocabularies differ, unless one holds every token of the other under the same id."""
    for token, (own, other) in enumerate(zip(ours, theirs, strict=False)):
        if own != other and None not in (own, other):
            return f"token {token} is {other!r} there and {own!r} here"
    if added_tokens(ours, theirs) and added_tokens(theirs, ours):
        return "each has tokens that the other lacks"
    return None
