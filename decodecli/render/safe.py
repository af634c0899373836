"""Escaping untrusted text, so that it never moves a cursor, restyles a table or becomes a formula."""

import json
import re
from typing import Any

# Control characters other than the newline, line separators, bidirectional overrides, and bytes that were not UTF-8.
_CONTROLS = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_LINE_BREAKS = re.compile("[\\\\\n\r\x0b\x0c\x1c-\x1e\x85\u2028\u2029]")
_TYPED = {r"\n": "\n", r"\t": "\t", r"\\": "\\"}


def _escape(match: re.Match[str]) -> str:
    return match[0].encode("unicode_escape").decode()


def visible(text: str) -> str:
    """Escape all control characters except the newline."""
    return _CONTROLS.sub(_escape, text)


def inline(text: str) -> str:
    return visible(text).replace("\n", "\\n")


def unescape(text: str) -> str:
    """Read the escapes for a line break, a tab and a backslash, so that people can type them as they are shown."""
    return re.sub(r"\\[nt\\]", lambda escape: _TYPED[escape[0]], text)


def token_label(text: str) -> str:
    """A token for a table cell, where a bare space would be lost."""
    return inline(text).replace(" ", "·") or "∅"


def one_line(text: str) -> str:
    """Escape, reversibly, backslashes and every character that some program takes for a line break."""
    return _LINE_BREAKS.sub(_escape, text)


def json_line(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False, allow_nan=False)
    return _CONTROLS.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


def spreadsheet_cell(value: Any) -> Any:
    """An apostrophe keeps text from being read as a formula. Numbers are left alone."""
    if not isinstance(value, str):
        return value
    if value.lstrip().startswith(("=", "+", "-", "@")) or value.startswith(("\t", "\r")):
        return f"'{value}"
    return value
