"""A prompt to the ids that the model is fed."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import takewhile
from typing import Any

from decodecli.decoding.stages.token_healing import can_heal
from decodecli.decoding.text import Cursor
from decodecli.errors import DecodeError
from decodecli.models.chat import check_variables
from decodecli.models.markers import opens_turns
from decodecli.models.model import Model
from decodecli.models.tokenizer import Tokenizer
from decodecli.profiles.common import Common
from decodecli.prompts.prompt import Prompt, Truncation
from decodecli.workbench.chatting import render_chat
from decodecli.workbench.truncation import shortened

_TEXT_STARTS = ("<|endoftext|>", "<|begin_of_text|>", "<s>")


@dataclass(frozen=True)
class Encoded:
    ids: tuple[int, ...]
    chat: bool = False
    notes: tuple[str, ...] = ()
    continued: str = ""  # the assistant's last message, with which the output starts
    taken_back: int | None = None  # its last token, if healing has removed that from `ids`
    templated: Prompt | None = field(default=None, compare=False)  # its prompt, if templates surround the user's text


def check_chat(model: Model, common: Common) -> None:
    """Refuse the keys that say how to encode a prompt, where this model has no use for them."""
    if common.chat_keys and not model.tokenizer.has_chat_template:
        key = common.chat_keys[0]
        raise DecodeError(f"{key} is set, but this model has no chat template", "remove it, or choose a chat model")
    check_variables(common.chat_template_kwargs or {})
    for key, code in (("src_lang", common.src_lang), ("tgt_lang", common.tgt_lang)):
        if code is None:
            continue
        if model.languages is None:
            raise DecodeError(
                f"{key} is for translators with language tokens (NLLB, M2M100, mBART), and this model has none",
                "remove it, or name the language in the prompt",
            )
        model.vocabulary.check(key, [model.languages.token(key, code)])


def encode(model: Model, prompt: Prompt, common: Common, *, heals: bool = False) -> Encoded:
    if prompt.error:
        raise DecodeError(prompt.error)
    encoded = _encode_text(model, prompt, common) if prompt.token_ids is None else Encoded(tuple(prompt.token_ids))
    model.vocabulary.check("the prompt", encoded.ids)
    return replace(encoded, notes=(*encoded.notes, *_notes(model, prompt, common, encoded, heals)))


def encode_like(model: Model, text: str, like: Encoded, common: Common) -> tuple[int, ...]:
    """Another prompt, which goes through the chat template if that one did."""
    keys: dict[str, Any] = {"chat": like.chat}
    if like.chat and like.templated:
        keys |= common.chat_settings(like.templated)
    if not like.chat:
        keys |= {"system": None, "tools": None, "chat_template_kwargs": None}
    try:
        return encode(model, Prompt("", text), common.model_copy(update=keys)).ids
    except DecodeError as error:
        raise DecodeError(f"negative_prompt: {error}") from None


def healed(model: Model, prompt: Encoded) -> Encoded:
    """Without its last token, where the output would run on from that."""
    if prompt.chat or model.runner.shape.encoder_decoder:
        return prompt
    if len(prompt.ids) < 2 or not can_heal(model.vocabulary, prompt.ids[-1]):
        note = "token_healing left the prompt's last token, which is its only one, special, or part of a character"
        return replace(prompt, notes=(*prompt.notes, note))
    return replace(prompt, ids=prompt.ids[:-1], taken_back=prompt.ids[-1], templated=None)


def fit(model: Model, encoded: Encoded, common: Common, truncate: Truncation | None, reserve: int = 0) -> Encoded:
    """Hold a prompt to the model's window. `reserve` is the length of a given text that must fit after it."""
    shape = model.runner.shape
    if shape.window is not None and reserve >= shape.window:
        raise DecodeError(f"the text has {reserve} tokens, but the model's window holds {shape.window}", "shorten it")
    window = shape.source_window if shape.encoder_decoder else shape.window
    after = 0 if shape.encoder_decoder else reserve or int(bool(truncate))
    length = len(encoded.ids)
    if window is None or length + after <= window:
        return encoded
    if truncate is None:
        raise DecodeError(
            f"the prompt {('and text have' if after else 'has')} {length + after} tokens, "
            f"but the model's window holds {window}",
            "shorten it, or pass --truncate left or --truncate right",
        )
    size = window if shape.encoder_decoder else window - (reserve or min(common.max_new_tokens, window // 2))
    if encoded.templated is None:
        ids = _cut_ids(model, encoded.ids, common, truncate, size)
    else:
        ids = _cut_text(model, encoded.templated, common, truncate, size)
    note = f"the prompt was cut on the {truncate}, from {length} tokens to {len(ids)}"
    return replace(encoded, ids=ids, notes=(*encoded.notes, note))


def output_cursor(model: Model, prompt: Encoded) -> Cursor:
    """Where the output's text begins: after the prompt's if it continues that, and otherwise afresh."""
    continues = not model.runner.shape.encoder_decoder and not prompt.chat
    return Cursor.after(model.tokenizer, prompt.ids if continues else ())


def opening(model: Model, prompt: Encoded) -> tuple[int, ...]:
    """The tokens forced before any prefix. As in transformers, a forced BOS follows the decoder's first token only."""
    follows_first = model.runner.shape.encoder_decoder or len(prompt.ids) == 1
    return (model.forced_bos,) if model.forced_bos is not None and follows_first else ()


def _encode_text(model: Model, prompt: Prompt, common: Common) -> Encoded:
    tokenizer = model.tokenizer
    template = tokenizer.chat_template if tokenizer.has_chat_template and common.chat is not False else None
    own_keys = [key for key, value in common.chat_settings(prompt).items() if value]
    if template is None and (prompt.messages is not None or own_keys):
        what = "messages" if prompt.messages is not None else own_keys[0]
        cause = "chat is false" if tokenizer.has_chat_template else "this model has none"
        raise DecodeError(f"{what} need a chat template, but {cause}", "give a plain prompt")
    from_nothing = prompt.text == "" and not common.chat_keys and not own_keys
    if template is None or from_nothing:
        return _encode_plain(model, prompt, common)
    chat = render_chat(template, prompt, common)
    ids = tuple(tokenizer.encode(chat.text))  # the template writes its own special tokens
    if not ids:
        raise DecodeError("the chat template makes no tokens of these messages", "check their roles, or use --no-chat")
    return Encoded(ids, chat=True, notes=chat.notes, continued=chat.continued, templated=prompt)


def _encode_plain(model: Model, prompt: Prompt, common: Common) -> Encoded:
    text = prompt.text or ""
    ids = _framed(model, text, common)
    notes = []
    if ids[:2] == [model.bos] * 2 and model.tokenizer.encode(text)[:2] != ids[:2]:
        del ids[0]  # the text spells BOS itself
    if not model.runner.shape.encoder_decoder and (closing := _closing_eos(model)):
        del ids[-len(closing) :]
        notes.append("the tokenizer ends every text with EOS, after which the model would start anew; it is left out")
    if not ids:
        if model.bos is None:
            raise DecodeError("the prompt is empty, and this model has no BOS token to start from", "give some text")
        ids = [model.bos]
        notes += _chat_marker_note(model.tokenizer, model.bos)
    return Encoded(tuple(ids), notes=tuple(notes), templated=prompt if prompt.data_spans else None)


def _framed(model: Model, text: str, common: Common) -> list[int]:
    """With the special tokens that the tokenizer puts around it, a translator's language among them."""
    ids = model.tokenizer.encode_prompt(text)
    if model.languages and common.src_lang:
        return model.languages.from_source(ids, common.src_lang)
    return ids


def _closing_eos(model: Model) -> list[int]:
    """What the tokenizer puts after every text, if an EOS is among that."""
    frame = model.tokenizer.encode_prompt("")
    word = model.tokenizer.encode_prompt("a")
    before = next((at for at, token in enumerate(frame) if word[at : at + 1] != [token]), len(frame))
    closing = frame[before:]
    return closing if any(token in (model.tokenizer.eos, *model.vocabulary.eos_ids) for token in closing) else []


def _chat_marker_note(tokenizer: Tokenizer, bos: int) -> Iterator[str]:
    """Some chat models call the token that opens each turn their BOS."""
    if opens_turns(tokenizer, bos):
        start = next((repr(text) for text in _TEXT_STARTS if _is_one_special(tokenizer, text)), "a few words")
        yield (
            f"an empty prompt starts from {tokenizer.spelling(bos)}, which opens a turn of this model's chats; "
            f"for plain text, give {start} as the prompt, with --no-chat"
        )


def _is_one_special(tokenizer: Tokenizer, text: str) -> bool:
    ids = tokenizer.encode(text)
    return len(ids) == 1 and tokenizer.is_special(ids[0]) and tokenizer.spelling(ids[0]) == text


def _notes(model: Model, prompt: Prompt, common: Common, encoded: Encoded, heals: bool) -> Iterator[str]:
    tokenizer = model.tokenizer
    if prompt.token_ids is None and model.unknown in encoded.ids:
        yield "the tokenizer cannot spell part of the prompt, which became its unknown token"
    if encoded.chat:
        for token in model.turn_ends:
            what = "the tokenizer's EOS" if token == tokenizer.eos else "the chat template's end of a turn"
            yield (
                f"the model's config does not count {what}, {tokenizer.spelling(token)}, as an ending; "
                "in a chat it ends the output too"
            )
    prefix = common.prefix_for(prompt, encoded.continued) or ""
    continues = prompt.token_ids is None and not encoded.chat and not model.runner.shape.encoder_decoder
    before_first_choice = (prompt.text or "") + prefix if continues else prefix
    if not heals and _ends_in_lone_space(tokenizer, before_first_choice):
        yield (
            f"the {'prefix' if prefix else 'prompt'} ends in a space, which the model expects at the start of the "
            "next word, so that word will be unlikely; remove the space, or move it to the text that follows"
        )
    if model.languages:
        if common.src_lang is None and prompt.token_ids is None:
            yield f"src_lang is not set, so the prompt is taken to be in {model.languages.default_source}"
        if common.tgt_lang is None and not {model.forced_bos, model.decoder_start} & {*model.languages.ids.values()}:
            yield "tgt_lang is not set, so the model chooses which language to write"


def _ends_in_lone_space(tokenizer: Tokenizer, text: str) -> bool:
    """Spaces after a line break are an indent, which models do read as tokens of their own."""
    if not text.endswith(" ") or not text.rstrip(" ")[-1:].strip():
        return False
    ids = tokenizer.encode(text[-40:])
    return bool(ids) and not tokenizer.is_special(ids[-1]) and not tokenizer.decode(ids[-1:]).strip()


def _cut_ids(model: Model, ids: Sequence[int], common: Common, side: Truncation, size: int) -> tuple[int, ...]:
    # A BOS or EOS that the tokenizer added is not the user's text, and the model needs it.
    frame = set(_framed(model, "", common))
    from_the_cut = ids if side == "left" else ids[::-1]
    edge = len(list(takewhile(frame.__contains__, from_the_cut[: min(len(frame), size - 1)])))
    front = edge if side == "left" else size - edge
    return (*ids[:front], *ids[len(ids) - (size - front) :])


def _cut_text(model: Model, prompt: Prompt, common: Common, side: Truncation, size: int) -> tuple[int, ...]:
    def fits(shorter: Prompt) -> bool:
        return len(_encode_text(model, shorter, common).ids) <= size

    cut = shortened(prompt, side, model.tokenizer, fits)
    if cut is None:
        raise DecodeError(
            f"the prompt may have {size} tokens, and its templates and system message leave none for the text",
            "shorten them, or lower max_new_tokens",
        )
    return _encode_text(model, cut, common).ids
