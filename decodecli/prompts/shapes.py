"""Well-known kinds of record, each as the `--field` options that would read it."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from decodecli.files.values import unpacked
from decodecli.prompts.messages import is_chat
from decodecli.prompts.paths import MISSING, look_up


class Shape(NamedTuple):
    name: str
    body: str  # the field that `source` serves as
    source: str  # a record has this shape if it has this path
    optional: Mapping[str, str] = {}  # further paths, and the field that each serves as; the first one found wins
    remark: str = ""

    def matches(self, record: Mapping[str, Any]) -> bool:
        value = look_up(record, self.source)
        return is_chat(unpacked(value)) if self.body == "messages" else isinstance(value, str)

    def sources(self, record: Mapping[str, Any]) -> dict[str, str]:
        found = {self.body: self.source}
        for path, name in self.optional.items():
            if look_up(record, path) is not MISSING:
                found.setdefault(name, path)
        return found


_REQUEST = {"custom_id": "id", "body.tools": "tools", "body.chat_template_kwargs": "chat_template_kwargs"}
_OWN_SETTINGS = "the requests' models and settings are not applied"
ANSWERS = dict.fromkeys(("answer", "answers.text", "answers", "references", "completion"), "reference")
_FIRST_TURN = {"question_id": "id", "reference[0]": "reference"}

SHAPES = (
    Shape("OpenAI batch requests", "messages", "body.messages", _REQUEST, _OWN_SETTINGS),
    Shape("OpenAI batch requests", "prompt", "body.prompt", _REQUEST, _OWN_SETTINGS),
    Shape("ShareGPT chats", "messages", "conversations"),
    Shape("chats", "messages", "conversation"),
    Shape("chats", "messages", "turns"),
    Shape("chats", "messages", "prompt"),
    Shape("lists of turns", "prompt", "turns[0]", _FIRST_TURN, "only the first turn is asked"),
    Shape("questions", "prompt", "question", ANSWERS),
    Shape("problems", "prompt", "problem", ANSWERS),
)
