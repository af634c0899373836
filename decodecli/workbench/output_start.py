"""Where a `Ranker`'s choices start: after any prefix, outside any thought, and with the space that they need."""

from dataclasses import replace

from decodecli.decoding.detokenize import spelled_out
from decodecli.decoding.thinking import scan_after_prompt
from decodecli.models.vocabulary import Codec
from decodecli.prompts.prompt import Prompt
from decodecli.prompts.spacing import needs_space

_CONTEXT_TOKENS = 8  # This many tokens hold at least the last two characters.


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
