"""The prompt's side of a request to a server: its messages, its tools, and the start of the answer."""

from typing import Any

from decodecli.profiles.dialects.conversion import Conversion
from decodecli.profiles.profile import Profile

_CHAT_KEYS = {"system", "tools", "chat_template_kwargs"}
_CONSTRAINTS = {"json_schema", "regex", "choices", "grammar"}


def write_prompt(ledger: Conversion, profile: Profile) -> None:
    """For llama.cpp and vLLM, which take a chat or raw text. A profile that only samples suits both as it stands."""
    _check_prefix(ledger, profile)
    if not ledger.unread.keys() & {"prefix", *_CHAT_KEYS}:
        return
    if profile.common.chat is False:
        _write_raw_prompt(ledger, profile)
        return
    if "prefix" in ledger.unread:
        ledger.result.update(continue_final_message=True, add_generation_prompt=False)
    ledger.carry_if_set("chat_template_kwargs")
    _write_messages(ledger, profile)
    ledger.note("it holds messages, so send it to /v1/chat/completions")


def write_chat(ledger: Conversion, profile: Profile) -> None:
    """For a server that takes only chats."""
    _check_prefix(ledger, profile)
    if profile.common.chat is False:
        ledger.lose("chat", "a chat request always uses the chat template")
    _write_messages(ledger, profile)


def note_prefix(ledger: Conversion) -> None:
    ledger.note("there the prefix is part of the prompt, and here of the output, where it counts in max_new_tokens")


def read_prompt(ledger: Conversion, *, continues: bool) -> None:
    """`continues` says whether the server writes on from a last message that is the assistant's."""
    ledger.result["tools"] = ledger.take("tools", []) or None
    ledger.result["chat_template_kwargs"] = ledger.take("chat_template_kwargs", {}) or None
    ledger.drop_neutral(tool_choice="auto")  # Any other choice constrains the output.
    messages = ledger.take("messages", [])
    if ledger.take("prompt") is not None and not messages:
        ledger.result["chat"] = False
        ledger.note("a request's prompt is raw text, so chat is false")
    if not messages:
        return
    if _has_role(messages[0], "system"):
        _read_content(ledger, "system", messages[0])
    if continues and _has_role(messages[-1], "assistant"):
        _read_content(ledger, "prefix", messages[-1])
        note_prefix(ledger)


def _has_role(message: Any, role: str) -> bool:
    return isinstance(message, dict) and message.get("role") == role


def _read_content(ledger: Conversion, key: str, message: dict[str, Any]) -> None:
    if isinstance(message.get("content"), str):
        ledger.result[key] = message["content"]
    else:
        ledger.lose(f"messages: {message['role']}", "its content is not plain text")


def _check_prefix(ledger: Conversion, profile: Profile) -> None:
    if not profile.common.prefix:
        ledger.drop(["prefix"])
    elif _CONSTRAINTS & profile.changed.keys():
        ledger.lose("prefix", "here the constraint covers the prefix too, and there it does not")
    else:
        note_prefix(ledger)


def _write_raw_prompt(ledger: Conversion, profile: Profile) -> None:
    ledger.drop(["chat"])
    ledger.result["prompt"] = (profile.about.prompt or "") + ledger.take("prefix", "")
    if profile.about.prompt is None:
        ledger.note("prompt holds only the prefix; put your own text before it")


def _write_messages(ledger: Conversion, profile: Profile) -> None:
    ledger.drop(["chat"])
    messages = []
    if "system" in ledger.unread:
        messages.append({"role": "system", "content": ledger.take("system")})
    messages.append({"role": "user", "content": profile.about.prompt or ""})
    if "prefix" in ledger.unread:
        messages.append({"role": "assistant", "content": ledger.take("prefix")})
    ledger.result["messages"] = messages
    if profile.about.prompt is None:
        ledger.note("the user's message is empty; put your prompt there")
    if tools := ledger.take("tools"):
        _write_tools(ledger, tools)


def _write_tools(ledger: Conversion, tools: list[dict[str, Any]]) -> None:
    """Chat templates also take a bare function, which servers refuse."""
    wrapped = [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools]
    ledger.result["tools"] = wrapped
    if wrapped != tools:
        ledger.note('each tool is wrapped in {"type": "function"}, which the chat template may show to the model')
