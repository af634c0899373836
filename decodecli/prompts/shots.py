"""The solved examples of a few-shot prompt, laid out as turns of a chat or as text."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import NamedTuple

from decodecli.errors import InputError
from decodecli.prompts.messages import INSTRUCTING_ROLES, Message
from decodecli.prompts.spacing import needs_space

SEPARATOR = "\n\n"  # This follows each example in a text.


class Example(NamedTuple):
    id: str
    question: str | list[Message]
    answer: str


@dataclass(frozen=True)
class Shots:
    """A prompt keeps its examples apart from its own text, because only the model decides whether it is a chat."""

    examples: tuple[Example, ...]
    stops: tuple[str, ...]  # In a text, the output ends at these, where the model would invent a next question.

    @property
    def need_chat(self) -> bool:
        return any(not isinstance(example.question, str) for example in self.examples)

    def before_messages(self, messages: Sequence[Message]) -> list[Message]:
        """The chat with the examples as its first turns. Only the prompt's own system message is kept."""
        instructions = list(takewhile(_is_instruction, messages))
        turns: list[Message] = []
        for _, question, answer in self.examples:
            asked = [{"role": "user", "content": question}] if isinstance(question, str) else question
            turns += [message for message in asked if not _is_instruction(message)]
            turns.append({"role": "assistant", "content": answer})
        return [*instructions, *turns, *messages[len(instructions) :]]

    def before_text(self, text: str) -> str:
        solved = []
        for _, question, answer in self.examples:
            if not isinstance(question, str):
                raise InputError("the examples of --shots are chats, but the prompt is run as plain text")
            solved.append(f"{question}{' ' if needs_space(question) else ''}{answer}")
        return SEPARATOR.join([*solved, text])


def _is_instruction(message: Message) -> bool:
    return message["role"] in INSTRUCTING_ROLES
