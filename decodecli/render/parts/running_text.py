"""An output as running text, with each token in the colour of its probability."""

from collections.abc import Sequence

from rich.text import Text

from decodecli.records.output import Output, Token
from decodecli.render.parts.colours import probability_style, token_style
from decodecli.render.safe import inline, visible

# A text of more tokens than this keeps its start, its end, and what is around a marked token.
_FOLD_ABOVE = 160
_KEPT_AT_START = 100
_KEPT_AT_END = 40
_KEPT_BEFORE_MARK = 8
_KEPT_FROM_MARK = 24


def in_running_text(token: Token) -> str:
    """Its label, unless it holds part of a character: the token that completes one has all of it as its text."""
    return token.text if "\ufffd" in token.label else token.label


def output_text(output: Output, *, full: bool, shared: int | None = None) -> Text:
    """The first `shared` tokens are dimmed, and the one after them is marked."""
    text = Text(overflow="fold")
    expected = 0
    for at in _shown_positions(len(output.tokens), shared, full=full):
        if at > expected:
            text.append(f" [… {at - expected} tokens; --full shows them …] ", "dim italic")
        expected = at + 1
        token = output.tokens[at]
        if shared is None or at > shared:
            text.append(visible(token.text), token_style(token))
        elif at < shared:
            text.append(visible(token.text), "dim")
        else:
            text.append(_marked(token))
    if output.error:
        if text:
            text.append("\n")
        text.append(visible(output.error), "red")
    return text or Text("(no text)", "dim italic")


def _marked(token: Token) -> Text:
    """The mark goes after a word's leading space. A token with no word is spelled out, and keeps its line breaks."""
    style = f"bold reverse {probability_style(token.logprob)}"
    piece = visible(token.text)
    if word := piece.lstrip():
        return Text.assemble(piece.removesuffix(word), (f"▸{word}", style))
    return Text.assemble((f"▸{inline(in_running_text(token))}", style), "\n" * piece.count("\n"))


def _shown_positions(length: int, marked: int | None, *, full: bool) -> Sequence[int]:
    if full or length <= _FOLD_ABOVE:
        return range(length)
    shown = {*range(_KEPT_AT_START), *range(length - _KEPT_AT_END, length)}
    if marked:
        shown.update(range(max(marked - _KEPT_BEFORE_MARK, 0), min(marked + _KEPT_FROM_MARK, length)))
    return sorted(shown)
