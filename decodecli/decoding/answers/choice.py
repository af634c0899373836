"""The rule `choice`: the option that a text picks, by its letter.

"A" and "I" are also words. No pattern here names them, since any rule for those two alone would bias the accuracy
against those options. Instead, every letter counts only where neither the article nor the pronoun could stand.
"""

import re
from collections import deque
from itertools import islice

from decodecli.decoding.answers.rule import Found
from decodecli.decoding.answers.statements import FILLER, SENTENCE_END, Statement, last_stated
from decodecli.decoding.answers.text import unwrapped

_MAX_MENTIONS = 100

_LETTER = r"(?<![A-Za-z0-9'°\\^_]) (?<!\w[.-]) (?P<letter>[A-Za-z]) (?![A-Za-z0-9'^_(]|[.-]\w|[ ]?[=+*<>])"
_MAY_FOLLOW_A_WORD = re.compile(r'[ ](?:[a-z]|[\w"]\S{0,30}[ ][a-z]+[ ][a-z])')  # A ferry, or A 5 kg mass.
# Neither "a" nor "I" is followed by one of these words.
_AFTER_A_LETTER = re.compile(
    r"(?:is|isn't|are|has|does|doesn't|seems|because|since|as|and|or|nor|but|which|that|the|an?|for|with|in|on|of|to|at"
    r"|by|from|over|due|given|based|if|when|while|whereas|so|though|although|here|instead|rather|i\.e|it is"
    r"|(?:would|must|should|could|might|will|can|cannot|can't)(?: not)? be|was (?:the|correct|right|wrong))\b"
)
_THIRD_PERSON = re.compile(
    r"(?:[a-z]+ly |best |also )?(?!was|always|sometimes|perhaps|series|species)[a-z]+[^\Wsuia]s\b"
)
_FIRST_PERSON = re.compile(r"(?:am|do|don't|think|believe|guess|have|need|can|cannot|can't|would)\b")
_NAMES_AN_OPTION = r"(?i:(?:the[ ])?(?:options?|choices?|answers?|letters?)[ :]+)"
_STATED = re.compile(rf"""{FILLER} [\s:,"'(\[{{<]*+ {_NAMES_AN_OPTION}? ["'(\[{{<]*+ {_LETTER}""", re.VERBOSE)
_LISTED = re.compile(
    rf"""[)\]"'}}]*+ (?P<joint> [ ]?[,/&;] [ ]? (?:and[ ]|or[ ])? | [ ](?i:and|or|and/or)[ ]
    | (?<=\w)[ ](?=\w(?:[ ]\w){{0,25}}\W*+\Z) )
    {_NAMES_AN_OPTION}? ["'(\[{{]*+ {_LETTER}""",
    re.VERBOSE,
)
_ONLY_LETTERS = re.compile(r"(?:\W|\b(?:and|or|[A-Za-z]|[A-J]++)\b)++")
_RUN_OF_LETTERS = re.compile(r"\W*+(?=[A-J]{2})(A?B?C?D?E?F?G?H?I?J?)\W*+")
_MENTION = re.compile(
    rf"(?<![A-Za-z0-9]) (?: (?P<named>{_NAMES_AN_OPTION})\(? | \( | (?<!\()(?<!\d[ ]) ) {_LETTER}", re.VERBOSE
)
_LABEL = re.compile(r"^[ \t(\[-]*+([A-Za-z])(?:(?:[)\]]++[.:]?|[.:])(?!\w)|\u3002)", re.MULTILINE)
_IS_WRONG = re.compile(
    r"[)\]]*+:?[ ](?:(?:and|or)[ ]\(?[A-Z]\)?[ ])?(?:is|are|was|seems)[ ](?:also[ ]|both[ ]|clearly[ ])?"
    r"(?:wrong|incorrect|false|out|ruled|not[ ](?:correct|right|the[ ]answer))\b"
)
# After a label, these words may be the option's own text, as in "D) cannot be determined".
_REJECTED_AFTER = re.compile(rf"{_IS_WRONG.pattern}|[)\]]*+[ ](?:(?:is|are|does)(?:[ ]not|n't)|cannot|can't)\b")
_REJECTED_BEFORE = re.compile(
    r"(?:\bnot|n't|n't be|\bnot be|rules? out|eliminates?|rather than|instead of|neither|nor) [\"\[]?\Z"
)
_ENDORSED = re.compile(r"[)\]]*+[ ](?:is|seems)[ ](?:the[ ])?(?:correct|right|best)\b(?![ ](?:only|if|but|that))")
_CONCLUDES = re.compile(r"(?i:\b(?:so|therefore|thus|hence|leaves|leaving|answer|must be|it's|it is)\b)|\A\W*\w\W*\Z")
# Closing markup singles a letter out as a bracket does, and it is about to be removed.
_EMPHASISED = re.compile(r"(?<![A-Za-z0-9'\u2019\\])(?<![\w^]\{)([A-Za-z])(?=[*_`]++(?!\w)|</)")


def read_choice(text: str) -> Found:
    return last_stated(text, _stated) or _mentioned(text)


def _stated(statement: Statement) -> Found | None:
    clause = _bare(statement.clause)
    if statement.kind == "after":
        last = deque(_MENTION.finditer(clause), 1)
        ends_clause = last and not clause[last[0].end() :].strip(' )]"') and _is_option(last[0])
        return Found(last[0]["letter"].upper()) if ends_clause else None
    if re.match(r"[ *_]*+\r?\n", statement.rest) and _starts_a_list(_bare(statement.rest[:1000])):
        return None
    if found := _leading(clause, starts_sentence=statement.kind == "label"):
        return found
    # In "the answer is 42, which is option C", the letter comes later.
    marked = {one["letter"].upper() for one in _mentions(clause) if _is_marked(one)}
    return Found(marked.pop()) if len(marked) == 1 and not statement.opens_text else None


def _leading(clause: str, *, starts_sentence: bool) -> Found | None:
    """The letter that a clause starts with, and any that are listed after it."""
    if run := _RUN_OF_LETTERS.fullmatch(clause):
        return Found(", ".join(run[1]))
    first = _STATED.match(clause)
    if not first or _IS_WRONG.match(clause, first.end()):
        return None
    # In mid-sentence, a capital letter cannot be the article.
    is_capital = first["letter"].isupper() and not starts_sentence and not _FIRST_PERSON.match(clause, first.end() + 1)
    if not (is_capital or _is_option(first) or re.match(r"[ ][a-z](?:[ ][a-z])*\W*\Z", clause[first.end() :])):
        return None
    letters = {first["letter"].upper()}
    is_hedged = False
    end = first.end()
    for _ in range(26):
        more = _LISTED.match(clause, end)
        if not more or more["letter"].isupper() != first["letter"].isupper() or not _is_option(more):
            break
        is_hedge = bool(re.search("(?i)or|/", more["joint"]))
        if not is_hedge and _is_subject(more):  # As in "C, and B is too small".
            break
        letters.add(more["letter"].upper())
        is_hedged |= is_hedge
        end = more.end()
    return Found(", ".join(sorted(letters)), is_ambiguous=is_hedged and len(letters) > 1)


def _mentioned(text: str) -> Found:
    """The choice of a text that has no statement. If several letters are equally likely, it has not chosen."""
    bare = _bare(text)
    if _ONLY_LETTERS.fullmatch(bare):
        return (_leading(re.sub(r" ?\n\s*", ", ", bare), starts_sentence=True) or Found())._replace(end=len(text))
    if opening := _opening(bare):
        return Found(opening.upper(), 0, len(text.lstrip().partition("\n")[0]))

    mentions = _mentions(bare)
    endorsed = [one for one in mentions if _ENDORSED.match(bare, one.end())]
    marked = [one for one in mentions if _is_marked(one)]
    closing = max((one.end() for one in SENTENCE_END.finditer(bare.rstrip(".!)\"' "))), default=0)
    concluded = [one for one in mentions if one.end() > closing] if _CONCLUDES.search(bare[closing:]) else []
    for group in (endorsed, mentions, concluded, marked):
        if len({one["letter"].upper() for one in group}) == 1:
            is_guess = group is not endorsed and group is not mentions
            return Found(group[-1]["letter"].upper(), *_place(group[-1], text), is_guess)
    return Found(is_ambiguous=bool(mentions))


def _opening(text: str) -> str | None:
    """The letter that is alone on the first line, or that labels it as in "C) the moon", unless options are listed."""
    if alone := re.match(r"[(\[]*+([A-Za-z])[)\].]*+[ ]?\n", text):
        return alone[1]
    labels = [one for one in _LABEL.finditer(text) if not _IS_WRONG.match(text, one.end(1))]
    is_list = len(labels) != 1 or len(re.findall(r"[ (][A-Z]\)[ ]", text.partition("\n")[0][2:])) > 1
    return None if is_list or labels[0].start() else labels[0][1]


def _place(mention: re.Match[str], text: str) -> tuple[int, int]:
    """Where a letter of the bare text stands in the text with its markup."""
    alone = re.compile(f"(?<![A-Za-z]){mention['letter']}(?![A-Za-z])")
    earlier = len(alone.findall(mention.string, 0, mention.start("letter")))
    return next((one.span() for one in islice(alone.finditer(text), earlier, None)), (0, 0))


def _mentions(text: str) -> list[re.Match[str]]:
    """The letters that the text names as options and does not reject."""
    return [
        one
        for one in deque(_MENTION.finditer(text), _MAX_MENTIONS)
        if (one["letter"].isupper() or text.startswith(")", one.end()))
        and _is_option(one)
        and not _REJECTED_AFTER.match(text, one.end())
        and not _REJECTED_BEFORE.search(text, max(one.start() - 14, 0), one.start())
    ]


def _is_option(letter: re.Match[str]) -> bool:
    """Whether neither "a" nor "I" could be a word in the letter's place."""
    text, end = letter.string, letter.end()
    if letter["letter"].islower():
        return not re.match(r"[ ][\w\"'(]", text[end : end + 2]) or bool(_AFTER_A_LETTER.match(text, end + 1))
    if not _MAY_FOLLOW_A_WORD.match(text, end):
        return True
    return bool(_AFTER_A_LETTER.match(text, end + 1) or _THIRD_PERSON.match(text, end + 1))


def _is_subject(letter: re.Match[str]) -> bool:
    after = letter.string[letter.end() : letter.end() + 40].lstrip(") ")
    return bool(re.match(r"(?:is|was|has|does|would|could|can)", after) or _THIRD_PERSON.match(after))


def _is_marked(mention: re.Match[str]) -> bool:
    return bool(mention["named"]) or mention.string.startswith((")", "]"), mention.end())


def _starts_a_list(text: str) -> bool:
    """Whether the text repeats a question's options, one on each line."""
    lines = [line for line in text.split("\n", 5)[:5] if line.strip()][:2]
    labels = [label[1] for line in lines if (label := _LABEL.match(line))]
    return len(labels) == 2 and ord(labels[1]) == ord(labels[0]) + 1 and all(len(line.split()) > 1 for line in lines)


def _bare(text: str) -> str:
    return re.sub(r"[ \t\r]{2,}|[\t\r]", " ", unwrapped(_EMPHASISED.sub(r"\1)", text))).strip()
