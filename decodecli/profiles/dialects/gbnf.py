"""GBNF, llama.cpp's grammar language: writing choices in it, and rewriting its escapes for llguidance."""

import re
from collections.abc import Iterable

# This matches a comment, a string or a character class. Matching comments stops a quote in one from opening a string.
_LITERAL = re.compile(r'#[^\n]*|"(?:[^"\\]|\\.)*"|\[(?:[^\]\\]|\\.)*\]')
_ESCAPE = re.compile(r"\\(?:u([0-9a-fA-F]{4})|U([0-9a-fA-F]{8})|(.))")
_NEEDS_ESCAPE = re.compile(r'["\\\x00-\x1f]')
_ESCAPES = {'"': r"\"", "\\": r"\\", "\n": r"\n", "\r": r"\r", "\t": r"\t"}


def is_gbnf(grammar: str) -> bool:
    return "::=" in grammar


def one_of(choices: Iterable[str]) -> str:
    """The grammar whose texts are exactly these."""
    escaped = (
        _NEEDS_ESCAPE.sub(lambda found: _ESCAPES.get(found[0], f"\\x{ord(found[0]):02x}"), one) for one in choices
    )
    return "root ::= " + " | ".join(f'"{text}"' for text in escaped)


def respell(grammar: str) -> str:
    r"""An equivalent grammar. llguidance misreads `\u00e9` anywhere, and `\[` between quotes."""
    return _LITERAL.sub(_respell_literal, grammar) if is_gbnf(grammar) else grammar


def _respell_literal(literal: re.Match[str]) -> str:
    text = literal[0]
    if text.startswith("#"):
        return text
    return _ESCAPE.sub(lambda escape: _respell_escape(escape, quoted=text.startswith('"')), text)


def _respell_escape(escape: re.Match[str], *, quoted: bool) -> str:
    short, long, character = escape.groups()
    if character:
        return character if quoted and character in "[]" else escape[0]
    code = int(short or long, 16)
    if code < 0x100:  # The character itself might be a quote or a bracket.
        return f"\\x{code:02x}"
    is_character = code <= 0x10FFFF and not 0xD800 <= code <= 0xDFFF
    return chr(code) if is_character else escape[0]
