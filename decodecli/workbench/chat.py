"""Renders a prompt with the model's chat template, including a last assistant message that the output continues."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from decodecli.errors import DecodeError
from decodecli.models.chat import REASONING_FIELDS, ChatTemplate, continued_text
from decodecli.profiles.common import Common
from decodecli.prompts.messages import Message
from decodecli.prompts.prompt import Prompt

_PLACEHOLDER = "\ue000the last message\ue001"


class Chat(NamedTuple):
    text: str
    continued: str  # The assistant's last message, if the output continues it.
    notes: tuple[str, ...]


def render_chat(template: ChatTemplate, prompt: Prompt, common: Common) -> Chat:
    messages = prompt.messages or [{"role": "user", "content": prompt.text}]
    if common.system is not None:
        if messages[0]["role"] == "system":
            raise DecodeError("the messages have a system message, and system is set too", "keep one", key="system")
        messages = [{"role": "system", "content": common.system}, *messages]
    settings = common.chat_settings(prompt)
    variables = dict(settings["chat_template_kwargs"] or {})
    if settings["tools"] is not None:
        variables["tools"] = settings["tools"]

    notes = list(_notes_on_unused(template, messages, variables))
    if common.chat == "auto" and prompt.messages is None:
        notes.insert(0, "using the model's chat template; --no-chat turns it off")
    continued = continued_text(messages)
    if continued is not None:
        notes.append(
            "the messages end with the assistant's, so the output continues it; "
            "--last-message reference holds it back instead"
        )
        return Chat(_up_to_last_content(template, messages, variables), continued, tuple(notes))
    if messages[-1]["role"] == "assistant":
        notes.append(
            "the messages end with a tool call that has no result, so a new turn opens; add the tool's message"
        )
    return Chat(template.render(messages, variables), "", tuple(notes))


def _up_to_last_content(template: ChatTemplate, messages: Sequence[Message], variables: Mapping[str, Any]) -> str:
    """The rendered chat up to the point where the last message's content would start."""
    *earlier, last = messages
    if earlier and not any(last.get(key) for key in REASONING_FIELDS):
        return template.render(earlier, {**variables, "add_generation_prompt": True})
    # Only the template knows how it writes reasoning before the content.
    whole = template.render([*earlier, last | {"content": _PLACEHOLDER}], {**variables, "add_generation_prompt": False})
    head = whole.partition(_PLACEHOLDER)[0]
    if head in ("", whole):
        raise DecodeError("the chat template cannot continue the last message", "end with the user's, and set prefix")
    return head


def _notes_on_unused(
    template: ChatTemplate, messages: Sequence[Message], variables: Mapping[str, Any]
) -> Iterator[str]:
    names = [name for name, value in variables.items() if name != "tools" or value]
    if any(message.get("tool_calls") for message in messages):
        names.append("tool_calls")
    for name in names:
        if not re.search(rf"\b{re.escape(name)}\b", template.source):
            yield f"this model's chat template never uses {name}, so the prompt is the same without it"
