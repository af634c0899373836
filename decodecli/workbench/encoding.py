"""Tokenizes a prompt, with the chat template and the special tokens that the model expects."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from decodecli.decoding.detokenize import Detokenizer, is_in_a_word, label
from decodecli.errors import DecodeError, InputError, Option
from decodecli.models.chat import ChatTemplate, check_variables
from decodecli.models.model import Model, opens_turns
from decodecli.models.tokenizer import Tokenizer
from decodecli.profiles.common import Common
from decodecli.prompts.prompt import Prompt
from decodecli.workbench.chat import render_chat

_TEXT_STARTS = ("<|endoftext|>", "<|begin_of_text|>", "<s>")


@dataclass(frozen=True)
class Encoded:
    ids: tuple[int, ...]
    chat: bool = False  # Whether the prompt went through the chat template.
    notes: tuple[str, ...] = ()
    continued: str = ""  # The assistant's last message, if the output continues it.
    rolled_back: int | None = None  # The prompt's last token, if a method had it removed from `ids`.
    templated: Prompt | None = (
        None  # The prompt, if a template or examples surround its text, which truncation treats apart.
    )


def check_prompt_keys(model: Model, common: Common) -> None:
    """Refuse the keys for chat templates and languages if this model has no use for them."""
    if common.chat_keys and model.tokenizer.chat_template is None:
        key = common.chat_keys[0]
        raise DecodeError(
            f"{key} is set, but this model has no chat template", "remove it, or choose a chat model", key=key
        )
    check_variables(common.chat_template_kwargs or {})
    for key, code in (("src_lang", common.src_lang), ("tgt_lang", common.tgt_lang)):
        if code is None:
            continue
        if model.languages is None:
            raise DecodeError(
                f"{key} is for translators with language tokens (NLLB, M2M100, mBART), and this model has none",
                "remove it, or name the language in the prompt",
                key=key,
            )
        model.vocabulary.check(key, [model.languages.token(key, code)])


def encode(model: Model, prompt: Prompt, common: Common, *, retokenizes: bool = False) -> Encoded:
    """`retokenizes` says that a method will deal with a trailing space, so that no note is needed about one."""
    prompt.check()
    encoded = encode_text(model, prompt, common) if prompt.token_ids is None else Encoded(tuple(prompt.token_ids))
    model.vocabulary.check("the prompt", encoded.ids, InputError)
    return replace(encoded, notes=(*encoded.notes, *_notes(model, prompt, common, encoded, retokenizes)))


def encode_like(model: Model, text: str, like: Encoded, common: Common) -> tuple[int, ...]:
    """Tokenize a method's other prompt. It goes through the chat template if the main prompt, `like`, did."""
    keys: dict[str, Any] = {"chat": like.chat}
    if like.chat and like.templated:
        keys |= common.chat_settings(like.templated)
    if not like.chat:
        keys |= {"system": None, "tools": None, "chat_template_kwargs": None}
    return encode(model, Prompt("", text), common.model_copy(update=keys)).ids


def output_detokenizer(model: Model, prompt: Encoded) -> Detokenizer:
    """The detokenizer at the output's start. Only a causal model's plain prompt is text that the output continues."""
    continues = not model.runner.shape.encoder_decoder and not prompt.chat
    return Detokenizer.after(model.tokenizer, prompt.ids if continues else ())


def join_notes(what: str, text: str | None, before: Detokenizer) -> list[str]:
    """A note if `text` would join the word before it with no space, which is usually a mistake."""
    last = "".join(label(before.codec, token) for token in before.context)
    if not text or not is_in_a_word(last[-1:]) or not is_in_a_word(text[0]):
        return []
    return [f"{what} follows the word before it directly; if it starts a new word, start it with a space"]


def chat_template(model: Model, common: Common) -> ChatTemplate | None:
    """The template that prompts go through under this profile, if any."""
    return None if common.chat is False else model.tokenizer.chat_template


def encode_text(model: Model, prompt: Prompt, common: Common) -> Encoded:
    tokenizer = model.tokenizer
    template = chat_template(model, common)
    own_keys = [key for key, value in common.chat_settings(prompt).items() if value]
    if template is None and (prompt.messages is not None or own_keys):
        what = "messages" if prompt.messages is not None else own_keys[0]
        cause = "chat is false" if tokenizer.chat_template else "this model has none"
        raise InputError(f"{what} need a chat template, but {cause}", "give a plain prompt")
    from_nothing = prompt.text == "" and not common.chat_keys and not own_keys and not prompt.shots
    if template is None or from_nothing:
        return _encode_plain(model, prompt, common)
    chat = render_chat(template, prompt, common)
    ids = tuple(tokenizer.encode(chat.text))  # The template writes its own special tokens.
    if not ids:
        fixes = "check their roles", Option("use {}", "chat", False)
        raise InputError("the chat template makes no tokens of these messages", *fixes)
    return Encoded(ids, chat=True, notes=chat.notes, continued=chat.continued, templated=prompt)


def _encode_plain(model: Model, prompt: Prompt, common: Common) -> Encoded:
    text = prompt.shots.before_text(prompt.text or "") if prompt.shots else prompt.text or ""
    ids = with_special_tokens(model, text, common)
    notes = []
    if ids[:2] == [model.bos] * 2 and model.tokenizer.encode(text)[:2] != ids[:2]:
        del ids[0]  # The text already starts with BOS.
    if not model.runner.shape.encoder_decoder and (closing := _closing_eos(model)):
        del ids[-len(closing) :]
        notes.append("the tokenizer ends every text with EOS, after which the model would start anew; it is left out")
    if not ids:
        if model.bos is None:
            raise InputError("the prompt is empty, and this model has no BOS token to start from", "give some text")
        ids = [model.bos]
        notes += _chat_marker_note(model.tokenizer, model.bos)
    return Encoded(tuple(ids), notes=tuple(notes), templated=prompt if prompt.data_spans or prompt.shots else None)


def with_special_tokens(model: Model, text: str, common: Common) -> list[int]:
    """Tokenize text with the special tokens that go around it, including a translator's source language."""
    ids = model.tokenizer.encode_prompt(text)
    if model.languages and common.src_lang:
        return model.languages.from_source(ids, common.src_lang)
    return ids


def _closing_eos(model: Model) -> list[int]:
    """The tokens that the tokenizer appends to every text, if they include an EOS."""
    frame = model.tokenizer.encode_prompt("")
    word = model.tokenizer.encode_prompt("a")
    before = next((at for at, token in enumerate(frame) if word[at : at + 1] != [token]), len(frame))
    closing = frame[before:]
    return closing if any(token in (model.tokenizer.eos, *model.vocabulary.eos_ids) for token in closing) else []


def _chat_marker_note(tokenizer: Tokenizer, bos: int) -> Iterator[str]:
    """A note for the chat models whose BOS is the token that opens each turn."""
    if opens_turns(tokenizer, bos):
        start = next((repr(text) for text in _TEXT_STARTS if _is_one_special(tokenizer, text)), "a few words")
        yield (
            f"an empty prompt starts from {tokenizer.spelling(bos)}, which opens a turn of this model's chats; "
            f"for plain text, give {start} as the prompt, with chat=false (--no-chat)"
        )


def _is_one_special(tokenizer: Tokenizer, text: str) -> bool:
    ids = tokenizer.encode(text)
    return len(ids) == 1 and tokenizer.is_special(ids[0]) and tokenizer.spelling(ids[0]) == text


def _notes(model: Model, prompt: Prompt, common: Common, encoded: Encoded, retokenizes: bool) -> Iterator[str]:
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
    if not retokenizes and _ends_in_lone_space(tokenizer, before_first_choice):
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
    """Spaces after a line break do not count, since models are used to seeing indentation as separate tokens."""
    if not text.endswith(" ") or not text.rstrip(" ")[-1:].strip():
        return False
    ids = tokenizer.encode(text[-40:])
    return bool(ids) and not tokenizer.is_special(ids[-1]) and not tokenizer.decode(ids[-1:]).strip()
