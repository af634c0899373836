"""Telling a closing answer from the number of an item in a list, on which an output that was cut off often ends."""

import re
from collections.abc import Callable
from itertools import pairwise

from decodecli.decoding.answers.rule import Found

_ITEM = re.compile(r"^[ #*-]*+(?:\(|(?P<step>[Ss]tep ))?(?P<number>\d\d?)(?(step)\b|[.)](?![^\s*]))", re.MULTILINE)


def beside_item_numbers(text: str, read_last: Callable[[str], Found]) -> Found:
    """What `read_last` finds in the text, once the numbers that count items or steps are set aside."""
    text = _without_item_numbers(text)
    found = read_last(text)
    item = _ITEM.match(text, text.rfind("\n", 0, found.start) + 1)
    if not item or len(item["number"]) > 1 or not found.start <= item.start("number") < found.end <= item.end():
        return found
    # A lone "3." may be the answer, or the start of an item. It yields to a clear conclusion before it.
    before = text[: item.start()]
    earlier = read_last(before) if before.rstrip("*\r\n ").endswith(".") else Found()
    if earlier.answer is None or earlier.answer.rpartition("=")[2].strip() == found.answer:
        return found
    return (found if earlier.is_ambiguous else earlier)._replace(is_ambiguous=True)


def _without_item_numbers(text: str) -> str:
    """The text with spaces in place of the numbers of steps and of consecutive items, so no position changes."""
    items = list(_ITEM.finditer(text))
    counting = [item for item in items if item["step"]]
    for first, second in pairwise(items):
        if int(second["number"]) == int(first["number"]) + 1:
            counting += [first, second]
    characters = list(text)
    for item in counting:
        characters[item.start() : item.end()] = re.sub(r"[^*]", " ", item[0])
    return "".join(characters)
