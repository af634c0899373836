"""Chat templates, which render messages to the same text as transformers' `apply_chat_template`."""

import json
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

from decodecli.errors import DecodeError, InputError, Option, first_line
from decodecli.prompts.messages import Message

Render = Callable[..., Any]  # Takes the messages, and the template's other variables as keywords.

REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")

# These are arguments of `apply_chat_template` itself, which never reach a template.
_NOT_VARIABLES = {
    *("messages", "conversation", "conversations", "chat_template", "continue_final_message", "tokenize"),
    *("padding", "truncation", "max_length", "return_tensors", "return_dict", "return_assistant_tokens_mask"),
    *("tokenizer_kwargs", "sanitize_control_tokens"),
}


class ChatTemplate:
    def __init__(self, source: str, render: Render) -> None:
        self.source = source
        self._render = render

    @staticmethod
    def from_source(source: str, special_tokens: Mapping[str, str]) -> "ChatTemplate":
        """Build a template that renders without transformers, whose import takes seconds."""
        defaults = {"tools": None, "documents": None, **special_tokens}

        def render(messages: list[Message], **variables: Any) -> Any:
            return _compile(source).render(defaults | variables, messages=messages)

        return ChatTemplate(source, render)

    def render(self, messages: Sequence[Message], variables: Mapping[str, Any] | None = None) -> str:
        """The text ends with the opening of the assistant's turn, unless `add_generation_prompt` is false."""
        variables = {"add_generation_prompt": True, **(variables or {})}
        check_variables(variables)
        given = [_normalise(message) for message in messages]
        plain = [message | {"content": joined_text(message)} for message in given]
        text = self._try_render_parts(given, variables) if plain != given else None
        try:
            text = text or str(self._render(plain, **variables))
        except Exception as error:  # A template is untrusted code, and may raise anything.
            raise InputError(f"the chat template refused these messages: {first_line(error)}") from None
        if not text.strip():
            no_chat = Option("use {}", "chat", False)
            raise InputError("the chat template makes nothing of these messages", "check their roles", no_chat)
        return text

    def _try_render_parts(self, messages: list[Message], variables: Mapping[str, Any]) -> str | None:
        """Return None if the template cannot handle a list of parts: it raises, prints the list, or skips a part."""
        try:
            text = str(self._render(messages, **variables))
        except Exception:  # A template is untrusted code, and may raise anything.
            return None
        for content in (message.get("content") for message in messages):
            if isinstance(content, list):
                skipped = any(part["text"].strip() not in text for part in content)
                if skipped or str(content) in text:
                    return None
        return text


def check_variables(variables: Mapping[str, Any]) -> None:
    if reserved := sorted(_NOT_VARIABLES & variables.keys()):
        key = "chat_template_kwargs"
        raise DecodeError(f"{reserved[0]} is not a variable of a chat template", "remove it", key=key).at(key)


def joined_text(message: Message) -> str:
    """A message's content as one string. As in transformers' server, parts that would touch get a space between."""
    content = message.get("content") or ""
    if isinstance(content, str):
        return content
    text = ""
    for part in content:
        if text[-1:].strip() and part["text"][:1].strip():
            text += " "
        text += part["text"]
    return text


def continued_text(messages: Sequence[Message] | None) -> str | None:
    """The last message's text, if it is an assistant message that the model should continue."""
    if not messages or messages[-1]["role"] != "assistant" or messages[-1].get("tool_calls"):
        return None
    return joined_text(messages[-1])


def _normalise(message: Message) -> Message:
    """As in transformers, null fields are left out, and reasoning goes under both names that templates read."""
    message = {key: value for key, value in message.items() if value is not None}
    for key in REASONING_FIELDS:
        if key in message:
            return {"thinking": message[key], **message, "reasoning_content": message[key]}
    return message


@lru_cache(16)
def _compile(source: str) -> Any:
    """Compile a template in the same Jinja environment as transformers. It is a sandbox, as templates are untrusted."""
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    def refuse(message: str) -> NoReturn:
        raise ValueError(message)

    def to_json(value: object, ensure_ascii: bool = False, indent: int | None = None, **options: Any) -> str:
        return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)

    jinja = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
    jinja.filters["tojson"] = to_json
    jinja.globals.update(raise_exception=refuse, strftime_now=lambda form: datetime.now().strftime(form))
    return jinja.from_string(source)
