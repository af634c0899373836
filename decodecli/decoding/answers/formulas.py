"""Finding the formula that a text gives as its answer, for the rule `math`. The formula is never parsed here."""

import re
from collections import deque
from collections.abc import Iterable
from itertools import islice

from decodecli.decoding.answers.boxed import one_spelling
from decodecli.decoding.answers.lists import beside_item_numbers
from decodecli.decoding.answers.numerals import NUMERAL, OPERATION_IN_WORDS, RESULT_IN_WORDS, WORKED_OUT, value_of
from decodecli.decoding.answers.rule import Found
from decodecli.decoding.answers.statements import FILLER, SENTENCE_END, Statement, last_stated
from decodecli.decoding.answers.text import CALCULATOR_NOTE, with_plain_characters

_MAX_PIECES = 100

# A dollar sign is a currency, and no delimiter, if prose follows its number or if it would close before a digit.
_DELIMITED = r"""\$\$ (?:\\.|[^$])++ \$\$ | \\\[ (?:[^\\]|\\[^\[\]])++ \\\] | \\\( (?:[^\\]|\\[^()])++ \\\)
  | (?<![\d\\]) \$ (?! << | \d[\d,.]*+ [*_]*+ [ ][A-Za-z]{2} ) (?:\\.|[^$\n])++ \$ (?![\d<])"""
# Without delimiters, a formula is a run of these symbols, which ends at the next word of prose.
_SYMBOL = rf"""{CALCULATOR_NOTE} | \\(?:text\w*+|mathrm|mbox|begin|end)\{{[^{{}}]*+\}}
  | \\[A-Za-z]++ | \\[^A-Za-z\n()\[\]]
  | (?:sqrt|pi|sin|cos|tan|log|ln|exp|[mb]illion|thousand)(?![a-z]) | (?<=[{{^])[A-Za-z]++ | [a-z]{{2,3}}(?=[\^}}])
  | (?<=\d)(?!st|nd|rd|th)[a-z]{{2,3}}\b
  | (?![aI][ ][a-z]{{2}})[A-Za-z](?![A-Za-z']) | [.:](?=\d) | \$(?=[\d<]) | (?<=\d)!(?=[ ]?[-+/}}=])
  | (?<=[\d)])\*\*(?=[\d(]) | (?<!\*)\*(?!\*) | [-+/^_=<>|%,(){{}}\[\]\d\xd7÷·±π√∞°≤≥²³¼-¾]"""
_PIECE = re.compile(
    rf"{_DELIMITED} | (?!(?<=[A-Za-z'])\w|[,)]) (?:{_SYMBOL}) (?: (?!(?<=[\d%])[ ]\() [ ]?+ (?:{_SYMBOL}) )*+",
    re.VERBOSE,
)
_LEADS_TO_A_FORMULA = re.compile(rf"""{FILLER} (?:[\s*_`:,"€£¥~≈]|<b>|\([A-Z]\)(?=[ *]+[\d$\\]))*+""", re.VERBOSE)
_JOINS_FORMULAS = re.compile(r" ?(?:,|(?:, ?)?(?:and|or)) ?")
_IS_MATH = re.compile(r"[\dπ∞¼-¾=]|\\[A-Za-z]|\A\$|\A\\")
_EQUALS = re.compile(f"=|{RESULT_IN_WORDS.pattern}")
_BOLD_MARK = re.compile(r"(?<![\d)])\*\*|\*\*(?![\d(])")  # In 2**3, the stars are a power.
_AFTER_A_NUMBER = re.compile(r"(?: ?[cmk]?m(?:\^[23]|[²³]))?\)?")
_NOTATIONS = [
    (r"\*\*", "^"),
    ("°", r"^\\circ"),
    (r"(?<=\d)\\[, ] ?(?=\d{3}(?!\d))", ""),  # 12\,500
    (r"\A(-?\d++) (\d++)/(\d++)\Z", r"\1\\frac{\2}{\3}"),
    (r"(?:(?<!\\)sqrt|\\sqrt(?=\()|√) ?(?:\(([^()]*+)\)|(\d++|[a-z]\b))", r"\\sqrt{\1\2}"),
    (r"\A(?:\\text[a-z]*\{ ?\([A-E]\)[\\ ]*+\}|\([A-E]\) )(?:\\?[ ~])*+(?=.)", ""),  # An option's letter.
]


def read_formula(text: str) -> Found:
    text = with_plain_characters(text)
    if stated := last_stated(text, _stated, one_spelling):
        return stated
    whole = Found(_tidy(text), 0, len(text))
    if not re.search(r"\n|[.:] |\*\*\D|[^\x00-\u036f\u2200-\u22ffπ]|[A-Za-z]{2} |[A-Za-z]{4}", _outside_latex(text)):
        return whole
    last = beside_item_numbers(text, lambda text: _last(text) or Found())
    return whole if last.answer is None and len(text.split()) == 1 else last


def read_formula_reference(reference: str) -> str | None:
    """A reference is usually a bare formula, which may hold a word, as in "odd $n$"."""
    reference = with_plain_characters(reference)
    if stated := last_stated(reference, _stated):
        return stated.answer
    if re.search(r"[A-Za-z]{2} [A-Za-z]{2}|[A-Za-z]: |\A\W*+[\d,.]++ [a-z]{3}", _outside_latex(reference)):
        return read_formula(reference).answer or _tidy(reference)
    return _tidy(reference)


def _stated(statement: Statement) -> Found | None:
    if statement.kind == "box":
        return Found(_tidy(statement.clause))
    if statement.kind == "chosen":
        return None
    if statement.kind == "after":
        last = _last(statement.clause)
        return Found(last.answer) if last and not statement.clause[last.end :].strip("* ") else None
    rest = statement.rest
    start = lead.end() if (lead := _LEADS_TO_A_FORMULA.match(rest)) else 0
    pieces = _formulas(rest, islice(_PIECE.finditer(rest, start), _MAX_PIECES), is_stated=True)
    if pieces and pieces[0].start == start:
        return None if statement.is_first_step else _result_of(rest, pieces[0])
    if word := re.fullmatch(r"\W*([A-Za-z]+)\W*", statement.clause):  # Some answers are names, or "even".
        return Found(word[1]) if statement.kind == "label" or word[1].istitle() else None
    return _last(statement.clause) if statement.kind == "label" and not statement.opens_text else None


def _result_of(text: str, first: Found) -> Found:
    """A stated formula, or the result in its sentence if it only begins a calculation in words, as "6 times 7" does."""
    after = _BOLD_MARK.sub("", SENTENCE_END.split(text[first.end :], 1)[0])
    for _ in range(_MAX_PIECES):
        is_product = re.search(r"\d x \d", first.answer or "") and RESULT_IN_WORDS.match(after)  # This x means "times".
        if not (is_product or OPERATION_IN_WORDS.match(after) or WORKED_OUT.match(after)):
            return first
        equals = _EQUALS.search(after)
        if not equals or not (piece := _PIECE.search(after, equals.end())):
            break
        first, after = Found(_tidy(piece[0])), after[piece.end() :]
    return Found()


def _last(text: str) -> Found | None:
    """The last formula. It is ambiguous if its sentence has another, apart from lone variables and earlier working."""
    pieces = _formulas(text, deque(_PIECE.finditer(text), _MAX_PIECES), is_stated=False)
    pieces = [one for one in pieces if _IS_MATH.search(text[one.start : one.end])]
    pieces = [one for one in pieces if not re.fullmatch("[A-Za-z]", one.answer or "")] or pieces
    closing = []  # The candidates, from the last to the first.
    for one in reversed(pieces):
        if SENTENCE_END.search(text, one.end, pieces[-1].start + 1):
            break
        closing.append(one)
        if "=" in text[one.start : one.end]:
            break
    closing = [one for one in closing if re.search(r"\B\*\*\Z", text[max(one.start - 3, 0) : one.start])] or closing
    results = {(one.answer or "").rpartition("=")[2].strip() for one in closing}
    return closing[0]._replace(is_ambiguous=len(results) > 1) if closing else None


def _formulas(text: str, matches: Iterable[re.Match[str]], *, is_stated: bool) -> list[Found]:
    """Pieces with only a comma, "and" or "or" between them are one answer, such as the two roots of an equation."""
    found: list[Found] = []
    for match in matches:
        formula = _tidy(match[0])
        may_join = found and (is_stated or not re.fullmatch(r"\$?[\d,.]+", match[0]))  # Prose lists numbers too.
        if formula == "%" and found and not text[found[-1].end : match.start()].strip():
            found[-1] = Found(rf"{found[-1].answer}\%", found[-1].start, match.end())
        elif formula and may_join and _JOINS_FORMULAS.fullmatch(text, found[-1].end, match.start()):
            found[-1] = Found(f"{found[-1].answer}, {formula}", found[-1].start, match.end())
        elif formula:
            found.append(Found(formula, *match.span()))
    return found


def _tidy(formula: str) -> str | None:
    """The formula on one line, without delimiters or stray punctuation, and in notation that math-verify reads."""
    formula = " ".join(re.sub(rf"\\?\$|(?<!\\)\\[()\[\]]|{CALCULATOR_NOTE}", "", formula).split())
    formula = formula.strip("*,_/ ").removesuffix(".").rstrip("( ").removesuffix(" -").removeprefix("=").strip()
    for notation, latex in _NOTATIONS:
        formula = re.sub(notation, latex, formula)
    if "=" in formula and not re.search(r"[(\[{]|, ", formula):  # math-verify would read 900 + 270 = 1,170 as a list.
        formula = re.sub(r"(?<=\d),(?=\d{3}(?!\d))", "", formula)
    numeral = NUMERAL.match(formula)
    # A fraction stays as it is, because math-verify rounds decimals.
    if numeral and (numeral["digits"] or numeral["glyph"]) and _AFTER_A_NUMBER.fullmatch(formula, numeral.end()):
        return value_of(numeral)
    return formula or None


def _outside_latex(text: str) -> str:
    return re.sub(r"\{[^{}]*\}|\\[A-Za-z]+|sqrt", "", text.strip())
