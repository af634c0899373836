"""Answer extraction, for voting and grading. Answers that mean the same are normalised to equal strings."""

import json
import math
import re
from collections import deque
from time import thread_time
from typing import Any

from decodecli.decoding.answers.boxed import read_boxed, read_boxed_reference
from decodecli.decoding.answers.choice import read_choice
from decodecli.decoding.answers.number import read_number, read_number_reference
from decodecli.decoding.answers.pattern import last_match
from decodecli.decoding.answers.rule import Extracted, Found, Rule
from decodecli.decoding.answers.statements import MAX_CANDIDATES
from decodecli.decoding.answers.text import folded, plain, printable
from decodecli.errors import DecodeError, suggest

__all__ = ["RULES", "RULE_NAMES", "Extracted", "Rule", "folded", "plain", "read_rule"]

PATTERN_SECONDS = 2.0  # The time that a user's pattern may take on one text.


def read_rule(written: str, deadline: float = math.inf) -> Rule:
    """`deadline` is the `thread_time` by which a user's pattern must have matched all of its texts."""
    name, colon, pattern = written.partition(":")
    if name == "regex" and colon:
        read = last_match(pattern, lambda: min(PATTERN_SECONDS, deadline - thread_time()))
        return Rule(written, read, lambda reference: read(reference).answer or reference.strip())
    if written not in RULES:
        advice = suggest(written, RULE_NAMES) or f"choose from {', '.join(RULE_NAMES)}"
        raise DecodeError(f"{written!r:.60} is not a rule that extracts an answer", advice)
    return RULES[written]


def _read_exact(text: str) -> Found:
    return Found(plain(text) or None, 0, len(text))


def _read_json(text: str) -> Found:
    """The whole text as JSON, or else its last fenced code block."""
    if answer := _canonical_json(text):
        return Found(answer, 0, len(text))
    blocks = deque(re.finditer(r"```(?i:json)?(.*?)```", text, re.DOTALL), MAX_CANDIDATES)
    values = [_canonical_json(block[1]) for block in blocks]
    return Found(values[-1], *blocks[-1].span(1), len(set(values) - {None}) > 1) if blocks else Found()


def _read_json_reference(reference: str) -> str:
    return _read_json(reference).answer or json.dumps(reference.strip(), ensure_ascii=False)


def _canonical_json(text: str) -> str | None:
    try:
        value = json.loads(text, parse_float=_whole_if_possible)
        return printable(json.dumps(value, sort_keys=True, ensure_ascii=False, allow_nan=False))
    except (ValueError, RecursionError):
        return None


def _whole_if_possible(written: str) -> Any:
    value = float(written)
    return int(value) if value.is_integer() and abs(value) <= 1e22 else value  # Larger powers of ten are not exact.


RULES = {
    rule.name: rule
    for rule in (
        Rule("exact", _read_exact),
        Rule("number", read_number, read_number_reference),
        Rule("choice", read_choice),
        Rule("boxed", read_boxed, read_boxed_reference),
        Rule("json", _read_json, _read_json_reference),
    )
}
RULE_NAMES = [*RULES, "regex:PATTERN"]
