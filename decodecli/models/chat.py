"""Chat templates: messages to the text that transformers' `apply_chat_template` makes of them."""

import json
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

from decodecli.errors import DecodeError, first_line
from decodecli.prompts.messages import Message

Render = Callable[..., Any]  # takes `messages`, and the template's other variables by keyword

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
        """Rendered without transformers, whose import takes seconds."""
        defaults = {"tools": None, "documents": None, **special_tokens}

        def render(messages: list[Message], **variables: Any) -> Any:
            return _compile(source).render(defaults | variables, messages=messages)

        return ChatTemplate(source, render)

    def render(self, messages: Sequence[Message], variables: Mapping[str, Any] | None = None) -> str:
        """It ends with the opening of the assistant's turn, unless `add_generation_prompt` is false."""
        variables = {"add_generation_prompt": True, **(variables or {})}
        check_variables(variables)
        given = [_normalised(message) for message in messages]
        plain = [message | {"content": joined_text(message)} for message in given]
        text = self._render_if_understood(given, variables) if plain != given else None
        try:
            text = text or str(self._render(plain, **variables))
        except Exception as error:  # a template is a stranger's program
            raise DecodeError(f"the chat template refused these messages: {first_line(error)}") from None
        if not text.strip():
            raise DecodeError(
                "the chat template makes nothing of these messages", "check their roles, or use --no-chat"
            )
        return text

    def _render_if_understood(self, messages: list[Message], variables: Mapping[str, Any]) -> str | None:
        """A template that expects every content to be text fails on a list of parts, prints the list, or skips it."""
        try:
            text = str(self._render(messages, **variables))
        except Exception:  # a template is a stranger's program
            return None
        for content in (message.get("content") for message in messages):
            if isinstance(content, list):
                skipped = any(part["text"].strip() not in text for part in content)
                if skipped or str(content) in text:
                    return None
        return text


def check_variables(variables: Mapping[str, Any]) -> None:
    if reserved := sorted(_NOT_VARIABLES & variables.keys()):
        raise DecodeError(f"chat_template_kwargs: {reserved[0]} is not a variable of a chat template", "remove it")


def joined_text(message: Message) -> str:
    """Its content as one text. As in transformers' server, a space keeps one part from running into the next."""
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
    """The last message's text, if it is the assistant's to go on with."""
    if not messages or messages[-1]["role"] != "assistant" or messages[-1].get("tool_calls"):
        return None
    return joined_text(messages[-1])


def _normalised(message: Message) -> Message:
    """As in transformers, null fields are left out, and reasoning goes under both names that templates read."""
    message = {key: value for key, value in message.items() if value is not None}
    for key in REASONING_FIELDS:
        if key in message:
            return {"thinking": message[key], **message, "reasoning_content": message[key]}
    return message


@lru_cache(16)
def _compile(source: str) -> Any:
    """In the environment that chat templates are written for. It is a sandbox, since they come from strangers."""
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    def refuse(message: str) -> NoReturn:
        raise ValueError(message)

    def to_json(value: object, ensure_ascii: bool = False, indent: int | None = None, **how: Any) -> str:
        return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **how)

    jinja = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
    jinja.filters["tojson"] = to_json
    jinja.globals.update(raise_exception=refuse, strftime_now=lambda form: datetime.now().strftime(form))
    return jinja.from_string(source)
