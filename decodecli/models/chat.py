"""Chat templates, which render messages to the same text as transformers' `apply_chat_template`."""

import json
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from functools import cached_property, lru_cache
from typing import Any, NamedTuple, NoReturn

from decodecli.errors import DecodeError, InputError, ModelError, Option, first_line
from decodecli.models.chat_markers import MarkedChat, Piece
from decodecli.prompts.messages import Message

Render = Callable[..., Any]  # Takes the messages, and the template's other variables as keywords.

REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")

# These are arguments of `apply_chat_template` itself, which never reach a template.
_NOT_VARIABLES = {
    *("messages", "conversation", "conversations", "chat_template", "continue_final_message", "tokenize"),
    *("padding", "truncation", "max_length", "return_tensors", "return_dict", "return_assistant_tokens_mask"),
    *("tokenizer_kwargs", "sanitize_control_tokens"),
}
_PROBE = "be-brief"


class Rendered(NamedTuple):
    text: str
    left_out: list[Piece]  # The messages, tool calls and tools that the text does not show.


class ChatTemplate:
    def __init__(self, source: str, render: Render) -> None:
        self.source = source
        self.run = render  # The template alone, with none of the checks below.
        self.response_template: dict[str, Any] | None = None  # How transformers parses a reply, if the tokenizer says.

    @staticmethod
    def from_source(source: str, special_tokens: Mapping[str, str]) -> "ChatTemplate":
        """Build a template that renders without transformers, whose import takes seconds."""
        defaults = {"tools": None, "documents": None, **special_tokens}

        def render(messages: list[Message], **variables: Any) -> Any:
            return _compile(source).render(defaults | variables, messages=messages)

        return ChatTemplate(source, render)

    @cached_property
    def knows_developer(self) -> bool:
        """Whether the template shows a `developer` message, and tells its role from one that it has never heard of."""

        def rendering(role: str) -> str:
            chat = [{"role": role, "content": _PROBE}, {"role": "user", "content": "a"}]
            return (self._try_render(chat, {"add_generation_prompt": True}) or "").lower()

        if "developer" not in self.source:
            return False
        own = rendering("developer")
        return _PROBE in own and own != rendering("devel0per").replace("devel0per", "developer")

    def render(self, messages: Sequence[Message], variables: Mapping[str, Any] | None = None) -> str:
        """The text ends with the opening of the assistant's turn, unless `add_generation_prompt` is false."""
        return self.render_checked(messages, variables or {}).text

    def render_checked(
        self, messages: Sequence[Message], variables: Mapping[str, Any], first_number: int = 1
    ) -> Rendered:
        """Like `render`, and also name what the text leaves out. Messages are numbered from `first_number`."""
        variables = {"add_generation_prompt": True, **variables}
        check_variables(variables)
        given = [_normalise(message) for message in messages]
        marked = MarkedChat(given, variables, first_number)

        def left_out(probe: list[Message]) -> list[Piece] | None:
            text = self._try_render(probe, marked.variables)
            return None if text is None else marked.missing_from(text)

        plain = _with_joined_text(given)
        lost = left_out(_with_joined_text(marked.messages))
        # Content stays as it was given, such as a list of parts, unless the template shows more of plain text.
        lost_as_given = None if plain == given else left_out(marked.messages)
        if lost_as_given is not None and (lost is None or len(lost_as_given) <= len(lost)):
            text = self._try_render(given, variables)
            if text and text.strip():
                return Rendered(text, lost_as_given)
        if lost != []:  # The templates of some multimodal models, such as SmolVLM's, read only lists of parts.
            lost_as_parts = left_out(_with_parts(marked.messages))
            if lost_as_parts is not None and len(lost_as_parts) < max(len(lost or ()), 1):
                return Rendered(self._render_or_refuse(_with_parts(given), variables), lost_as_parts)
        return Rendered(self._render_or_refuse(plain, variables), lost or [])

    def _render_or_refuse(self, messages: list[Message], variables: Mapping[str, Any]) -> str:
        from jinja2 import TemplateSyntaxError

        no_chat = Option("use {}", "chat", False)
        try:
            text = str(self.run(messages, **variables))
        except TemplateSyntaxError as error:
            cause = f"the model's chat template is not valid Jinja: {first_line(error)}"
            raise ModelError(cause, f"correct its line {error.lineno}", no_chat) from None
        except Exception as error:  # A template is untrusted code, and may raise anything.
            raise InputError(f"the chat template refused these messages: {first_line(error)}") from None
        if not text.strip():
            raise InputError("the chat template makes nothing of these messages", "check their roles", no_chat)
        return text

    def _try_render(self, messages: list[Message], variables: Mapping[str, Any]) -> str | None:
        try:
            return str(self.run(messages, **variables))
        except Exception:  # A template is untrusted code, and may raise anything.
            return None


def check_variables(variables: Mapping[str, Any]) -> None:
    if reserved := sorted(_NOT_VARIABLES & variables.keys()):
        key = "chat_template_kwargs"
        raise DecodeError(f"{reserved[0]} is not a variable of a chat template", "remove it", key=key).at(key)


def joined_text(message: Message) -> str:
    """A message's content as one string. As in transformers' server, parts that would touch get a space between."""
    content = message.get("content") or ""
    if isinstance(content, str):
        return content
    text = ""
    for part in content:
        if text[-1:].strip() and part["text"][:1].strip():
            text += " "
        text += part["text"]
    return text


def continued_text(messages: Sequence[Message] | None) -> str | None:
    """The last message's text, if it is an assistant message that the model should continue."""
    if not messages or messages[-1]["role"] != "assistant" or messages[-1].get("tool_calls"):
        return None
    return joined_text(messages[-1])


def _with_joined_text(messages: Sequence[Message]) -> list[Message]:
    return [message | {"content": joined_text(message)} for message in messages]


def _with_parts(messages: Sequence[Message]) -> list[Message]:
    return [message | {"content": [{"type": "text", "text": joined_text(message)}]} for message in messages]


def _normalise(message: Message) -> Message:
    """As in transformers, null fields are left out, and reasoning goes under both names that templates read."""
    message = {key: value for key, value in message.items() if value is not None}
    for key in REASONING_FIELDS:
        if key in message:
            return {"thinking": message[key], **message, "reasoning_content": message[key]}
    return message


@lru_cache(16)
def _compile(source: str) -> Any:
    """Compile a template in the same Jinja environment as transformers. It is a sandbox, as templates are untrusted."""
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    def refuse(message: str) -> NoReturn:
        raise ValueError(message)

    def to_json(value: object, ensure_ascii: bool = False, indent: int | None = None, **options: Any) -> str:
        return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)

    jinja = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
    jinja.filters["tojson"] = to_json
    jinja.globals.update(raise_exception=refuse, strftime_now=lambda form: datetime.now().strftime(form))
    return jinja.from_string(source)
