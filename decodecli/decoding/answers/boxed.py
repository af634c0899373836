r"""The rule `boxed`: the last \boxed{...}, in one spelling of its LaTeX. No algebra is done."""

import re

from decodecli.decoding.answers.numerals import NUMERAL, value_of
from decodecli.decoding.answers.rule import Found
from decodecli.decoding.answers.statements import boxes
from decodecli.decoding.answers.text import unwrapped

_TOKEN = r"\\[A-Za-z]++|[^\s{}\\]"
_SPELLINGS = [
    (r"\\[cdt]frac", r"\\frac"),
    (r"°|\\degree\b", r"^\\circ"),
    ("π", r"\\pi "),
    (r"\\([lgn]e)q\b", r"\\\1"),
    # LaTeX needs no braces around an argument of one token, so they are always added.
    (rf"(\\frac|\\sqrt(?!\[)|[\^_])\s*+({_TOKEN})", r"\1{\2}"),
    (rf"(\\frac\s*+\{{(?:[^{{}}]|\{{[^{{}}]*+\}})*+\}})\s*+({_TOKEN})", r"\1{\2}"),
]


def read_boxed(text: str) -> Found:
    found = [(box, answer) for box in boxes(text) if (answer := one_spelling(box.clause))]
    if not found:
        return Found()
    box, answer = found[-1]
    return Found(answer, box.start, box.end, any(other != answer for _, other in found))


def read_boxed_reference(reference: str) -> str | None:
    return read_boxed(reference).answer or one_spelling(reference)


def one_spelling(text: str) -> str:
    """A formula without the LaTeX that only affects its appearance. A lone number becomes its value."""
    text = " ".join(unwrapped(re.sub(r",\\!\s*", ",", text)).split()).removesuffix(".")
    # Most spaces are removed only afterwards, because 2, 100 is a list and no number.
    if (numeral := NUMERAL.fullmatch(re.sub(r"(?<=[-/{}]) | (?=[/{}])", "", text))) and (value := value_of(numeral)):
        return value
    for spelling, usual in _SPELLINGS:
        text = re.sub(spelling, usual, text)
    return re.sub(r"(?<!\d) | (?!\d)", "", text)
