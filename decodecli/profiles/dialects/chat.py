"""Converting the parts of a server request that make up the prompt: messages, tools and the output's prefix."""

from typing import Any

from decodecli.profiles.dialects.conversion import Conversion
from decodecli.profiles.profile import Profile

_CHAT_KEYS = {"system", "tools", "chat_template_kwargs"}
_CONSTRAINTS = {"json_schema", "regex", "choices", "grammar"}


def write_prompt(conversion: Conversion, profile: Profile) -> None:
    """Write messages or raw text for llama.cpp or vLLM. A profile with no prefix and no chat keys needs neither."""
    check_prefix(conversion, profile)
    if not conversion.pending.keys() & {"prefix", *_CHAT_KEYS}:
        return
    if profile.common.chat is False:
        conversion.drop(["chat"])
        conversion.result["prompt"] = (profile.about.prompt or "") + conversion.take("prefix", "")
        if profile.about.prompt is None:
            conversion.note("prompt holds only the prefix; put your own text before it")
        return
    if "prefix" in conversion.pending:
        conversion.result.update(continue_final_message=True, add_generation_prompt=False)
    conversion.copy_if_set("chat_template_kwargs")
    write_messages(conversion, profile)
    conversion.note("the request holds messages, so send it to /v1/chat/completions")


def note_prefix(conversion: Conversion) -> None:
    conversion.note(f"{conversion.engine} puts the prefix in the prompt, but decode counts it in max_new_tokens")


def read_prompt(conversion: Conversion, *, continues: bool) -> None:
    """`continues` says whether the server continues a last message that is the assistant's."""
    conversion.result["tools"] = conversion.take("tools", []) or None
    conversion.result["chat_template_kwargs"] = conversion.take("chat_template_kwargs", {}) or None
    conversion.drop_neutral(tool_choice="auto")  # Any other choice constrains the output.
    messages = conversion.take("messages", [])
    if conversion.take("prompt") is not None and not messages:
        conversion.result["chat"] = False
        conversion.note("a request's prompt is raw text, so chat is false")
    if messages:
        _read_content(conversion, messages[0], "system", "system")
        if continues and _read_content(conversion, messages[-1], "assistant", "prefix"):
            note_prefix(conversion)


def _read_content(conversion: Conversion, message: Any, role: str, key: str) -> bool:
    """Copy a message's content to `key` if the message has this role. Return whether it has the role."""
    if not isinstance(message, dict) or message.get("role") != role:
        return False
    if isinstance(message.get("content"), str):
        conversion.result[key] = message["content"]
    else:
        conversion.lose(f"messages: {role}", "its content is not plain text")
    return True


def check_prefix(conversion: Conversion, profile: Profile) -> None:
    if not profile.common.prefix:
        conversion.drop(["prefix"])
    elif _CONSTRAINTS & profile.changed.keys():
        conversion.lose("prefix", f"decode's constraint covers the prefix too, and {conversion.engine}'s does not")
    else:
        note_prefix(conversion)


def write_messages(conversion: Conversion, profile: Profile) -> None:
    conversion.drop(["chat"])
    messages = []
    if "system" in conversion.pending:
        messages.append({"role": "system", "content": conversion.take("system")})
    messages.append({"role": "user", "content": profile.about.prompt or ""})
    if "prefix" in conversion.pending:
        messages.append({"role": "assistant", "content": conversion.take("prefix")})
    conversion.result["messages"] = messages
    if profile.about.prompt is None:
        conversion.note("the user's message is empty; put your prompt there")
    if tools := conversion.take("tools"):
        # Chat templates also accept a bare function as a tool, but servers refuse one.
        wrapped = [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools]
        conversion.result["tools"] = wrapped
        if wrapped != tools:
            conversion.note('each tool is wrapped in {"type": "function"}, which the model may see in its prompt')
