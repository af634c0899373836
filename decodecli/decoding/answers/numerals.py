"""Reading the numbers in a text whose markup has been removed. Equal values are written as equal strings."""

import re
import unicodedata
from collections import deque
from decimal import MAX_EMAX, MIN_EMIN, Context, Decimal
from typing import NamedTuple

_SCALES = {"thousand": 3, "million": 6, "billion": 9, "trillion": 12}
_SUPERSCRIPTS = "⁰¹²³⁴⁵⁶⁷⁸⁹"
_AS_DIGITS = str.maketrans(_SUPERSCRIPTS + "⁻", "0123456789-", "^{}()")
_ARITHMETIC = Context(prec=28, Emax=MAX_EMAX, Emin=MIN_EMIN)

_DIGITS = r"""(?: (?!0)\d{1,3} (?:,\d{3})++ (?!\d) | \d\d? (?:,\d\d){1,9} ,\d{3} (?!\d)  # The second form is India's.
  | (?!0)\d{1,3} (?:[ ]\d{3})++ (?![\d/]|-[a-z]) | \d++ ) (?:\.\d++)?+"""
_ARGUMENT = rf"[ ]? (?: \d | \{{ [ ]? -? {_DIGITS} [ ]? \}} )"
_POWER = rf"(?: \^ (?: [-+]?\d{{1,3}} | [{{(][-+]?\d{{1,3}}[}})] ) | ⁻?[{_SUPERSCRIPTS}]{{1,3}} ) (?!\d)"
NUMERAL = re.compile(
    rf"""
    (?=[-\u2013\d.\\¼-¾⅐-⅞])
    # After a word or a number, a dash is no sign.
    (?P<minus> (?<![0-9A-Za-z)\]}}%-]) (?: -[ ](?=\\) | [-\u2013] ) [$€£¥₹]? )?
    (?:
        (?: (?P<whole>\d{{1,99}}+) (?: [ ]and[ ] | [ ] | (?=[\\¼-¾⅐-⅞]) ) )?
        (?: (?<![\d/]) (?P<above>\d{{1,99}}+) [/\u2044] (?P<below>-?\d{{1,99}}+) (?![/]|[.,]\d)  # This is no date.
          | \\[cdt]?frac (?P<top>{_ARGUMENT}) (?P<bottom>{_ARGUMENT})
          | (?P<glyph>[¼-¾⅐-⅞]) )
      | 10 (?P<power_of_ten>{_POWER})
      | (?P<digits> {_DIGITS} | (?<![\w.]) \.\d++ )
        (?: [eE] (?P<exponent>[-+]?\d{{1,3}}) \b | [ ]? (?:[x\xd7*·]|\\times|\\cdot) [ ]? 10 (?P<power>{_POWER}) )?
    )
    (?: [ ] (?P<scale>(?i:{"|".join(_SCALES)})) \b )?
    """,
    re.VERBOSE,
)

# A digit that belongs to a unit or a name, as in m^2, s^{-1}, x_1 and CO2.
_IN_A_NAME = re.compile(r"(?:[A-Za-z]|[A-Za-z][\^_][{(]?)\Z")
_FORMULA_BEFORE = re.compile(
    r"(?:[\^√∛]|\d_|\\?(?:sqrt|\blog|\bln|\bsin|\bcos|\btan|\bexp)|\\(?:[cdt]?frac|d?binom|overline|dot)|[}\]]\{|\d:"
    r"|(?:[\d)}π]|\b[a-z]|\\pi)/)[ ]?(?<!:[ ])[{(\[]?[ ]?\Z"
)
_FORMULA_AFTER = re.compile(
    rf"\)?(?:\^(?![{{ ]?(?:\\circ|°|o\b|st|nd|rd|th))|[{_SUPERSCRIPTS}])"
    r"|_\{?\d|:\d|/(?:[\d(\\π√]|[xyzn]\b)|[abinxyz]\b|\}\{"
    r"|[ ]?(?:[π√]|\\?(?:pi|sqrt)(?![a-z])|\.?\\(?:[cdt]?frac|overline|dot\b|log|ln|sin|cos|tan|theta|alpha)|e\^)"
)
_OPERATOR = r"(?:[+*/\xd7÷·±<>≤≥]|\\(?:times|cdot|div|pm|[lg]eq?)(?![a-z]))"
# The words between two operands, with the first one's unit, as in "5 apples plus 3".
_IN_WORDS = (
    r"%?(?:[ ][a-z]{1,12})?[ ](?i:times(?:[ ]as[ ](?:many|much)[ ]as)?|plus|minus|take[ ]away|mod(?:ulo)?"
    r"|(?:divided|multiplied|increased|decreased)[ ]by|added[ ]to|subtracted[ ]from|to[ ]the[ ]power(?:[ ]of)?)"
)
_OPERATOR_BEFORE = re.compile(
    rf"(?:[\w)}}%][ ]?{_OPERATOR}|(?:\b[a-zA-Z]|\d[a-z]|[)}}π]|\\pi)[ ]?-|\d(?:[ ]?x|{_IN_WORDS}))"
    r"[ ]?\(?\Z"
)
# After a number, these words make it an operand.
OPERATION_IN_WORDS = re.compile(rf"{_IN_WORDS}[ ][$(-]*+\d|[ ](?:squared|cubed|factorial)\b")
# After a calculation, these words do the work of an equals sign.
RESULT_IN_WORDS = re.compile(
    r"(?:,?[ ](?:(?:which|that|and[ ]that)[ ])?(?:is(?:[ ]equal[ ]to)?|equals|gives|makes|yields|comes[ ]to"
    r"|i\.e\.|for[ ]a[ ]total[ ]of)|,[ ](?:or|so))(?:[ ](?:us|about|exactly))?,?[ ](?=[$€£\\(-]*+\d)"
)
# These words often only describe a number, as in "96 over 4 days". They calculate if a result follows at once.
WORKED_OUT = re.compile(
    r"(?:%|[ ]percent)?[ ](?:-|of|over|by|less|(?:more|less)[ ]than)[ ]\$?\d[\d,.]{0,20}(?<=\d)"
    rf"(?!,?[ ](?:or|so)[ ])(?:[ ]?=|{RESULT_IN_WORDS.pattern})"
)
_OPERATOR_AFTER = re.compile(rf"%?\)?[ ]?(?:(?!/\w){_OPERATOR}[ ]?[\w(\\]|x[ ]?\d|-[ ]?(?:[(\\]|[b-z]\b))")


class Numeral(NamedTuple):
    value: str
    start: int
    end: int
    in_formula: bool  # The numeral is part of a value that it does not equal, as in 3\sqrt{2}, 2^5 and 3:30.
    is_operand: bool  # The numeral is part of a sum or a product that the text does not work out there.

    @property
    def stands_alone(self) -> bool:
        return not (self.in_formula or self.is_operand)


def numerals(text: str, limit: int) -> list[Numeral]:
    """The last `limit` numerals of an unwrapped text."""
    found = []
    for match in deque(NUMERAL.finditer(text), limit):
        start, end = match.span()
        before = text[max(start - 32, 0) : start]
        if len(match[0].lstrip("-")) == 1 and _IN_A_NAME.search(before) and not _OPERATOR_BEFORE.search(before):
            continue
        value = value_of(match)
        in_formula = value is None or _FORMULA_BEFORE.search(before) or _FORMULA_AFTER.match(text, end)
        operates = _OPERATOR_AFTER.match(text, end) or OPERATION_IN_WORDS.match(text, end)
        is_operand = operates or _OPERATOR_BEFORE.search(before)
        found.append(Numeral(value or "", start, end, bool(in_formula), bool(is_operand)))
    return found


def value_of(numeral: re.Match[str]) -> str | None:
    """A match of `NUMERAL` as a plain decimal. A fraction over zero has no value."""
    if numeral["digits"] or numeral["power_of_ten"]:
        value = _decimal(numeral["digits"] or "1")
    else:
        parts = unicodedata.normalize("NFKD", numeral["glyph"] or "").split("\u2044")
        above = _decimal(numeral["above"] or numeral["top"] or parts[0])
        below = _decimal(numeral["below"] or numeral["bottom"] or parts[1])
        if not below:
            return None
        # A mixed number is divided only once, so that 2 1/3 and 7/3 are rounded alike.
        value = _ARITHMETIC.divide(_ARITHMETIC.fma(Decimal(numeral["whole"] or 0), below, above), below)
    power = numeral["exponent"] or numeral["power"] or numeral["power_of_ten"] or "0"
    shift = int(power.translate(_AS_DIGITS)) + _SCALES.get((numeral["scale"] or "").lower(), 0)
    negative, digits, exponent = value.as_tuple()
    written = f"{Decimal((0, digits, int(exponent) + shift)):f}" if value else "0"
    if "." in written:
        written = written.rstrip("0").removesuffix(".")
    return f"-{written}" if value and bool(numeral["minus"]) != bool(negative) else written


def _decimal(written: str) -> Decimal:
    return Decimal(re.sub("[, {}]", "", written))
