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


def read_prompt(conversion: Conversion, *, always_continues: bool = False) -> None:
    """`always_continues` says that the server continues the assistant's last message even if it is not asked to."""
    conversion.result["tools"] = conversion.take("tools", []) or None
    conversion.result["chat_template_kwargs"] = conversion.take("chat_template_kwargs", {}) or None
    if conversion.pending.get("tool_choice") in ("auto", "none"):  # Any other choice constrains the output.
        conversion.drop(["tool_choice"])
    messages = conversion.take("messages", [])
    asks_to_continue = conversion.take("continue_final_message", False)
    conversion.drop_neutral(add_generation_prompt=not asks_to_continue, add_special_tokens=not messages)
    if conversion.take("prompt") is not None and not messages:
        conversion.result["chat"] = False
        conversion.note("a request's prompt is raw text, so chat is false")
    if not messages:
        return
    if _role(messages[0]) in ("system", "developer"):
        _read_content(conversion, messages[0], "system")
    if _role(messages[-1]) == "assistant" and (always_continues or asks_to_continue):
        _read_content(conversion, messages[-1], "prefix")
        note_prefix(conversion)
    elif _role(messages[-1]) == "assistant":
        conversion.note("the assistant's last message is not imported; to continue it, set it as prefix")


def _role(message: Any) -> Any:
    return message.get("role") if isinstance(message, dict) else None


def _read_content(conversion: Conversion, message: dict[str, Any], key: str) -> None:
    match message.get("content"):
        case str(text) | [{"type": "text", "text": str(text)}]:
            conversion.result[key] = text
        case _:
            conversion.lose(f"messages: {message['role']}", "its content is not plain text")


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
        conversion.result["tools"] = as_function_tools(tools)
        if conversion.result["tools"] != tools:
            conversion.note('each tool is wrapped in {"type": "function"}, which the model may see in its prompt')


def as_function_tools(tools: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Chat templates also accept a bare function as a tool, but servers refuse one."""
    return [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools]
