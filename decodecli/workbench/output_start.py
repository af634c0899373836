"""Where a `Ranker`'s choices start: after any prefix, outside any thought, and with the space that they need."""

import unicodedata
from dataclasses import replace

from decodecli.decoding.detokenize import spelled_out
from decodecli.decoding.thinking import scan_after_prompt
from decodecli.models.vocabulary import Codec
from decodecli.prompts.prompt import Prompt

_OPENING = "([{\N{LEFT DOUBLE QUOTATION MARK}\N{LEFT SINGLE QUOTATION MARK}"
_QUOTES = "\"'`"
_CONTEXT_TOKENS = 8  # This many tokens hold at least the last two characters.


def needs_space(text: str) -> bool:
    """Whether a word that follows this text starts with a space.

    None is needed after whitespace, an opening bracket or quote, or Chinese or Japanese, which put none between words.
    """
    last = text[-1:]
    if not last.strip() or last in _OPENING:
        return False
    if last in _QUOTES:
        return bool(text[-2:-1].strip()) and text[-2] not in f"{_OPENING}:="
    is_wide = unicodedata.east_asian_width(last) in ("W", "F") and unicodedata.category(last) != "So"  # So is emoji.
    return not is_wide or unicodedata.name(last, "").startswith("HANGUL")


def space_after(codec: Codec, tokens: tuple[int, ...]) -> str:
    """The space that goes between these tokens and a choice. A special token starts a new text, so it needs none."""
    if not tokens or codec.is_special(tokens[-1]):
        return ""
    return " " if needs_space(spelled_out(codec, tokens[-_CONTEXT_TOKENS:])) else ""


def without_last_space(text: str) -> str:
    """Drop a last space that each choice would be given anyway. A model expects it in the next word's token."""
    return text[:-1] if text.endswith(" ") and needs_space(text[:-1]) else text


def without_trailing_space(prompt: Prompt) -> Prompt:
    is_text = prompt.text and prompt.token_ids is None
    return replace(prompt, text=without_last_space(prompt.text or "")) if is_text else prompt


def thought_closing(codec: Codec, tokens: tuple[int, ...], tags: tuple[str, ...]) -> str:
    """The text that closes a thought which these tokens leave open, laid out as chat templates write an empty one."""
    return f"\n{tags[1]}\n\n" if scan_after_prompt(codec, tokens, tags).is_open else ""
