"""Renders a prompt with the model's chat template, including a last assistant message that the output continues."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from decodecli.errors import DecodeError
from decodecli.models.chat import REASONING_FIELDS, ChatTemplate, Rendered, continued_text
from decodecli.models.chat_markers import Piece
from decodecli.profiles.common import Common
from decodecli.prompts.messages import Message
from decodecli.prompts.prompt import Prompt

_PLACEHOLDER = "\ue000the last message\ue001"
_MOST_LISTED = 3


class Chat(NamedTuple):
    text: str
    continued: str  # The assistant's last message, if the output continues it.
    notes: tuple[str, ...]


def render_chat(template: ChatTemplate, prompt: Prompt, common: Common) -> Chat:
    given = prompt.messages or [{"role": "user", "content": prompt.text}]
    given = prompt.shots.before_messages(given) if prompt.shots else given
    messages = [_with_known_role(template, message) for message in given]
    first_number = 1
    if common.system is not None:
        if messages[0]["role"] == "system":
            raise DecodeError("the messages have a system message, and system is set too", "keep one", key="system")
        messages = [{"role": "system", "content": common.system}, *messages]
        first_number = 0
    settings = common.chat_settings(prompt)
    variables = dict(settings["chat_template_kwargs"] or {})
    if settings["tools"] is not None:
        variables["tools"] = settings["tools"]

    continued = continued_text(messages)
    if continued is None:
        text, left_out = template.render_checked(messages, variables, first_number)
    else:
        text, left_out = _up_to_last_content(template, messages, variables, first_number)

    notes = list(_notes_on_unused(template, messages, variables, left_out))
    if common.chat == "auto" and prompt.messages is None:
        notes.insert(0, "using the model's chat template; chat=false (--no-chat) turns it off")
    if continued is not None:
        notes.append(
            "the messages end with the assistant's, so the output continues it; for a new answer, leave it out "
            "(on the command line, with --last-message reference)"
        )
    elif messages[-1]["role"] == "assistant":
        notes.append(
            "the messages end with a tool call that has no result, so a new turn opens; add the tool's message"
        )
    return Chat(text, continued or "", tuple(notes))


def _with_known_role(template: ChatTemplate, message: Message) -> Message:
    """`developer` is OpenAI's newer name for `system`, which most templates do not know."""
    return message | {"role": "system"} if message["role"] == "developer" and not template.knows_developer else message


def _up_to_last_content(
    template: ChatTemplate, messages: Sequence[Message], variables: Mapping[str, Any], first_number: int
) -> Rendered:
    """The rendered chat up to the point where the last message's content would start."""
    *earlier, last = messages
    if earlier and not any(last.get(key) for key in REASONING_FIELDS):
        return template.render_checked(earlier, {**variables, "add_generation_prompt": True}, first_number)
    # Only the template knows how it writes reasoning before the content.
    whole, left_out = template.render_checked(
        [*earlier, last | {"content": _PLACEHOLDER}], {**variables, "add_generation_prompt": False}, first_number
    )
    head = whole.partition(_PLACEHOLDER)[0]
    if head in ("", whole):
        raise DecodeError("the chat template cannot continue the last message", "end with the user's, and set prefix")
    return Rendered(head, left_out)


def _notes_on_unused(
    template: ChatTemplate, messages: Sequence[Message], variables: Mapping[str, Any], left_out: Sequence[Piece]
) -> Iterator[str]:
    names = [name for name, value in variables.items() if name != "tools" or value]
    if any(message.get("tool_calls") for message in messages):
        names.append("tool_calls")
    unused = [name for name in names if not re.search(rf"\b{re.escape(name)}\b", template.source)]
    for name in unused:
        yield f"this model's chat template never uses {name}, so the prompt is the same without it"
    if pieces := list(dict.fromkeys(piece.description for piece in left_out if piece.field not in unused)):
        listed = pieces[:_MOST_LISTED] + ([f"{len(pieces) - _MOST_LISTED} more"] if pieces[_MOST_LISTED:] else [])
        yield f"this model's chat template leaves {' and '.join(listed)} out of the prompt"
