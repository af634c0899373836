"""A prompt to the ids that the model is fed."""

from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Literal

from decodecli.decoding.text import Cursor
from decodecli.errors import DecodeError, first_line
from decodecli.models.model import Model
from decodecli.profiles.common import Common
from decodecli.prompts.prompt import Prompt

Truncation = Literal["left", "right"]


@dataclass(frozen=True)
class Encoded:
    ids: tuple[int, ...]
    chat: bool = False
    notes: tuple[str, ...] = ()


def check_chat(model: Model, common: Common) -> None:
    if not model.tokenizer.has_chat_template and (common.chat is True or common.system is not None):
        key = "chat" if common.chat is True else "system"
        raise DecodeError(f"{key} is set, but this model has no chat template; remove it, or choose a chat model")


def encode(model: Model, prompt: Prompt, common: Common) -> Encoded:
    if prompt.error:
        raise DecodeError(prompt.error)
    encoded = Encoded(tuple(prompt.token_ids)) if prompt.token_ids is not None else _encode_text(model, prompt, common)
    model.vocabulary.check("the prompt", encoded.ids)
    if prompt.token_ids is None and model.unknown in encoded.ids:
        note = "the tokenizer cannot spell part of the prompt, which became its unknown token"
        return replace(encoded, notes=(*encoded.notes, note))
    return encoded


def _encode_text(model: Model, prompt: Prompt, common: Common) -> Encoded:
    tokenizer = model.tokenizer
    templated = tokenizer.has_chat_template and common.chat is not False
    if prompt.messages is not None and not templated:
        cause = "chat is false" if tokenizer.has_chat_template else "this model has none"
        raise DecodeError(f"messages need a chat template, but {cause}; give a plain prompt")
    from_nothing = prompt.text == "" and common.chat == "auto" and common.system is None
    if templated and not from_nothing:
        return _encode_chat(model, prompt, common)

    ids = tokenizer.encode_prompt(prompt.text or "")
    if ids[:2] == [model.bos] * 2 and tokenizer.encode(prompt.text or "")[:2] != ids[:2]:
        del ids[0]  # the text spells BOS itself
    if not ids and model.bos is None:
        raise DecodeError("the prompt is empty, and this model has no BOS token to start from; give some text")
    return Encoded(tuple(ids) if ids or model.bos is None else (model.bos,))


def _encode_chat(model: Model, prompt: Prompt, common: Common) -> Encoded:
    messages = prompt.messages or [{"role": "user", "content": prompt.text}]
    if common.system is not None:
        if messages[0]["role"] == "system":
            raise DecodeError("the messages have a system message, and system is set too; keep one")
        messages = [{"role": "system", "content": common.system}, *messages]
    try:
        text = model.tokenizer.render_chat(messages)
    except Exception as error:  # a template is a stranger's program
        raise DecodeError(f"the chat template refused these messages: {first_line(error)}") from None
    said = common.chat == "auto" and prompt.messages is None
    notes = ("using the model's chat template; --no-chat turns it off",) if said else ()
    # The template writes its own special tokens.
    return Encoded(tuple(model.tokenizer.encode(text)), chat=True, notes=notes)


def fit(model: Model, encoded: Encoded, common: Common, truncate: Truncation | None, reserve: int = 0) -> Encoded:
    """Hold a prompt to the model's window. `reserve` is the length of a given text that must fit after it."""
    shape, ids = model.runner.shape, encoded.ids
    if shape.window is not None and reserve >= shape.window:
        raise DecodeError(f"the text has {reserve} tokens, but the model's window holds {shape.window}; shorten it")
    window = shape.source_window if shape.encoder_decoder else shape.window
    after = 0 if shape.encoder_decoder else reserve or int(bool(truncate))
    if window is None or len(ids) + after <= window:
        return encoded
    if truncate is None:
        raise DecodeError(
            f"the prompt {'and text have' if after else 'has'} {len(ids) + after} tokens, but the model's window "
            f"holds {window}; shorten it, or pass --truncate left or --truncate right"
        )
    size = window if shape.encoder_decoder else window - (reserve or min(common.max_new_tokens, window // 2))
    # A BOS or EOS that the tokenizer added is not the user's text, and the model needs it.
    frame = set(model.tokenizer.encode_prompt(""))
    edge = len(
        list(takewhile(frame.__contains__, (ids if truncate == "left" else ids[::-1])[: min(len(frame), size - 1)]))
    )
    front = edge if truncate == "left" else size - edge
    note = f"the prompt was cut on the {truncate}, from {len(ids)} tokens to {size}"
    return replace(encoded, ids=ids[:front] + ids[len(ids) - (size - front) :], notes=(*encoded.notes, note))


def output_cursor(model: Model, prompt: Encoded) -> Cursor:
    """Where the output's text begins: after the prompt's if it continues that, and otherwise afresh."""
    continues = not model.runner.shape.encoder_decoder and not prompt.chat
    return Cursor.after(model.tokenizer, prompt.ids if continues else ())


def opening(model: Model, prompt: Encoded, common: Common) -> tuple[int, ...]:
    """The tokens forced before any prefix. As in transformers, a forced BOS follows the decoder's first token only."""
    follows_first = model.runner.shape.encoder_decoder or len(prompt.ids) == 1
    return (model.forced_bos,) if model.forced_bos is not None and follows_first else ()
