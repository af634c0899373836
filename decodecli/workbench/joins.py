"""Given text that runs into the word before it, which is more often a slip than meant."""

from decodecli.decoding.text import Cursor, label


def join_notes(what: str, text: str | None, before: Cursor) -> tuple[str, ...]:
    """`before` is the place where the text goes."""
    last = "".join(label(before.codec, token) for token in before.context)
    if not text or not _is_in_a_word(last[-1:]) or not _is_in_a_word(text[0]):
        return ()
    return (f"{what} follows the word before it directly; if it starts a new word, start it with a space",)


def _is_in_a_word(character: str) -> bool:
    """Scripts without letter case, such as Chinese and Thai, mostly put no spaces between words."""
    return character.isdigit() or character.lower() != character.upper()
