"""The rule `number`: the number that a text states as its answer, or else the one that it ends with."""

import re
from decimal import Decimal

from decodecli.decoding.answers.lists import beside_item_numbers
from decodecli.decoding.answers.numerals import NUMERAL, RESULT_IN_WORDS, WORKED_OUT, Numeral, numerals
from decodecli.decoding.answers.rule import Found
from decodecli.decoding.answers.statements import FILLER, MAX_CANDIDATES, SENTENCE_END, Statement, last_stated
from decodecli.decoding.answers.text import CALCULATOR_NOTE, unwrapped

# What may stand before a stated number: an option's letter, a bracket, a sign, a currency, or the start of a formula.
_LEADS_TO_A_NUMBER = re.compile(
    rf"""{FILLER} (?: \(?[A-Z]\) | between | USD | Rs\.? | \\[a-z]++ | sqrt | [b-zA-HJ-Z]\b | [\W_π] )*+ \Z""",
    re.VERBOSE,
)
_STARTS_A_REASON = re.compile(r"[,;:][ ]|[ ](?:because|since|as|which|where|when|if|so|but|not|for)\b|(?<=[\w%])[ ]\(")
_JOINS_VALUES = re.compile(r"(?P<unit>[ ]?[^\s\d,]{1,20}?)??[ ]?(?P<word>[-\u2013;,]|,?[ ](?:or|to|and)[ ])[ ]?[€£¥]?")
_EQUALS = re.compile(r"(?<![<>!])=|≈|\\approx")
_BOLD = re.compile(r"\*\*([^*]{1,60})\*\*|\\(?:textbf|mathbf)\{([^{}]{1,60})\}")
_SYMBOL = re.compile(
    r"\\(?!circ|degree|cdot|mu|Omega|pounds|euro)[A-Za-z]|[∞π√!]"
)  # Units aside, these make a formula.
_NO_CANDIDATE = re.compile(rf"{CALCULATOR_NOTE}|\b[Ss]tep \d++|\b\d (?:decimal places?|significant \w+|d\.p)")
_LAST_DIGIT = re.compile(r".*[\d¼-¾⅐-⅞]", re.DOTALL)
_STARTS_A_LIST = re.compile(r"[ *\r]*+\n[\s*]*+1[.)][ *]+\w")
_SIGN_IN_WORDS = re.compile(r"(?:\b[Nn]egative|(?:\A|(?<=\bis )|(?<== ))[Mm]inus) (?=\d)")
_MAX_SENTENCES = 5  # A sentence is passed over if its only digits are in names, such as CO2.


def read_number(text: str) -> Found:
    return last_stated(text, _stated) or _closing(text)


def read_number_reference(reference: str) -> str | None:
    """A reference without a sentence is read like a box. A guess would mark wrong outputs as right, so none is made."""
    found = last_stated(reference, _stated)
    if found is None:
        bare = _bare(reference)
        is_prose = "\n" in reference.strip() or re.search(r"[^\W\d]{2} [^\W\d]{2}", bare)
        found = _closing(reference) if is_prose else _leading(bare, is_whole=True)
    return None if found.is_ambiguous else found.answer


def _stated(statement: Statement) -> Found | None:
    clause = _bare(statement.clause)
    found = numerals(clause, MAX_CANDIDATES)
    if statement.kind == "after":
        ends_clause = found and found[-1].stands_alone and not clause[found[-1].end :].strip(' %)]"')
        return Found(found[-1].value) if ends_clause else None
    if not found:  # A box with anything but an option's letter holds an answer that is not a number.
        return Found() if statement.kind == "box" and not re.fullmatch(r"\W*+[A-Z]?\W*+", clause) else None
    if statement.kind == "chosen" or _STARTS_A_LIST.match(statement.rest):
        return None
    if _LEADS_TO_A_NUMBER.match(clause, 0, found[0].start):
        if not found[0].stands_alone or WORKED_OUT.match(clause, found[0].end):
            clause = RESULT_IN_WORDS.sub(" = ", clause)
        return None if statement.is_first_step else _leading(clause, is_whole=statement.kind == "box")
    is_sentence = statement.kind != "verb" or clause.startswith("that ")
    return _concluding(statement.clause) if is_sentence and not statement.opens_text else None


def _leading(clause: str, *, is_whole: bool) -> Found:
    """The value that a clause starts with. Of an equation, it is the first side that is not still a calculation."""
    *sides, last = _EQUALS.split(clause, MAX_CANDIDATES)
    for side in sides:
        found = numerals(side, MAX_CANDIDATES)
        if found and found[0].stands_alone and (len(found) == 1 or _STARTS_A_REASON.search(side, 0, found[1].start)):
            last = side
            break
    found = numerals(last, MAX_CANDIDATES)
    if not found or not found[0].stands_alone or (is_whole and _SYMBOL.search(NUMERAL.sub("", last))):
        return Found()
    values = dict.fromkeys(one.value for one in (found if is_whole and _is_list(last) else _listed(last, found)))
    return Found(", ".join(values), is_ambiguous=len(values) > 1)


def _is_list(box: str) -> bool:
    return not re.search(r"[A-Za-z]{2}", box)


def _listed(clause: str, found: list[Numeral]) -> list[Numeral]:
    """The first numeral, with any that follow it in a list, a range or a hedge such as "3 or 4"."""
    listed = found[:1]
    for one in found[1:]:
        joint = _JOINS_VALUES.fullmatch(clause, listed[-1].end, one.start)
        if not joint:
            break
        after = clause[one.end :]
        if joint["unit"] and not after.strip().startswith(joint["unit"].strip()):  # 120 minutes or 2 hours
            break
        if joint["word"].strip(", ") in ("", "and") and re.match(
            r"[ ](?!and |or )[a-z]+[ ]\w", after
        ):  # 5, 3 more than
            break
        if after.startswith("%") and Decimal(one.value or 0).scaleb(-2) == Decimal(listed[-1].value or 0):
            break
        listed.append(one)
    return listed


def _closing(text: str) -> Found:
    return beside_item_numbers(text, _last_sentence)


def _last_sentence(text: str) -> Found:
    """The answer in the last sentence that has a number."""
    end = len(text)
    for _ in range(_MAX_SENTENCES):
        if not (digit := _LAST_DIGIT.match(text, 0, end)):
            break
        line = text.rfind("\n", 0, digit.end()) + 1
        start = max((one.end() for one in SENTENCE_END.finditer(text, line, digit.end())), default=line)
        end = closing.start() if (closing := SENTENCE_END.search(text, digit.end())) else len(text)
        if found := _concluding(text[start:end]):
            return found._replace(start=start + found.start, end=start + found.end)
        end = start
    return Found()


def _concluding(sentence: str) -> Found | None:
    """The one number that a sentence has in bold, or else its last. What precedes an equals sign is only working."""
    bare = _bare(sentence)
    every = numerals(bare, MAX_CANDIDATES)
    if not every:
        return None
    worked_out = max(bare.rfind(sign, 0, every[-1].start) for sign in ("=", "≈", r"\approx"))
    candidates = [one for one in every if one.start > worked_out and one.stands_alone]
    if every[-1].in_formula or not candidates:
        return Found(None, max(len(sentence) - 40, 0), len(sentence))
    marked = " ; ".join(map("".join, _BOLD.findall(sentence)))
    bold = {one.value for one in numerals(_bare(marked), MAX_CANDIDATES)}
    candidates = [one for one in candidates if one.value in bold] or candidates
    chosen = candidates[-1]
    digits = re.findall(r"\d+|[¼-¾⅐-⅞]", bare[chosen.start : chosen.end])[0]
    start = max(sentence.rfind(digits), 0)  # Markup may have split the digits.
    is_ambiguous = any(one.value != chosen.value for one in candidates) or (every[-1].is_operand and not bold)
    return Found(chosen.value, start, start + len(digits), is_ambiguous)


def _bare(text: str) -> str:
    return _SIGN_IN_WORDS.sub("-", " ".join(unwrapped(_NO_CANDIDATE.sub("", text)).split()))
