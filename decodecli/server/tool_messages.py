"""Fits tools, earlier calls and their results into a chat, as plain text if its template has no place for them."""

import json
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from decodecli import ChatFormat
from decodecli.files.rows import parse_json
from decodecli.prompts.messages import Message, text_of
from decodecli.server.protocol import Json
from decodecli.server.security import check_messages

NEXT_TURNS = ("\nUser:", "\nAssistant:")  # In a transcript, these texts end the assistant's turn.


def has_calls(messages: Sequence[Message]) -> bool:
    return any(message.get("role") == "tool" or _calls(message) for message in messages)


def in_template_form(messages: list[Message], chat: ChatFormat, variables: Mapping[str, Any]) -> list[Message] | None:
    """The messages in a form whose calls and results the template shows, or None if there is no such form."""
    # OpenAI's API has a call's arguments as JSON text. Most templates expect a mapping, but a few expect that text.
    parsed = [one | {"tool_calls": list(map(_parsed, _calls(one)))} if _calls(one) else one for one in messages]
    check_messages(parsed)
    return next((form for form in (parsed, messages) if chat.shows_calls(form, variables)), None)


def in_plain_form(messages: Sequence[Message]) -> list[Message]:
    """The messages with each call in the assistant's text, and each result in the user's."""
    names: dict[str, object] = {}  # By the id of the call.
    plain: list[Message] = []
    follows_a_result = False
    for message in messages:
        is_result = message["role"] == "tool"
        text = text_of(message) or ""
        if calls := _calls(message):
            names |= {str(call.get("id")): _function(call).get("name") for call in calls}
            lines = [text, *(_call_text(call) for call in calls)]
            others = {key: value for key, value in message.items() if key != "tool_calls"}
            plain.append(others | {"content": "\n".join(filter(None, lines))})
        elif is_result:
            name = message.get("name") or names.get(str(message.get("tool_call_id")))
            plain = with_user_text(plain, f"The tool {name} returned: {text}" if name else f"A tool returned: {text}")
        elif follows_a_result and message["role"] == "user":
            plain = with_user_text(plain, text)
        else:
            plain.append(message)
        follows_a_result = is_result
    # Without this request, a small model tends to repeat its call.
    return with_user_text(plain, "Use this to answer.") if follows_a_result else plain


def with_user_text(messages: list[Message], text: str) -> list[Message]:
    """The text joins a last message of the user's, since many templates refuse two in a row."""
    if not messages or messages[-1]["role"] != "user":
        return [*messages, {"role": "user", "content": text}]
    *earlier, last = messages
    return [*earlier, last | {"content": f"{text_of(last) or ''}\n\n{text}"}]


def request_for_a_call(tools: Iterable[Json]) -> str:
    """The text that stands in for a template's own description of the tools."""
    listed = "\n".join(_as_json(tool["function"]) for tool in tools)
    return (
        f'You have these tools:\n{listed}\n\nAnswer with a call in JSON, with the tool\'s "name" and its "arguments".'
    )


def transcript(messages: Sequence[Message]) -> str:
    """A chat as the prompt of a model that has no chat template. A last message of the assistant's is continued."""
    turns = [f"{message['role'].capitalize()}: {text_of(message) or ''}" for message in messages]
    return "\n\n".join(turns if messages[-1]["role"] == "assistant" else [*turns, "Assistant:"])


def _calls(message: Message) -> list[Json]:
    calls = message.get("tool_calls")
    return calls if isinstance(calls, list) and all(isinstance(call, dict) for call in calls) else []


def _function(call: Json) -> Json:
    """The name and the arguments of a call, which OpenAI's format nests under `function`."""
    function = call.get("function")
    return function if isinstance(function, dict) else call


def _parsed(call: Json) -> Json:
    """The call with its arguments as a mapping, if they are the JSON text of one."""
    function = _function(call)
    if function is not call and isinstance(text := function.get("arguments"), str):
        with suppress(ValueError):
            if isinstance(arguments := parse_json(text or "{}"), dict):
                return call | {"function": function | {"arguments": arguments}}
    return call


def _call_text(call: Json) -> str:
    function = _function(_parsed(call))
    return f"I will use the tool {function.get('name')} with {_as_json(function.get('arguments', {}))}."


def _as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
