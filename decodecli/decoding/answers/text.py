"""Removing what only affects a text's appearance: terminal codes, Markdown, LaTeX wrappers and letter case."""

import re
import unicodedata

_CLOSING_PUNCTUATION = ".,;:!?…\u3002\u3001\uff0e\uff0c\uff1b\uff1a\uff01\uff1f\u0964\u0965\u060c\u061b\u061f\u06d4"

# Colour and cursor codes, links, the choice of a character set, and characters that have no width.
_UNPRINTED = re.compile(r"(?:\x1b\[|\x9b)[0-?]*+[ -/]*+[@-~]|\x1b\][^\x07\x1b]*+(?:\x07|\x1b\\)|\x1b\(B|[\u200b\ufeff]")
_LOOKALIKES = str.maketrans(
    {"\u2212": "-", "\u2018": "'", "\u2019": "'", "\u201c": '"', "\u201d": '"'}
    | dict.fromkeys([0xA0, *range(0x2000, 0x200B), 0x202F, 0x205F, 0x3000], " ")
)
_FULL_WIDTH = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F) if code != 0xFF0C}  # That comma groups no digits.

CALCULATOR_NOTE = r"<<[^<>\n]*+>>"  # Models that were trained on GSM8K write these.

# The LaTeX commands whose argument means the same without them.
WRAPPER = r"\\(?:text(?:bf|it|rm|sf|tt|normal)?|math(?:bf|it|rm|sf|tt)|boldsymbol|bm|emph|underline|mbox|boxed|fbox)"
_WRAPPED = re.compile(
    rf"(?:{WRAPPER}|\\(?:text)?color\{{\w+\}}|(?<![^\s$({{])(?=\{{\\(?:bf|it|rm|color)\b))"
    r"\s?\{((?:[^{}]|\{[^{}]*+\})*+)\}"
)
_MAX_NESTING = 4
_LATEX_SPACE = re.compile(r"\\[,;: ]|\\q?quad\b|(?<=\S)~")
_LATEX_LAYOUT = re.compile(r"\\[()\[\]!]|\\?\$|\\(?:left|right|displaystyle|bf|it|rm|[lL]arge|color\{\w+\})(?![a-z])")
_HTML_TAG = r"</?(?:b|i|u|em|strong|code|p)>"
# A mark of emphasis touches the edge of a word, unlike those in 2 * 3, 2**3 and x_1.
_MARKDOWN = re.compile(
    r"(?=[*_`<])(?:(?<![\w)*])(?:\*++|_++)(?=\S)|(?<=[^\s*_])(?:\*++|_++)(?![A-Za-z0-9({\\])"
    rf"|(?<!\d)\*\*++|`|{_HTML_TAG})"
)
_EMPHASIS = re.compile(r"(?<![A-Za-z0-9*_`])(\*{1,3}+|_{1,3}+|`)(?=\S)([^*`\n]{1,200}?)(?<=\S)\1(?![A-Za-z0-9])")
_ENCLOSED = re.compile(
    r"""```(?:\w*\n)?(.+)```|\#{1,6}[ ](.+)|>[ ](.+)|\$\$?([^$]+)\$\$?|\\[(\[](.+)\\[)\]]|"([^"]+)"|'([^']+)'"""
    r"|\*++([^*]+)\*+|<answer>(.+)</answer>",
    re.DOTALL,
)


def printable(text: str) -> str:
    """The text as a terminal would show it, in Unicode's composed form."""
    return unicodedata.normalize("NFC", _UNPRINTED.sub("", text))


def folded(text: str) -> str:
    """The text case-folded, without emphasis or outer whitespace, and with one form of space, minus and quote."""
    text = _without_wrappers(re.sub(_HTML_TAG, "", printable(text)))
    for _ in range(2):
        text = _EMPHASIS.sub(r"\2", text)
    return unicodedata.normalize("NFC", unicodedata.normalize("NFD", text).casefold()).translate(_LOOKALIKES).strip()


def plain(text: str) -> str:
    """The folded text without its closing punctuation, and without any markup or quotes that enclose all of it."""
    text = folded(text)
    for _ in range(_MAX_NESTING):
        text = text.rstrip(_CLOSING_PUNCTUATION + " \t\r\n") or text
        if not (enclosed := _ENCLOSED.fullmatch(text)):
            break
        text = enclosed[enclosed.lastindex or 0].strip() or text
    return text


def unwrapped(text: str) -> str:
    """The text without any Markdown, and with only the LaTeX that changes a formula's meaning."""
    text = _without_wrappers(with_plain_characters(text).replace("{,}", ","))
    text = re.sub(r"(?<=[$({])- (?=\d)", "-", text)  # Outside a formula, this dash would be a bullet.
    return _MARKDOWN.sub("", _LATEX_LAYOUT.sub("", _LATEX_SPACE.sub(" ", text))).replace(r"\%", "%")


def with_plain_characters(text: str) -> str:
    """The text with ASCII in place of each character that looks like it. Every character keeps its position."""
    return text.translate(_LOOKALIKES | _FULL_WIDTH)


def _without_wrappers(text: str) -> str:
    for _ in range(_MAX_NESTING):
        text, count = _WRAPPED.subn(r"\1", text)
        if not count:
            break
    return text
