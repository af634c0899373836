"""Validating chat messages. Every key of a message is kept, because the chat template may use it."""

from collections.abc import Mapping
from typing import Any

from decodecli.errors import InputError

Message = dict[str, Any]

ROLES = ("system", "developer", "user", "assistant", "tool")
INSTRUCTING_ROLES = ("system", "developer")

_SHAREGPT_ROLES = {
    "human": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "bing": "assistant",
    "bard": "assistant",
    "observation": "tool",
}
_TEXT_PARTS = ("text", "input_text", "output_text")
_IN_PLACE_OF_CONTENT = ("tool_calls", "function_call", "reasoning", "reasoning_content", "thinking")
_EXPECTED = 'messages should be a list such as [{"role": "user", "content": "Hi"}]'


def is_message(value: object) -> bool:
    if not isinstance(value, Mapping):
        return False
    if "role" in value:
        return any(name in value for name in ("content", *_IN_PLACE_OF_CONTENT))
    return "from" in value and "value" in value


def is_chat(value: object) -> bool:
    return isinstance(value, list | tuple) and any(map(is_message, value[:2]))


def parse_messages(value: object) -> list[Message]:
    if not isinstance(value, list) or not value:
        raise InputError(_EXPECTED)
    return [_parse_message(message, number) for number, message in enumerate(value, 1)]


def text_of(message: Message) -> str | None:
    content: str | list[dict[str, str]] | None = message.get("content")
    if isinstance(content, list):
        return "".join(part["text"] for part in content)
    return content


def _parse_message(message: object, number: int) -> Message:
    if not isinstance(message, dict):
        raise InputError(_EXPECTED)
    if "role" not in message and is_message(message):
        message = _from_sharegpt(message)
    if not message.get("role") or not isinstance(message["role"], str):
        raise InputError(f"{_EXPECTED}, but message {number} has no role")
    content = message.get("content")
    if isinstance(content, list):
        for part in content:
            _check_part(part, number)
    elif content is None:
        if not any(name in message for name in _IN_PLACE_OF_CONTENT):
            raise InputError(f"every message needs a content or tool_calls, and message {number} has neither")
    elif not isinstance(content, str):
        raise InputError(f"the content of message {number} should be text, got {content!r:.40}")
    return message


def _check_part(part: object, number: int) -> None:
    kind = part.get("type", "text") if isinstance(part, dict) else None
    if kind is not None and kind not in _TEXT_PARTS:
        raise InputError(f"message {number} has a part of type {kind!s:.40}, but only text can be read", "remove it")
    if not isinstance(part, dict) or not isinstance(part.get("text"), str):
        raise InputError(f'the parts of message {number} should be like {{"type": "text", "text": "Hi"}}')


def _from_sharegpt(message: Message) -> Message:
    speaker = message["from"].strip().lower() if isinstance(message["from"], str) else ""
    role = _SHAREGPT_ROLES.get(speaker, speaker)
    others = {name: value for name, value in message.items() if name not in ("from", "value")}
    return {"role": role, "content": message["value"], **others}
