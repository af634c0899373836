"""Finding the pieces of a chat that a template leaves out, by rendering a copy in which each piece has a marker.

Searching the prompt for the pieces themselves would not do. A short text also occurs by chance, and a template may
trim a text, escape it, or drop the thought at its start.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from decodecli.prompts.messages import Message

# A marker is this number and then the piece's index. Digits survive any escaping or change of case.
_MARKER = "80417526093"
# A template that expects text may print a list of parts as Python does, which no model expects. Python escapes the
# character that ends a text's marker, so such a marker does not count as found.
_END = "\x7f"
_MARKED_INDEX = re.compile(_MARKER + r"(\d{8})(?!\\x7f)")


class Piece(NamedTuple):
    field: str  # The name under which a template finds the piece, such as `content` or `tools`.
    description: str
    role: str = ""  # For a message's text, the role of that message.


class MarkedChat:
    def __init__(self, messages: Sequence[Message], variables: Mapping[str, Any], first_number: int) -> None:
        """`first_number` is the first message's number for the user, or 0 if a setting added that message."""
        self._pieces: list[Piece] = []
        self.messages = [self._message(message, number) for number, message in enumerate(messages, first_number)]
        self.variables = dict(variables)
        if isinstance(tools := variables.get("tools"), list):
            self.variables["tools"] = [self._function(tool, "tools", "the tool") for tool in tools]
        # Templates drop earlier thoughts on purpose, so only the thought that the output continues has to appear.
        last = self.messages[-1]
        if not variables["add_generation_prompt"] and isinstance(thought := last.get("reasoning_content"), str):
            marked = self._text(thought, Piece("reasoning_content", "the reasoning of the last message"))
            self.messages[-1] = {key: marked if value is thought else value for key, value in last.items()}

    def missing_from(self, text: str) -> list[Piece]:
        """The pieces whose markers are not in `text`, which is the rendering of this chat."""
        found = set(map(int, _MARKED_INDEX.findall(text)))
        return [piece for index, piece in enumerate(self._pieces) if index not in found]

    def _message(self, message: Message, number: int) -> Message:
        name = f"the text of message {number} (role {message['role']!r:.40})" if number else "the system message"
        piece = Piece("content", name, message["role"])
        marked = dict(message)
        content = message.get("content")
        if isinstance(content, list):
            marked["content"] = [part | {"text": self._text(part["text"], piece)} for part in content]
        elif content:
            marked["content"] = self._text(content, piece)
        if isinstance(calls := message.get("tool_calls"), list):
            marked["tool_calls"] = [self._function(call, "tool_calls", f"message {number}'s call of") for call in calls]
        if call := message.get("function_call"):
            marked["function_call"] = self._function(call, "function_call", f"message {number}'s call of")
        return marked

    def _function(self, entry: object, field: str, what: str) -> object:
        """Mark the name of a tool or of a call, which OpenAI's format nests under `function`."""
        if not isinstance(entry, dict):
            return entry
        if "function" in entry:
            return entry | {"function": self._function(entry["function"], field, what)}
        if not isinstance(name := entry.get("name"), str):
            return entry
        return entry | {"name": self._text(name, Piece(field, f"{what} {name!r:.40}"))}

    def _text(self, text: str, piece: Piece) -> str:
        if not text.strip():
            return text
        self._pieces.append(piece)
        return f"{text}{_MARKER}{len(self._pieces) - 1:08}{_END if piece.field == 'content' else ''}"
