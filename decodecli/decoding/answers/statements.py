"""Finding the places where a text says what its answer is, as opposed to mentioning a candidate."""

import re
from collections import deque
from collections.abc import Callable
from typing import Literal, NamedTuple

from decodecli.decoding.answers.numerals import OPERATION_IN_WORDS
from decodecli.decoding.answers.rule import Found
from decodecli.decoding.answers.text import WRAPPER

MAX_CANDIDATES = 20  # Only the last ones are read, so an output that loops takes no longer than any other.

# Words that may stand between "the answer is" and the answer.
FILLER = r"""(?i: (?: [\s:,~≈"'>-]*? (?:
    about|around|approximately|approx\.|roughly|exactly|just|simply|actually|indeed|still|also|therefore|thus|then|
    clearly|for[ ]sure|definitely|obviously|probably|(?:most[ ])?likely|equal[ ]to|going[ ]to[ ]be|
    I[ ](?:think|believe|guess)|it[ ]is|it's|either
) (?![a-z]) ){0,4} )"""
SENTENCE_END = re.compile(r"\n|(?<!approx)(?<!i\.e)[.!?][*_\"')]{0,4}(?=\s|\Z)|[\u3002\uff01\uff1f]")

_GAP = rf"""(?: [ \t\xa0*_`$"'{{}}] | {WRAPPER} | \\[ ,;] | </?(?:b|strong)> ){{0,12}}+"""  # Spaces and markup.
_VERB = r"(?: is | are | equals | remains | (?:would|should|must|will|has[ ]to|seems[ ]to|appears[ ]to)[ ]be )"
# In "the answer to ... is", the topic ends at the first verb. If it is a question with verbs of its own, at the last.
_IN_A_TOPIC = r"(?: (?![ ](?:which|because|since|so|but|and[ ](?:the|that|it))\b) [^\n.,:;] | [.,](?=\d) )"
_TOPIC = rf"""[ ](?:to|for)
  (?: (?: (?:[ ](?:the|this|your)[ ]\w{{1,12}}+)? (?:[ ]of)? [ ] (?: ["'\u201c] | (?:what|which|how|whether|who)\b )
          {_IN_A_TOPIC}{{1,80}}
        | [ ] {_IN_A_TOPIC}{{1,80}}? ) (?=[ ]{_VERB}\b)
    | [ ] (?: [^\n.:] | \.(?=\d) ){{1,60}}? )"""
_CUE = re.compile(
    rf"""
    (?=[\#<abcfimors\u043e答정])  # Testing the first letter speeds up the search.
    (?: (?P<hashes> (?<!\#) \#{{4}}  # A Markdown heading has a word first, or is longer.
          (?= [ \t]*+ (?![a-z]{{2}}) [^\s\#]\S{{0,80}}+ (?: (?<![.):]) [ ]\S{{1,30}}+ )? [ \t\r]*+$ ) )
      | (?P<tag> <answer> )
      | (?<![a-z]) (?P<after> is {_GAP} (?:the|my|our)
          (?:[ ](?:correct|right|best|final))? [ ] (?:answer|option|choice) )
        (?= {_GAP} (?: [.,;!] | \r?$ | because | since | as\b | to\b | here ) )
      | (?<![a-z]) (?P<chosen> I (?:['\u2019]d|['\u2019]ll|[ ]would|[ ]will)? [ ] (?:choose|pick|select|go[ ]with) \b
          | (?:I[ ]think|I[ ]believe|actually,?) [ ]it (?:['\u2019]s|[ ]is) \b )
      | (?<![a-z]) (?P<final> final[ _] )?
        (?: answers? (?:[ ](?:choice|option|letter))? | (?:correct|right|best|my)[ ](?:option|choice|letter)s?
          | antwort | réponse | respuesta | resposta | risposta | ответ | 答案 | 答え | 정답 ) (?![a-z])
        (?: [ ](?:finale?|correcte|correcta) | (?P<topic>{_TOPIC})
          | ,?[ ](?:here|then|therefore|thus|however),? )?? {_GAP}
        (?: (?P<verb> (?<![a-z]) (?: {_VERB} \b (?:{_GAP}:)? | (?:ist|est?|é|è) \b )
              | [是为為は은=] | [-\u2013\u2014](?=[ ]) )
          | (?P<label> [:\uff1a] ) | (?P<heading> \r?$ )
          | (?(topic) (?!) ) (?(final) (?=[\d(\\-]|\w\b) | (?!) ) )  # "Final answer 96" needs no verb.
    )
    """,
    re.VERBOSE | re.IGNORECASE | re.MULTILINE,
)
# After these words, a cue introduces an answer that the text does not claim.
_DOUBT = re.compile(
    r"\b(?:if|whether|unless|suppose|assum(?:e|ing)|check(?:ing)?|verify(?:ing)?|wrong|incorrect|tempting|previous"
    r"|(?:might|may|could) think|(?:not|n't) (?:think|believe))(?: that)?(?: (?:the|my|our|your|this))?"
    r"(?: correct| right)?[ *_]*\Z",
    re.IGNORECASE,
)
_OPENS_A_LINE = re.compile(r"(?:\A|\n)[ #*_]*(?:the |correct )*\Z", re.IGNORECASE)
_OPENING_MARKUP = re.compile(r"(?:[\s*_:>}]|\$\$|\\\[|```\w*|-[ ])*+")
_BOX = re.compile(r"\\(?:boxed|fbox)(?:\s*+\{|[ ]++([^\s$]{1,99}?)(?=\.?(?:[\s$]|\Z)))")
_BRACE = re.compile(r"\\[{}\\]|[{}]")
_JOINS_BOXES = re.compile(r"(?:[ ,$]|\\[() ]|\\q?quad|\\text\{|\}|and|or){1,20}")


class Statement(NamedTuple):
    # A box holds only the answer. A verb or a choice leads straight to it, a label may lead to a whole sentence,
    # and in "B is the answer" the cue comes after it.
    kind: Literal["box", "verb", "chosen", "label", "after"]
    start: int
    end: int
    clause: str  # What the box holds, or the rest of the cue's sentence.
    rest: str = ""  # Everything from the cue to the next statement.
    opens_text: bool = False  # "Answer:" before a worked solution only says whose turn it is.

    @property
    def is_first_step(self) -> bool:
        """Whether the clause is only the first calculation of such a solution."""
        if not self.opens_text or not _is_calculation(self.clause):
            return False
        return _is_calculation(self.rest.partition(self.clause)[2])


def _is_calculation(text: str) -> bool:
    return "=" in text or bool(OPERATION_IN_WORDS.search(text))


def boxes(text: str) -> list[Statement]:
    """The last boxes that are closed and not empty. Of nested boxes, only the innermost counts."""
    openings = list(deque(_BOX.finditer(text), MAX_CANDIDATES))
    found = []
    for opening, limit in zip(openings, [*(one.start() for one in openings[1:]), len(text)], strict=False):
        end = opening.end() if opening[1] else _closing_brace(text, opening.end(), limit)
        if content := opening[1] or (end and text[opening.end() : end - 1].strip()):
            found.append(Statement("box", opening.start(), end, re.sub(r"\A- (?=\d)", "-", content)))
    return found


def statements(text: str) -> list[Statement]:
    """The last statements, in order. Their clauses do not overlap, so reading them all takes linear time."""
    found = _joined(text, boxes(text))
    cues = list(deque(_CUE.finditer(text), MAX_CANDIDATES))
    starts = [*(one.start for one in found), *(cue.start() for cue in cues), len(text)]
    for cue in cues:
        before = text[max(cue.start() - 60, 0) : cue.start()]
        if cue["after"]:
            clause = SENTENCE_END.split(before)[-1]
            found.append(Statement("after", cue.start() - len(clause), cue.end(), clause))
        elif not _DOUBT.search(before) and (cue["heading"] is None or _OPENS_A_LINE.search(before)):
            found.append(_following(cue, min(start for start in starts if start >= cue.end())))
    return sorted(found, key=lambda one: one.start)


def last_stated(
    text: str, read: Callable[[Statement], Found | None], spelling: Callable[[str], str] = str
) -> Found | None:
    """The answer of the last statement that `read` accepts. It is ambiguous if an earlier one gave another answer."""
    stated = [(one, found) for one in statements(text) if (found := read(one))]
    if not stated:
        return None
    last, found = stated[-1]
    differs = len({spelling(one.answer) for _, one in stated if one.answer}) > 1
    return Found(found.answer, last.start, last.end, found.is_ambiguous or differs)


def _following(cue: re.Match[str], limit: int) -> Statement:
    text = cue.string
    rest = text[cue.end() : limit].partition("</answer>")[0]
    start = opening.end() if (opening := _OPENING_MARKUP.match(rest)) else 0
    end = sentence.start() if (sentence := SENTENCE_END.search(rest, start)) else len(rest)
    is_label = cue["label"] or cue["tag"] or cue["heading"] is not None or (cue["verb"] or "").endswith(":")
    kind: Literal["verb", "chosen", "label"] = "label" if is_label else "chosen" if cue["chosen"] else "verb"
    opens_text = bool(is_label) and not cue["final"] and not re.search(r"\w", text[: cue.start()])
    return Statement(kind, cue.start(), cue.end() + end, rest[start:end], rest, opens_text)


def _closing_brace(text: str, start: int, limit: int) -> int:
    """The position after the brace that closes a group, or 0 if the group is still open at `limit`."""
    depth = 1
    for brace in _BRACE.finditer(text, start, limit):
        depth += (brace[0] == "{") - (brace[0] == "}")
        if not depth:
            return brace.end()
    return 0


def _joined(text: str, found: list[Statement]) -> list[Statement]:
    """Boxes with only a comma, "and" or "or" between them are one statement of several values."""
    joined: list[Statement] = []
    for box in found:
        between = text[joined[-1].end : box.start] if joined else ""
        if _JOINS_BOXES.fullmatch(between) and re.search(",|and|or", between):
            first = joined.pop()
            both = f"{first.clause}{' or ' if 'or' in between else ', '}{box.clause}"
            box = Statement("box", first.start, box.end, box.clause if box.clause == first.clause else both)
        joined.append(box)
    return joined
