"""Answer extraction, for voting and grading. Answers that mean the same are normalised to equal strings."""

import json
import re
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, NamedTuple

from decodecli.errors import DecodeError, suggest

PATTERN_SECONDS = 2.0  # The time that a user's pattern may take on one text.

_CLOSING_PUNCTUATION = ".,;:!?…\u3002\u3001\uff0e\uff0c\uff1b\uff1a\uff01\uff1f\u0964\u0965\u060c\u061b\u061f\u06d4"

_NUMBER = re.compile(
    r"""
    (?P<minus> (?<![0-9A-Za-z)\]%-]) [-\u2212] \\?[$€£¥]? )?  # After a word or a number, a dash is no sign.
    (?:
        (?<![\d/]) (?P<above>\d{1,99}) / (?P<below>(?!0+\b)\d{1,99}) (?![\d/]|[.,]\d)  # A fraction, but not a date.
      | (?P<digits> (?: \d{1,3} (?:,\d{3})+ (?!\d) | \d+ ) (?:\.\d+)? | (?<![\w.]) \.\d+ )
        (?P<exponent> [eE][-+]?\d{1,3} \b )?
    )
    """,
    re.VERBOSE,
)
_LATEX_FRACTION = re.compile(r"(?<!\d)\\[dt]?frac\{(\d+)\}\{(\d+)\}")

# "A" and "I" before a lower-case word are the article and the pronoun, and not choices.
_LETTER = r"(?!A (?!is\b|because\b)[a-z]|I [a-z])([A-J])(?![\w'\u2019-]|\.\w)"
_CHOICES = [  # The surest way of naming a choice comes first.
    re.compile(r"\A\W*([A-Ja-j])\W*\Z"),
    re.compile(rf"(?:(?i:answer)(?:\W+(?i:is|be|would|will|should|option|choice))*|\\boxed(?:\{{\\text)?)\W+{_LETTER}"),
    re.compile(r"(?i:answer(?:\W+is)?)\W+([a-j])(?:\)|\W*\Z)"),
    re.compile(r"\A[\s*(\[]*([A-Ja-j])[*]*[.):\]](?!\w)(?!.*\n[\s*(\[]*[A-Ja-j][.):\]])", re.DOTALL),
]
_ANY_LETTER = re.compile(rf"(?<![\w'\u2019.°-]){_LETTER}")


class Extracted(NamedTuple):
    answer: str
    passage: str  # The part of the text that the answer came from, with a little of what surrounds it.
    is_ambiguous: bool = False  # The text had several different candidates, and nothing singled one out.


@dataclass(frozen=True)
class Rule:
    name: str
    find: Callable[[str], str | None]  # This returns None if the text has no answer.
    normalise: Callable[[str], str] | None = None  # This normalises a reference in which `find` finds nothing.

    def extract(self, text: str) -> Extracted | None:
        answer = self.find(text)
        return None if answer is None else Extracted(answer, text)

    def matches(self, answer: str, expected: str) -> bool:
        return answer == expected

    def expected(self, reference: str) -> str | None:
        """The answer that a reference states. If it states none, some rules take the whole reference as the answer."""
        found = self.find(reference)
        if found is None and self.normalise:
            return self.normalise(reference)
        return found


def read_rule(written: str) -> Rule:
    name, colon, pattern = written.partition(":")
    if name == "regex" and colon:
        return Rule(written, _last_match(pattern), _composed)
    if written not in RULES:
        advice = suggest(written, RULE_NAMES) or f"choose from {', '.join(RULE_NAMES)}"
        raise DecodeError(f"{written!r:.60} is not a rule that extracts an answer", advice)
    return RULES[written]


def folded(text: str) -> str:
    """The text case-folded, stripped of outer whitespace, and in Unicode's composed form."""
    return _composed(unicodedata.normalize("NFD", text).casefold())


def plain(text: str) -> str:
    """The folded text without its closing punctuation, unless the text is only punctuation."""
    text = folded(text)
    return text.rstrip(_CLOSING_PUNCTUATION + " \t\r\n\xa0\u202f") or text


def _composed(text: str) -> str:
    return unicodedata.normalize("NFC", text).strip()


def _exact(text: str) -> str | None:
    return plain(text) or None


def _last_number(text: str) -> str | None:
    matches = list(_NUMBER.finditer(_without_latex(text)))
    return _value(matches[-1]) if matches else None


def _without_latex(text: str) -> str:
    return _LATEX_FRACTION.sub(r"\1/\2", text.replace("{,}", ","))


def _value(number: re.Match[str]) -> str:
    if number["digits"]:
        value = Decimal(number["digits"].replace(",", "") + (number["exponent"] or ""))
    else:
        value = Decimal(number["above"]) / Decimal(number["below"])
    written = f"{value:f}"
    if "." in written:
        written = written.rstrip("0").removesuffix(".")
    return f"-{written}" if number["minus"] and value else written


def _choice(text: str) -> str | None:
    for pattern in _CHOICES:
        if letters := pattern.findall(text):
            return str(letters[-1]).upper()
    # A text that names several letters and picks none has not answered.
    named = set(_ANY_LETTER.findall(text))
    return named.pop() if len(named) == 1 else None


def _last_box(text: str) -> str | None:
    opened: list[int | None] = []  # For each open brace, the start of its content if it is a \boxed.
    content = ""
    for brace in re.finditer(r"\\boxed\s*\{|\\[{}\\]|[{}]", text):
        if brace[0] == "{":
            opened.append(None)
        elif brace[0].startswith("\\boxed"):
            opened.append(brace.end())
        elif brace[0] == "}" and opened and (start := opened.pop()) is not None:
            content = text[start : brace.start()]
    return _formula(content) or None


def _formula(text: str) -> str:
    """Remove the LaTeX that only affects a formula's appearance. A lone number is normalised to its value."""
    text = re.sub(r"\\text(?:bf)?\{([^{}]*)\}", r"\1", _composed(text))
    text = re.sub(r"\s|\\?\$|\\[,;!]|\\(?:left|right)\b", "", text)
    text = re.sub(r"\\[dt]frac", r"\\frac", text)
    number = _NUMBER.fullmatch(_without_latex(text))
    return _value(number) if number else text


def _parsed(text: str) -> str | None:
    """Parse the whole text as JSON, or else its last fenced code block, and return it in a canonical form."""
    for candidate in [text, *re.findall(r"```(?i:json)?(.*?)```", text, re.DOTALL)[-1:]]:
        try:
            value = json.loads(candidate, parse_float=_whole_if_possible)
            return _composed(json.dumps(value, sort_keys=True, ensure_ascii=False, allow_nan=False))
        except (ValueError, RecursionError):
            continue
    return None


def _whole_if_possible(written: str) -> Any:
    value = float(written)
    return int(value) if value.is_integer() else value


def _as_json_string(text: str) -> str:
    return json.dumps(_composed(text), ensure_ascii=False)


def _last_match(pattern: str) -> Callable[[str], str | None]:
    import regex  # Unlike re, this library can time out on a pattern that backtracks for ever.

    if not pattern:
        raise DecodeError(r"regex: needs a pattern, as in 'regex:Answer: (\w+)'")
    try:
        compiled = regex.compile(pattern)
    except (regex.error, RecursionError, OverflowError) as error:
        raise DecodeError(f"regex:{pattern:.60} is not a valid pattern: {error}") from None

    def find(text: str) -> str | None:
        try:
            matches = list(compiled.finditer(unicodedata.normalize("NFC", text), timeout=PATTERN_SECONDS))
        except TimeoutError:
            raise DecodeError(
                f"regex:{pattern:.60} took over {PATTERN_SECONDS:g} s on one text", "simplify it"
            ) from None
        # A pattern such as \d* also matches the empty string at the end of every text.
        last = next((match for match in reversed(matches) if match[0]), None)
        if last is None:
            return None
        answer = next((group for group in last.groups() if group is not None), last[0])
        return _composed(answer) or None

    return find


RULES = {
    rule.name: rule
    for rule in (
        Rule("exact", _exact),
        Rule("number", _last_number),
        Rule("choice", _choice),
        Rule("boxed", _last_box, _formula),
        Rule("json", _parsed, _as_json_string),
    )
}
RULE_NAMES = [*RULES, "regex:PATTERN"]
