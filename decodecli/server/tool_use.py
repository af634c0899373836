"""Turns a request's use of tools into its prompt, its profile keys, and a way to read the calls in its outputs."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from decodecli import ChatFormat, DecodeError
from decodecli.profiles.dialects.conversion import Conversion
from decodecli.profiles.dialects.request import CONSTRAINTS
from decodecli.profiles.dialects.tools import call_schema
from decodecli.profiles.profile import Profile
from decodecli.profiles.resolve import resolve
from decodecli.prompts.messages import Message, parse_messages
from decodecli.records.thinking import ThoughtScan, saved_tags
from decodecli.server import tool_messages
from decodecli.server.protocol import APIError, as_field
from decodecli.server.tool_calls import CALL_TAGS, ConstrainedCalls, ParsedCalls, ReplyReader
from decodecli.server.tool_choice import ToolChoice, parameters_of

# These keys would break a required call, so they are given these values.
_OFF_IN_A_CALL: dict[str, Any] = dict.fromkeys([*CONSTRAINTS.values(), "prefix"])
_OFF_IN_A_CALL |= {
    "stop_strings": [],
    "stop_token_ids": [],
    "min_new_tokens": 0,
    "min_length": 0,
    "skip_special_tokens": True,
}


class Chat(NamedTuple):
    prompt: str | list[Message]  # This is text if the model has no chat template.
    new_reader: Callable[[ThoughtScan], ReplyReader] = ReplyReader  # Each output has a reader of its own.


def prepare_chat(
    messages: list[Message], choice: ToolChoice, chat: ChatFormat, conversion: Conversion, base: Profile
) -> Chat:
    """Adds keys and notes to `conversion`, which holds the request's other settings already."""
    result = conversion.result
    if not (result.get("tools") or tool_messages.has_calls(messages)):
        return Chat(messages)
    messages = parse_messages(messages)
    settings = base.settings | result
    if choice.mode == "auto":  # No constraint keeps the model to the allowed tools, so it is shown no others.
        result["tools"] = list(choice.allowed.values())
    own_variables = settings.get("chat_template_kwargs")
    variables = dict(own_variables) if isinstance(own_variables, dict) else {}
    takes_tools = chat.has_template if choice.mode == "none" else chat.shows_tools(result["tools"], variables)
    if not takes_tools:
        result.pop("tools", None)
    elif tools := result.get("tools", base.common.tools):
        variables["tools"] = tools
    why = "this model's chat template" if chat.has_template else "a model without a chat template"

    if tool_messages.has_calls(messages):
        fitted = tool_messages.in_template_form(messages, chat, variables)
        if fitted is None:
            conversion.note(f"{why} has no place for these tool calls or results, so they are in the prompt as text")
        messages = fitted or tool_messages.in_plain_form(messages)

    reader: Callable[[ThoughtScan], ReplyReader] = ReplyReader
    if choice.mode == "required":
        if messages[-1]["role"] == "assistant":
            message = "a required call cannot follow the assistant's message; end with the user's, or a tool's result"
            raise APIError(message, "messages")
        _constrain(choice, chat, conversion, settings)
        reader = ConstrainedCalls
        if not takes_tools:
            conversion.note(f"{why} does not take these tools, so they are described at the end of the prompt")
            messages = tool_messages.with_user_text(messages, tool_messages.request_for_a_call(choice.allowed.values()))
    elif choice.mode == "auto" and not takes_tools:
        conversion.note(
            f'{why} does not take these tools, so the answer is text; for a call, use tool_choice "required"'
        )
    elif choice.mode == "auto":
        _note_limits_of_auto(choice, chat, conversion, settings)
        prompt = chat.prompt(messages, variables) if chat.response_template else ""
        reader = partial(ParsedCalls, choice=choice, template=chat.response_template, prompt=prompt)

    if chat.has_template:
        return Chat(messages, reader)
    result["chat"] = False
    if choice.mode != "required" and not settings.get("stop_strings"):
        result["stop_strings"] = list(tool_messages.NEXT_TURNS)
    conversion.note("this model has no chat template, so the messages are in the prompt as a plain transcript")
    return Chat(tool_messages.transcript(messages), reader)


def _constrain(choice: ToolChoice, chat: ChatFormat, conversion: Conversion, settings: dict[str, Any]) -> None:
    result = conversion.result
    for key, off in _OFF_IN_A_CALL.items():
        if settings.get(key) not in (None, off):
            conversion.note(f"{conversion.fields.get(key, key)} has no effect, since a tool call is required")
            result[key] = off
    parameters = {name: parameters_of(tool) for name, tool in choice.allowed.items()}
    conversion.set("tools", "json_schema", call_schema(parameters, choice.most_calls))
    # With think_first a constraint lets any model start the opening tag, so only a model that knows the tag gets it.
    tags = saved_tags(settings)
    if tags and chat.mentions(tags[0]) and settings.get("think_first") is None:
        result["think_first"] = True


def refuse_faulty_tool(choice: ToolChoice) -> None:
    """Name the tool that kept the constraint from compiling, if one does so by itself."""
    for name, tool in choice.allowed.items():
        try:
            resolve({"strategy": "greedy", "json_schema": call_schema({name: parameters_of(tool)})})
        except DecodeError as error:
            message = f"the parameters of {name!r:.60} cannot be enforced: {error.describe(as_field, with_place=False)}"
            raise APIError(message, "tools") from None


def _note_limits_of_auto(
    choice: ToolChoice, chat: ChatFormat, conversion: Conversion, settings: dict[str, Any]
) -> None:
    fix = 'use tool_choice "required"'
    for key in filter(settings.get, CONSTRAINTS.values()):
        field = conversion.fields.get(key, key)
        conversion.note(f"{field} constrains the whole output, which leaves no room for a tool call; for a call, {fix}")
    if any(tool["function"].get("strict") for tool in choice.allowed.values()):
        conversion.note(f'strict has no effect with tool_choice "auto"; to enforce the parameters, {fix}')
    if not chat.response_template and not chat.mentions(CALL_TAGS[0]):
        conversion.note(
            f"this tokenizer does not say how its model writes a call, so any form but {CALL_TAGS[0]} comes back as "
            f"text; for a call in any case, {fix}"
        )
