"""Reads a request's `tools`, `tool_choice` and `parallel_tool_calls`."""

from dataclasses import dataclass
from typing import Any, Literal

from decodecli.errors import suggest
from decodecli.server.protocol import MAX_CALLS, MAX_TOOLS, APIError, Body, ChatBody, Json

_TOOL_FORM = '{"type": "function", "function": {"name": …, "parameters": …}}'
_CHOICE_FORMS = (
    '"none", "auto", "required", {"type": "function", "function": {"name": …}} or {"type": "allowed_tools", …}'
)


@dataclass(frozen=True)
class ToolChoice:
    mode: Literal["none", "auto", "required"]  # A request that names one tool requires a call of it.
    allowed: dict[str, Json]  # The tools that may be called, by name, as the request gave them.
    is_parallel: bool = False  # Whether a reply may hold several calls.

    @property
    def most_calls(self) -> int:
        """The most calls in a reply for which a call is required."""
        return MAX_CALLS if self.is_parallel else 1


def read_tool_choice(body: Body, given: dict[str, Any]) -> ToolChoice:
    """Removes `tool_choice` from the fields that are `given`. `tools` stays there, since it is a profile key too."""
    choice = given.pop("tool_choice", "auto")
    listed = given.get("tools") or []
    if isinstance(listed, list) and len(listed) > MAX_TOOLS:
        message = f"the request has {len(listed):,} tools, above the limit of {MAX_TOOLS}"
        raise APIError(message, "tools", code="limit_exceeded")
    if choice == "none" or (choice == "auto" and not listed):
        return ToolChoice("none", {})
    if not isinstance(body, ChatBody):
        message = "tools are not called in a completion; send messages to /v1/chat/completions"
        raise APIError(message, "tools", code="unsupported_parameter")
    tools = _by_name(listed)
    is_parallel = given.get("parallel_tool_calls") is not False
    match choice:
        case "auto" | "required":
            return ToolChoice(choice, tools, is_parallel)
        case {"type": "function"}:
            return ToolChoice("required", _chosen([choice], tools))
        case {
            "type": "allowed_tools",
            "allowed_tools": {"mode": "auto" | "required" as mode, "tools": [_, *_] as some},
        }:
            return ToolChoice(mode, _chosen(some, tools), is_parallel)
    raise APIError(f"tool_choice should be {_CHOICE_FORMS}", "tool_choice")


def _by_name(listed: object) -> dict[str, Json]:
    if not isinstance(listed, list) or not listed:
        raise APIError(f"to call a tool, tools should be a list of {_TOOL_FORM}", "tools")
    tools: dict[str, Json] = {}
    for index, tool in enumerate(listed):
        if not (name := _name(tool)):
            raise APIError(f"tools[{index}] should be {_TOOL_FORM}; no other kind of tool is supported", "tools")
        if name in tools:
            raise APIError(f"two tools are named {name!r:.60}; rename one", "tools")
        parameters = parameters_of(tool)
        if not isinstance(parameters, dict) or parameters.get("type", "object") != "object":
            raise APIError(f'the parameters of {name!r:.60} should be a JSON Schema with "type": "object"', "tools")
        tools[name] = tool
    return tools


def parameters_of(tool: Json) -> Any:
    parameters = tool["function"].get("parameters")
    return {} if parameters is None else parameters


def _chosen(choices: list[Any], tools: dict[str, Json]) -> dict[str, Json]:
    names = list(map(_name, choices))
    for name in names:
        if not name:
            raise APIError(f"tool_choice should be {_CHOICE_FORMS}", "tool_choice")
        if name not in tools:
            hint = suggest(name[:60], tools) or "add it to tools"
            raise APIError(f"tool_choice names {name!r:.60}, which is not a tool here; {hint}", "tool_choice")
    return {name: tools[name] for name in names}


def _name(tool: object) -> str:
    """The name of a function tool. It is empty for anything else."""
    match tool:
        case {"function": {"name": str(name)}, **rest} if rest.get("type", "function") == "function":
            return name
    return ""
