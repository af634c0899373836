"""The rule `regex`. The pattern may come from a server's client, so its memory and its time are both limited."""

import re
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from decodecli.decoding.answers.rule import Found
from decodecli.decoding.answers.statements import MAX_CANDIDATES
from decodecli.errors import DecodeError

MAX_PATTERN_SIZE = 50_000  # Each element of a compiled pattern takes a few hundred bytes.

# A repeat with a least count. In verbose mode, spaces and comments may stand before it and among its digits.
_REPEAT = re.compile(r"(?P<of_group>(?<=[)\s]))?(?:\+|\{(?P<count>(?:[\d\s]|#.*+)++))")


def last_match(pattern: str, seconds_left: Callable[[], float]) -> Callable[[str], Found]:
    compiled = _compiled(pattern)

    def read(text: str) -> Found:
        try:
            if (seconds := seconds_left()) <= 0:  # The library would take a negative timeout for none.
                raise TimeoutError
            # A pattern such as \d* also matches the empty string at the end of every text.
            matches = [match for match in compiled.finditer(text, timeout=seconds) if match[0]]
        except (TimeoutError, MemoryError):
            raise DecodeError(f"regex:{pattern:.60} takes too long to match", "simplify it") from None
        if not matches:
            return Found()
        answer = _answer(matches[-1])
        start, end = matches[-1].span()
        return Found(answer, start, end, any(_answer(one) != answer for one in matches[-MAX_CANDIDATES:]))

    return read


def _answer(match: Any) -> str | None:
    return next((group for group in match.groups() if group is not None), match[0]).strip() or None


@lru_cache(maxsize=4)
def _compiled(pattern: str) -> Any:
    import regex  # Unlike re, this library can time out on a pattern that backtracks for ever.

    if not pattern:
        raise DecodeError(r"regex: needs a pattern, as in 'regex:Answer: (\w+)'")
    if _unrolled_size(pattern) > MAX_PATTERN_SIZE:
        cause = f"regex:{pattern:.60} is too large: its repeats could expand to over {MAX_PATTERN_SIZE:,} elements"
        raise DecodeError(cause, "lower their counts", "repeat fewer groups")
    try:
        return regex.compile(pattern, cache_pattern=False)  # The library's own cache would keep 500 patterns.
    except (regex.error, ValueError, KeyError, RecursionError, OverflowError) as error:
        raise DecodeError(f"regex:{pattern:.60} is not a valid pattern: {error}") from None


def _unrolled_size(pattern: str) -> int:
    """An upper bound on the size of the compiled pattern, which holds a copy of a group for each required repeat.

    The bound takes every repeated group to contain all the others. It needs no parser, so no syntax can mislead it.
    """
    size, copies = len(pattern), 1
    for repeat in _REPEAT.finditer(pattern):
        count = int(re.sub(r"#.*|\s", "", repeat["count"] or "1").lstrip("0")[:9] or 0)
        if repeat["of_group"] is None:
            size += count
        else:
            copies = min(copies * (count + 1), MAX_PATTERN_SIZE)
    return size * copies
