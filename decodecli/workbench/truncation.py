"""Truncates a prompt to the context window. Only the user's text is cut, so that templates around it stay whole."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import takewhile

from decodecli.errors import DecodeError, Option
from decodecli.models.chat import continued_text, joined_text
from decodecli.models.model import Model
from decodecli.models.tokenizer import Tokenizer
from decodecli.profiles.common import Common
from decodecli.prompts.messages import INSTRUCTING_ROLES
from decodecli.prompts.prompt import Prompt, Truncation
from decodecli.workbench.encoding import Encoded, encode_text, with_special_tokens

Fits = Callable[[Prompt], bool]


def fit_to_window(model: Model, encoded: Encoded, common: Common, side: Truncation | None, reserve: int = 0) -> Encoded:
    """Cut the prompt on `side` if it is too long, or with no side refuse it. `reserve` tokens must fit after it."""
    shape = model.runner.shape
    window = shape.source_window if shape.encoder_decoder else shape.window
    after = 0 if shape.encoder_decoder else reserve or int(bool(side))
    length = len(encoded.ids)
    if window is None or length + after <= window:
        return encoded
    if side is None:
        subject = "the prompt and text have" if after else "the prompt has"
        cause = f"{subject} {length + after} tokens, but the model's window holds {window}"
        cuts = Option("pass {}", "truncate", "left"), Option("{}", "truncate", "right")
        fix = "lower --shots" if encoded.templated and encoded.templated.shots else "shorten it"
        raise DecodeError(cause, fix, *cuts, kind="context_length")
    size = window if shape.encoder_decoder else window - (reserve or min(common.max_new_tokens, window // 2))
    prompt = encoded.templated
    if prompt is None:
        ids = _cut_ids(model, encoded.ids, common, side, size)
    else:
        cut = _cut_text(model, prompt, common, side, size)
        ids = encode_text(model, cut, common).ids
        if prompt.shots and cut.shots:
            note = (
                f"the window has room for only {len(cut.shots.examples)} of the {len(prompt.shots.examples)} examples"
            )
            encoded = replace(encoded, notes=(*encoded.notes, note))
            if (cut.text, cut.messages) == (prompt.text, prompt.messages):
                return replace(encoded, ids=ids)
    note = f"the prompt was cut on the {side}, from {length} tokens to {len(ids)}"
    return replace(encoded, ids=ids, notes=(*encoded.notes, note))


def _cut_ids(model: Model, ids: Sequence[int], common: Common, side: Truncation, size: int) -> tuple[int, ...]:
    """Cut the ids to `size`. A BOS or EOS that the tokenizer added is kept, because the model needs it."""
    frame = set(with_special_tokens(model, "", common))
    from_the_cut = ids if side == "left" else ids[::-1]
    edge = len(list(takewhile(frame.__contains__, from_the_cut[: min(len(frame), size - 1)])))
    front = edge if side == "left" else size - edge
    return (*ids[:front], *ids[len(ids) - (size - front) :])


def _cut_text(model: Model, prompt: Prompt, common: Common, side: Truncation, size: int) -> Prompt:
    def fits(shorter: Prompt) -> bool:
        return len(encode_text(model, shorter, common).ids) <= size

    if shots := prompt.shots:  # Whole examples go first, whichever side is cut.
        for first in range(1, len(shots.examples) + 1):
            prompt = replace(prompt, shots=replace(shots, examples=shots.examples[first:]))
            if fits(prompt):
                return prompt
    cut = _shortened(prompt, side, model.tokenizer, fits)
    if cut is None:
        raise DecodeError(
            f"the prompt may have {size} tokens, and its templates and system message leave none for the text",
            "shorten them, or lower max_new_tokens",
            kind="context_length",
        )
    return cut


def _shortened(prompt: Prompt, side: Truncation, tokenizer: Tokenizer, fits: Fits) -> Prompt | None:
    """The longest version of the prompt that fits, or None if none does.

    Each of the user's texts is cut to the same number of tokens, so a short question beside a long passage stays whole.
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
    """Drop whole exchanges, because many templates insist that a chat starts with the user."""
    messages = prompt.messages or []

    def starting_at(first: int) -> Prompt:
        kept = [one for at, one in enumerate(messages) if at >= first or one["role"] in INSTRUCTING_ROLES]
        return replace(prompt, messages=kept)

    turns = [at for at, message in enumerate(messages) if message["role"] == "user"]
    if len(turns) < 2:
        return prompt
    return starting_at(turns[bisect_left(turns[:-1], True, key=lambda first: fits(starting_at(first)))])


def _user_texts(prompt: Prompt) -> dict[int, str]:
    """The texts that may be cut, keyed by the index of their message, or of their span in a templated text."""
    if prompt.messages is None:
        text = prompt.text or ""
        return {at: text[start:end] for at, (start, end) in enumerate(_spans(prompt))}
    # A message that the output continues is part of the output.
    messages = prompt.messages if continued_text(prompt.messages) is None else prompt.messages[:-1]
    return {at: joined_text(message) for at, message in enumerate(messages) if message["role"] not in INSTRUCTING_ROLES}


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
    """Keep the first or last `count` tokens. Spaces at the cut are removed, or they would become separate tokens."""
    if count >= len(starts):
        return text
    return text[starts[-count] :].lstrip() if side == "left" else text[: starts[count]].rstrip()
