"""Reads a chat's output as it arrives, and splits it into the thought, the content and the tool calls."""

import json
import re
import secrets
import string
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from decodecli import ChatFormat, Token
from decodecli.errors import first_line, log
from decodecli.records.output import FinishReason
from decodecli.records.thinking import StreamSplitter, ThoughtScan
from decodecli.server.protocol import Json
from decodecli.server.tool_choice import ToolChoice

CALL_TAGS = ("<tool_call>", "</tool_call>")

_PARAMETER_END = r"(?=</parameter>|<parameter=|</function>|\Z)"  # Models sometimes leave out the closing tag.
# The response template of a tokenizer that has none. Between the tags is JSON, or the markup of Qwen3.5.
_COMMON_TEMPLATE = {
    "start_anchor_pattern": r"\Z",
    "fields": {
        "content": {},
        "tool_calls": {
            "open": CALL_TAGS[0],
            "close": CALL_TAGS[1],
            "content": "json",
            "transform": {"function": "{content}"},
        },
        "tool_calls_in_markup": {
            "open_pattern": CALL_TAGS[0] + r"\s*<function=(?P<name>[^<>]+)>",
            "close": CALL_TAGS[1],
            "content": "xml-inline",
            "content_args": {"tag_pattern": r"<parameter=(?P<key>[^<>]+)>\n?(?P<value>.*?)\n?" + _PARAMETER_END},
            "transform": {"function": {"name": "{name}", "arguments": "{content}"}},
        },
    },
}
# The parser skips whatever it does not recognise in the markup, so a call must match this pattern as a whole.
_WHOLE_MARKUP = re.compile(
    r"<tool_call>\s*<function=[^<>]+>\s*"
    r"(?:<parameter=[^<>]+>(?:(?!</?(?:tool_call>|function[=>]|parameter[=>])).)*+(?:</parameter>\s*)?)*+"
    r"</function>\s*(?:</tool_call>|\Z)",
    re.DOTALL,
)
_THOUGHT_FIELDS = ("reasoning_content", "thinking", "reasoning")

_CALL_START = re.compile(r'[\s\[,}]*\{"name": (?P<name>"(?:[^"\\]|\\.)*"), "arguments": ')
_ID_LENGTH = 9  # Mistral's chat templates refuse any id but one of nine letters and digits.


class CallPart(NamedTuple):
    """A tool call, or in a stream the next part of one. Only a call's first part has the id and the name."""

    number: int  # The call's place in its message, from 0.
    arguments: str
    id: str | None = None
    name: str | None = None


def whole_calls(parts: Sequence[CallPart]) -> list[Json]:
    """The calls in OpenAI's format, given all their parts."""
    calls: list[Json] = []
    for part in parts:
        if part.id:
            calls.append({"id": part.id, "type": "function", "function": {"name": part.name, "arguments": ""}})
        calls[-1]["function"]["arguments"] += part.arguments
    return calls


@dataclass
class Parts:
    """What some tokens add to a message."""

    thought: str | None = None
    content: str = ""
    calls: list[CallPart] = field(default_factory=list)


class ReplyReader:
    """Reads an output that holds no calls. The subclasses look for calls in the answer that follows any thought."""

    def __init__(self, scan: ThoughtScan) -> None:
        self.calls: list[CallPart] = []  # The parts of all the calls so far.
        self.notes: list[str] = []
        self._splitter = StreamSplitter(scan)

    def read(self, tokens: Sequence[Token], ending: FinishReason | None = None) -> Parts:
        """`ending` comes with the output's last tokens."""
        return Parts(*self._splitter.split(((one.text, one.label) for one in tokens), is_last=bool(ending)))

    def finish_reason(self, ending: FinishReason) -> str:
        """OpenAI's name for the way in which the output ended."""
        if ending in ("length", "context"):
            return "length"
        return "tool_calls" if self.calls else "stop"

    def _add_call(self, parts: Parts, arguments: str, name: str | None = None) -> None:
        """Start a call of the named tool, or with no name continue the last call."""
        number = self.calls[-1].number if self.calls else -1
        if name is None:
            part = CallPart(number, arguments)
        else:
            call_id = "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(_ID_LENGTH))
            part = CallPart(number + 1, arguments, call_id, name)
        self.calls.append(part)
        parts.calls.append(part)


class ConstrainedCalls(ReplyReader):
    """Reads the JSON of `call_schema`. The constraint fixes its layout, so the arguments are sent on as they come."""

    def __init__(self, scan: ThoughtScan) -> None:
        super().__init__(scan)
        self._held = ""  # The text since the end of the last arguments.
        self._is_in_arguments = self._is_in_string = self._is_escaped = False
        self._depth = 0  # The number of open braces in the arguments.

    def read(self, tokens: Sequence[Token], ending: FinishReason | None = None) -> Parts:
        split = super().read(tokens, ending)
        parts = Parts(split.thought)
        text = self._held + split.content
        while text:
            if self._is_in_arguments:
                end = self._arguments_end(text)
                self._add_call(parts, text[:end])
            elif start := _CALL_START.match(text):
                end = start.end()
                self._add_call(parts, "", json.loads(start["name"]))
                self._is_in_arguments = True
            else:
                break
            text = text[end:]
        self._held = text
        if ending:  # Text is left over only if the output was cut off before a call had its name.
            parts.content = text.lstrip("}], ")
        return parts

    def finish_reason(self, ending: FinishReason) -> str:
        """Whatever cut a call off, `length` is what tells a client that its arguments are incomplete."""
        is_whole = self.calls and not self._is_in_arguments and not self._held.strip("}]")
        return super().finish_reason(ending) if is_whole else "length"

    def _arguments_end(self, text: str) -> int:
        """How much of the text still belongs to the arguments."""
        for at, character in enumerate(text):
            if self._is_in_string:
                self._is_in_string = self._is_escaped or character != '"'
                self._is_escaped = not self._is_escaped and character == "\\"
                continue
            self._is_in_string = character == '"'
            self._depth += (character == "{") - (character == "}")
            if not self._depth:
                self._is_in_arguments = False
                return at + 1
        return len(text)


class ParsedCalls(ReplyReader):
    """Reads the model's own format with transformers' parser. A call that it cannot read is returned as content."""

    def __init__(self, scan: ThoughtScan, *, choice: ToolChoice, template: Json | None, prompt: str) -> None:
        """`template` is the tokenizer's response template. The end of the `prompt` may have begun the reply."""
        super().__init__(scan._replace(only_at_start=True))  # Thinking tags in a call's arguments are ordinary text.
        self._choice = choice
        self._template = template
        # The splitter takes out a thought that the prompt opened, so the parser must not wait for its closing tag.
        self._parser = self._new_parser("" if scan.is_open else prompt)
        self._special: set[str] = set()  # The labels of the special tokens that the parser is given.
        self._unsent = ""  # The parser's input since the last text or call that it gave back.
        self._blank = ""  # Whitespace is held back, and is dropped if only calls follow it.
        self._is_in_a_call = self._has_sent = False

    def read(self, tokens: Sequence[Token], ending: FinishReason | None = None) -> Parts:
        thought, answer = self._splitter.split(map(self._spelled, tokens), is_last=bool(ending))
        parts = Parts(thought and self._visible(thought))
        # A failure loses all the events of one `feed`, so the parser gets a few words or one other symbol at a time.
        for piece in re.findall("|".join([*map(re.escape, self._special), r"[\w ]+|."]), answer, re.DOTALL):
            self._unsent += piece
            self._feed(piece, parts)
        if ending and self._is_in_a_call and ending != "eos":
            self._give_up(parts, "was cut off")
        elif ending:
            self._feed(None, parts)
            if not self._has_sent:  # A template may discard text that is in none of its fields.
                self._add_content(parts, self._unsent)
            parts.content += "" if self.calls else self._blank
        return parts

    def _spelled(self, token: Token) -> tuple[str, str]:
        """The token's text and label. A special token has no text, so its label is used if the parser may need it."""
        is_special = not token.text and token.label and "\ufffd" not in token.label
        if is_special and (self._template or token.label in CALL_TAGS):
            self._special.add(token.label)
            return token.label, token.label
        return token.text, token.label

    def _visible(self, text: str) -> str:
        for label in self._special:
            text = text.replace(label, "")
        return text

    def _new_parser(self, prompt: str) -> Any:
        return _response_parser(self._template or _COMMON_TEMPLATE, prompt, list(self._choice.allowed.values()))

    def _feed(self, piece: str | None, parts: Parts) -> None:
        """A `piece` of None ends the output."""
        try:
            for event in self._parser.finalize()[1] if piece is None else self._parser.feed(piece):
                self._handle(event, parts)
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            # The parser also reads the tools' schemas, which may be malformed.
            self._give_up(parts, f"could not be read ({first_line(error).rstrip('.')})")

    def _handle(self, event: Json, parts: Parts) -> None:
        if not event["field"].startswith("tool_calls"):
            if text := event.get("text"):
                self._unsent = self._unsent.partition(text)[2]
                if event["field"] in _THOUGHT_FIELDS:
                    parts.thought = (parts.thought or "") + self._visible(text)
                    self._has_sent = True
                else:
                    self._add_content(parts, self._visible(text))
            return
        self._is_in_a_call = event["type"] != "region_close"
        if self._is_in_a_call:
            return
        if event["field"] == "tool_calls_in_markup" and not _WHOLE_MARKUP.match(self._unsent.lstrip()):
            raise ValueError("its markup is not one whole function with parameters")
        calls = list(_calls_in(event["value"]))
        if not self._choice.is_parallel and len(self.calls) + len(calls) > 1:
            self._give_up(parts, "is one too many, since parallel_tool_calls is false")
            return
        for name, arguments in calls:
            self._add_call(parts, arguments, name)
            if name not in self._choice.allowed:
                self.notes.append(f"the model called {name!r:.60}, which is not among the tools that it may call")
        self._unsent = ""
        self._has_sent = True

    def _add_content(self, parts: Parts, text: str) -> None:
        self._blank += text
        if text.strip():
            shown = self._blank.rstrip()
            parts.content += shown
            self._blank = self._blank[len(shown) :]
            self._has_sent = True

    def _give_up(self, parts: Parts, problem: str) -> None:
        """Return the current call as content, and read on after it."""
        self.notes.append(f"a tool call {problem}, so its text is in content")
        self._add_content(parts, self._unsent)
        self._unsent = ""
        self._is_in_a_call = False
        self._parser = self._new_parser("")


def check_response_template(chat: ChatFormat) -> None:
    """Set aside a response template that the installed transformers cannot read, such as one of a later version."""
    try:
        if chat.response_template is not None:
            _response_parser(chat.response_template, "", [])
    except (ValueError, TypeError) as error:
        log.warning("the tokenizer's response_template is not used, since it is invalid: %s", first_line(error))
        chat.response_template = None


def _response_parser(template: Json, prompt: str, tools: list[Json]) -> Any:
    """The parser converts arguments that were written as text to the types in the `tools`."""
    from transformers.utils.chat_parsing import ResponseParser  # This takes half a second, but imports no torch.

    return ResponseParser(template, prompt, tools=tools)


def _calls_in(value: object) -> Iterator[tuple[str, str]]:
    """The name and the arguments, as JSON text, of each call in a parsed value."""
    match value:
        case [_, *_]:
            for item in value:
                yield from _calls_in(item)
        case {"function": function}:
            yield from _calls_in(function)
        case {"name": str(name), **rest} if name and (not rest or rest.keys() & {"arguments", "parameters"}):
            arguments = rest.get("arguments", rest.get("parameters")) or {}
            arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
            if not isinstance(arguments, dict):
                raise ValueError("its arguments are not an object")
            yield name, json.dumps(arguments, ensure_ascii=False, allow_nan=False)
        case _:
            raise ValueError("it needs a name and arguments")
