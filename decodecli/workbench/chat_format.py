"""What a model's chat format can express, for a program that has to fit tools and tool calls to it."""

from collections.abc import Mapping, Sequence
from typing import Any

from decodecli.errors import DecodeError
from decodecli.models.chat import Rendered
from decodecli.prompts.messages import Message
from decodecli.workbench.workbench import Workbench


class ChatFormat:
    """Answers questions about a local model's chat template. It never runs the model, so any thread may use it."""

    def __init__(self, bench: Workbench) -> None:
        bench._require_local("chat format")
        self._template = template = bench._model.tokenizer.chat_template
        self.has_template = template is not None
        # The tokenizer's description of its own replies, for transformers' `ResponseParser`.
        self.response_template: dict[str, Any] | None = template.response_template if template else None

    def mentions(self, text: str) -> bool:
        """Whether the template's source holds this text, such as a tag."""
        return self._template is not None and text in self._template.source

    def shows_tools(self, tools: Sequence[Mapping[str, Any]], variables: Mapping[str, Any]) -> bool:
        """Whether the template puts all of these tools into a prompt. `variables` are its `chat_template_kwargs`."""
        rendered = self._render([{"role": "user", "content": "a"}], {**variables, "tools": list(tools)})
        return rendered is not None and not any(piece.field == "tools" for piece in rendered.left_out)

    def shows_calls(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> bool:
        """Whether the template accepts these messages, and puts all their tool calls and results into the prompt."""
        rendered = self._render(messages, variables)
        return rendered is not None and not any(
            piece.field == "tool_calls" or piece.role == "tool" for piece in rendered.left_out
        )

    def prompt(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> str:
        """The text that the template makes of these messages. It is empty if the template refuses them."""
        rendered = self._render(messages, variables)
        return rendered.text if rendered else ""

    def _render(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> Rendered | None:
        if self._template is None:
            return None
        known = [one | {"role": "system"} if one["role"] == "developer" else one for one in messages]
        try:
            return self._template.render_checked(known, variables)
        except DecodeError:
            return None
