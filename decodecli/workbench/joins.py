"""Given text that runs into the word before it, which is more often a slip than meant."""

from decodecli.decoding.text import Cursor, is_in_a_word, label


def join_notes(what: str, text: str | None, before: Cursor) -> tuple[str, ...]:
    """`before` is the place where the text goes."""
    last = "".join(label(before.codec, token) for token in before.context)
    if not text or not is_in_a_word(last[-1:]) or not is_in_a_word(text[0]):
        return ()
    return (f"{what} follows the word before it directly; if it starts a new word, start it with a space",)
