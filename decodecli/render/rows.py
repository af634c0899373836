"""Wrapping an output's text to a width, while keeping track of the step that each piece of text comes from."""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import NamedTuple

from rich.cells import cell_len, chop_cells

from decodecli.records.output import Output, Token
from decodecli.render.safe import inline, visible

_LINE_BREAK = "↵"
_MARK = "▸"


class Piece(NamedTuple):
    step: int
    text: str
    is_text: bool  # This is false for a symbol, such as the one for a line break.


Row = list[Piece]


def rows_of(
    tokens: Sequence[Token], width: int, marked: int | None = None, thought_steps: int = 0, prompt: str = ""
) -> list[Row]:
    """The token at step `marked` gets a mark, and the answer starts a new row after the first `thought_steps` tokens.

    A token that holds only the start of a character gets no piece. The tokens continue `prompt`, whose step is 0.
    """
    if 0 < thought_steps < len(tokens):
        thought = _wrap(_words(tokens[:thought_steps], 1, marked, prompt), width)
        return thought + _wrap(_words(tokens[thought_steps:], thought_steps + 1, marked), width)
    return _wrap(_words(tokens, 1, marked, prompt), width)


def continued_prompt(output: Output) -> str:
    """The text that a causal model's output continues. It is empty in a chat, where the output is a new message."""
    if output.settings.get("chat") is True:
        return ""
    # Token healing takes the prompt's last token out of the rendered prompt, and the output's text leaves it out too.
    rendered = None if output.extra.get("healed") else output.extra.get("rendered_prompt")
    return str(rendered or output.prompt or "")


def _wrap(words: Iterable[Row], width: int) -> list[Row]:
    width = max(width, 2)
    rows: list[Row] = [[]]
    room = width
    for word in words:
        if room < sum(cell_len(piece.text) for piece in word) <= width:
            rows.append([])
            room = width
            word = _without_space(word)
        for piece in word:
            for part in chop_cells(piece.text, width):
                if cell_len(part) > room:
                    rows.append([])
                    room = width
                rows[-1].append(piece._replace(text=part))
                room -= cell_len(part)
        if _ends_a_line(word):
            rows.append([])
            room = width
    return rows if rows[-1] or len(rows) == 1 else rows[:-1]


def _words(tokens: Sequence[Token], first_step: int, marked: int | None, prompt: str = "") -> Iterator[Row]:
    """Group the pieces that should stay on one row."""
    word: Row = []
    of_prompt = (_text_pieces(0, text) for text in re.split("(?= )", prompt))
    of_tokens = (_pieces(step, token, step == marked) for step, token in enumerate(tokens, first_step))
    for piece in chain(*of_prompt, *of_tokens):
        if word and (_ends_a_line(word) or piece.text.startswith(" ")):
            yield word
            word = []
        word.append(piece)
    if word:
        yield word


def _pieces(step: int, token: Token, is_marked: bool) -> Iterator[Piece]:
    text = token.text
    if is_marked:
        if text.startswith(" "):
            yield Piece(step, " ", True)
            text = text[1:]
        yield Piece(step, _MARK, False)
    if not token.text and "\ufffd" not in token.label:  # The token is special, or a stop string has cut it.
        yield Piece(step, inline(token.label) or "∅", False)
    yield from _text_pieces(step, text)


def _text_pieces(step: int, text: str) -> Iterator[Piece]:
    for part in filter(None, re.split("(\n)", text)):
        yield Piece(step, _LINE_BREAK, False) if part == "\n" else Piece(step, visible(part), True)


def _without_space(word: Row) -> Row:
    """Drop the leading space of a word that starts a row, unless that space is a whole token."""
    first, *rest = word
    if text := first.text.removeprefix(" "):
        return [first._replace(text=text), *rest]
    return rest if rest and rest[0].step == first.step else word


def _ends_a_line(word: Row) -> bool:
    return word[-1].text == _LINE_BREAK and not word[-1].is_text
