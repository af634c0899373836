"""Shortening the user's text inside a prompt, so that the templates around it stay whole."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import replace

from decodecli.models.chat import continued_text, joined_text
from decodecli.models.tokenizer import Tokenizer
from decodecli.prompts.prompt import Prompt, Truncation

Fits = Callable[[Prompt], bool]

_INSTRUCTING_ROLES = ("system", "developer")


def shortened(prompt: Prompt, side: Truncation, tokenizer: Tokenizer, fits: Fits) -> Prompt | None:
    """None if it does not fit even without the user's text.

    Every text of the user's may keep the same number of tokens, so a short question beside a long passage stays whole.
    """
    if side == "left" and prompt.messages:
        prompt = _without_oldest_turns(prompt, fits)
    texts = _user_texts(prompt)
    starts = {place: tokenizer.token_starts(text) for place, text in texts.items()}

    def keeping(count: int) -> Prompt:
        return _with_texts(prompt, {place: _cut(text, starts[place], count, side) for place, text in texts.items()})

    counts = range(1, max(map(len, starts.values()), default=0) + 1)
    most = bisect_left(counts, True, key=lambda count: not fits(keeping(count)))
    return keeping(most) if most else None


def _without_oldest_turns(prompt: Prompt, fits: Fits) -> Prompt:
    """Whole exchanges go, because many templates insist that a chat starts with the user."""
    messages = prompt.messages or []

    def starting_at(first: int) -> Prompt:
        kept = [one for at, one in enumerate(messages) if at >= first or one["role"] in _INSTRUCTING_ROLES]
        return replace(prompt, messages=kept)

    turns = [at for at, message in enumerate(messages) if message["role"] == "user"]
    if len(turns) < 2:
        return prompt
    return starting_at(turns[bisect_left(turns[:-1], True, key=lambda first: fits(starting_at(first)))])


def _user_texts(prompt: Prompt) -> dict[int, str]:
    """By the number of their message, or of their span in the text."""
    if prompt.messages is None:
        text = prompt.text or ""
        return {at: text[start:end] for at, (start, end) in enumerate(_spans(prompt))}
    # A message that the output continues is part of the output.
    messages = prompt.messages if continued_text(prompt.messages) is None else prompt.messages[:-1]
    return {
        at: joined_text(message) for at, message in enumerate(messages) if message["role"] not in _INSTRUCTING_ROLES
    }


def _with_texts(prompt: Prompt, texts: dict[int, str]) -> Prompt:
    if prompt.messages is None:
        text = prompt.text or ""
        for at, (start, end) in reversed(list(enumerate(_spans(prompt)))):
            text = text[:start] + texts[at] + text[end:]
        return replace(prompt, text=text, data_spans=None)
    messages = list(prompt.messages)
    for at, text in texts.items():
        if text != joined_text(messages[at]):
            messages[at] = messages[at] | {"content": text}
    return replace(prompt, messages=messages)


def _spans(prompt: Prompt) -> Sequence[tuple[int, int]]:
    return prompt.data_spans or [(0, len(prompt.text or ""))]


def _cut(text: str, starts: Sequence[int], count: int, side: Truncation) -> str:
    """Its first or last `count` tokens. Spaces at the cut go too, or they would become tokens of their own."""
    if count >= len(starts):
        return text
    return text[starts[-count] :].lstrip() if side == "left" else text[: starts[count]].rstrip()
