"""What a model or a server does with text before any weight is used: its chat template and its tokenizer."""

import json
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

from decodecli.decoding.detokenize import spelled_out
from decodecli.errors import DecodeError
from decodecli.models.model import Model
from decodecli.models.shared_tokens import Spellings
from decodecli.models.tokenizer import Tokenizer
from decodecli.profiles.common import Common
from decodecli.prompts.messages import Message
from decodecli.prompts.prompt import Prompt, to_prompt
from decodecli.records.identity import model_label
from decodecli.records.output import Output
from decodecli.workbench.chat import render_chat
from decodecli.workbench.workbench import Workbench

Kind = Literal["folder", "gguf", "llama.cpp", "vllm", "ollama", "openai"]  # The last four are servers.


class Input(NamedTuple):
    """A prompt as the model gets it. A part is None if a server does not report it."""

    text: str | None = None
    ids: list[int] | None = None
    length: int | None = None
    refusal: str | None = None  # Why there is no prompt.


@dataclass(frozen=True)
class LocalFrontEnd:
    """It holds no weights, so it stays usable after its model has been unloaded."""

    name: str
    kind: Kind
    tokenizer: Tokenizer
    spellings: Spellings
    bos: int | None
    eos_ids: tuple[int, ...]
    turn_ends: tuple[int, ...]  # The tokens at which decode also ends a chat, although the config does not list them.
    end_of_turn: int | None  # The token with which the chat template ends an answer.
    tokenizes_freely = True  # Whether tokenizing is cheap enough to try the whole vocabulary.

    @staticmethod
    def of(model: Model) -> "LocalFrontEnd":
        kind: Kind = "folder" if model.adds_turn_ends else "gguf"
        ends = model.vocabulary.eos_ids, model.turn_ends, model.end_of_turn
        return LocalFrontEnd(model_label(model.runtime), kind, model.tokenizer, model.spellings, model.bos, *ends)

    @property
    def has_template(self) -> bool:
        return self.tokenizer.chat_template is not None

    def spell(self, token: int) -> str:
        spelling = self.spellings[token] if 0 <= token < len(self.spellings) else None
        return f"<id {token}>" if spelling is None else spelling

    def chat(self, prompt: Prompt, common: Common) -> Input:
        if self.tokenizer.chat_template is None:
            return Input(refusal="it has no chat template")
        try:
            text = render_chat(self.tokenizer.chat_template, prompt, common).text
        except DecodeError as error:
            return Input(refusal=error.cause)
        return self.plain(text, adds_special=False)

    def plain(self, text: str, *, adds_special: bool = True) -> Input:
        """`adds_special` adds the tokens that go around a plain prompt, such as BOS."""
        try:
            ids = self.tokenizer.encode_prompt(text) if adds_special else self.tokenizer.encode(text)
        except DecodeError as error:
            return Input(text, refusal=error.cause)
        return Input(text, ids, len(ids))


class ServerFrontEnd:
    """A server shows its prompt in the record of a request for one token, as far as its engine reports it."""

    def __init__(self, bench: Workbench, reference: LocalFrontEnd) -> None:
        assert bench._server is not None
        self.bench = bench
        self.api = bench._server.api
        self.kind: Kind = self.api.engine
        self._reference = reference
        self.tokenizes_freely = self._tokenize("a", adds_special=False) is not None

    @property
    def has_template(self) -> bool:
        return self.api.has_chat_template

    def spell(self, token: int) -> str:
        return self._reference.spell(token)  # A server does not list its vocabulary.

    def chat(self, prompt: Prompt, common: Common) -> Input:
        if prompt.messages and self.kind != "ollama":
            prompt = replace(prompt, messages=list(map(_with_arguments_as_text, prompt.messages)))
        keys = common.model_dump(include={"system", "tools", "chat_template_kwargs"})
        found = self._input(prompt, chat=True, **keys)
        if found.text is None and found.ids and max(found.ids) < len(self._reference.spellings):
            return found._replace(text=spelled_out(self._reference.tokenizer, tuple(found.ids)))
        return found

    def plain(self, text: str, *, adds_special: bool = True) -> Input:
        if (ids := self._tokenize(text, adds_special=adds_special)) is not None:
            return Input(text, ids, len(ids))
        return self._input(to_prompt(text, 1), chat=False)._replace(text=text)

    def ask(self, prompt: Prompt, **keys: Any) -> Output:
        [output] = self.bench.generate([prompt], "greedy", alternatives=0, **keys)
        return output

    def _input(self, prompt: Prompt, **keys: Any) -> Input:
        output = self.ask(prompt, max_new_tokens=1, **keys)
        if output.error or output.runtime.get("left_out"):
            return Input(refusal=output.failure.cause if output.failure else "the server cannot take all of it")
        length = len(output.prompt_ids) if output.prompt_ids else output.extra["usage"]["prompt_tokens"]
        return Input(output.extra.get("rendered_prompt"), output.prompt_ids, length)

    def _tokenize(self, text: str, *, adds_special: bool) -> list[int] | None:
        from decodecli.remote import client  # Other commands should not wait for asyncio to be imported.
        from decodecli.remote.openai import LlamaCpp

        return client.run(self.api.tokenize(text, add_special=adds_special)) if isinstance(self.api, LlamaCpp) else None


FrontEnd = LocalFrontEnd | ServerFrontEnd


def _with_arguments_as_text(message: Message) -> Message:
    """Chat templates take a tool call's arguments as an object, and OpenAI's API as JSON text."""

    def converted(call: Any) -> Any:
        match call:
            case {"function": {"arguments": dict(arguments)} as function}:
                return call | {"function": {**function, "arguments": json.dumps(arguments, ensure_ascii=False)}}
        return call

    calls = message.get("tool_calls")
    return message | {"tool_calls": list(map(converted, calls))} if isinstance(calls, list) else message
