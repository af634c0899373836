"""Ollama's own routes. Its OpenAI-compatible ones ignore top-k, min-p and the repetition penalty, and raw prompts."""

import json
import re
from collections.abc import Iterator, Mapping
from itertools import accumulate
from typing import Any

from decodecli.errors import InputError, ModelError
from decodecli.models.chat import joined_text
from decodecli.profiles.dialects.chat import as_function_tools
from decodecli.profiles.dialects.conversion import Loss
from decodecli.profiles.dialects.ollama import THINKING_VARIABLES, think_field
from decodecli.remote.api import Api, Count, Extra, Json, Listed, Query, Rendered, Reply, Shape, parse
from decodecli.remote.client import invalid_reply
from decodecli.remote.openai import OpenAI

_NANOSECONDS = 1e9


class _Details(Shape):
    quantization_level: str | None = None


class _Model(Shape):
    """The reply of `/api/show`."""

    modelfile: str = ""
    parameters: str = ""
    template: str = ""
    system: str = ""
    messages: list[Json] | None = None
    capabilities: list[str] | None = None
    details: _Details | None = None
    remote_host: str = ""


class _Message(Shape):
    content: str = ""
    thinking: str = ""
    tool_calls: list[Json] | None = None


class _Completion(Shape):
    message: _Message | None = None
    response: str = ""
    thinking: str = ""
    done_reason: str | None = None
    logprobs: Extra[list[Listed]] = None
    prompt_eval_count: Count = None
    eval_count: Count = None
    prompt_eval_duration: Count = None
    eval_duration: Count = None


class Ollama(Api):
    engine = "ollama"
    title = "Ollama"

    async def inspect(self, card: Mapping[str, Any]) -> None:
        root = self.client.address.root
        shown = await self.client.optional(f"{root}/api/show", {"model": self.model})
        if not shown:
            cause = f"{root}/api/show does not describe the model {self.model}"
            raise ModelError(cause, "if only /v1 can be reached, use the engine openai")
        model = parse(_Model, shown)
        self.version = (await self.client.optional(f"{root}/api/version")).get("version")
        self.quantization = model.details.quantization_level if model.details else None
        self._capabilities = model.capabilities
        self._stops = _stops_in(model.parameters)
        self._sets_typical_p = bool(re.search(r"^typical_p ", model.parameters, re.MULTILINE))
        # The Modelfile names the weights and any adapter by their digests. Its parameters come in no fixed order.
        digests = re.findall(r"sha256-\w+", model.modelfile)
        self.identity = [digests, model.template, model.system, model.messages, self._stops]
        has_renderer = re.search(r"^RENDERER ", model.modelfile, re.MULTILINE)
        self.has_chat_template = bool(has_renderer or not re.fullmatch(r"(\{\{ ?\.Prompt ?\}\})?", model.template))
        if model.system or model.messages:
            self.notes.append(f"Ollama starts each chat with the SYSTEM or MESSAGE text of {self.model}'s Modelfile")
        if model.remote_host:
            self.notes.append(f"prompts are leaving this machine: Ollama runs {self.model} at {model.remote_host:.100}")

    def losses(self, query: Query, fields: Mapping[str, Any]) -> Iterator[Loss]:
        def lacks(capability: str) -> bool:
            return self._capabilities is not None and capability not in self._capabilities

        if query.is_chat and query.prefix:
            yield Loss("prefix", "some of Ollama's templates start a new turn after it; it works with chat: false")
        if query.tools and lacks("tools"):
            yield Loss("tools", "Ollama's template for this model has no tools")
        variables = query.chat_template_kwargs or {}
        if unknown := variables.keys() - THINKING_VARIABLES:
            yield Loss("chat_template_kwargs", f"Ollama's templates do not take {min(unknown)}")
        elif think_field(variables) and lacks("thinking"):
            yield Loss("chat_template_kwargs", "Ollama says that this model does not think")

    async def render(self, query: Query) -> Rendered:
        if not query.is_chat:
            return Rendered()
        # A release that does not know the last field generates instead, so it is held to one token.
        body = self._body(query, {"options": {"num_predict": 1}}) | {"_debug_render_only": True}
        match await self.client.optional(self._url(query), body):
            case {"_debug_info": {"rendered_template": str(text)}}:
                return Rendered(text)
        return Rendered()

    async def complete(
        self, query: Query, fields: Mapping[str, Any], alternatives: int | None, *, retries: bool = True
    ) -> Reply:
        body = self._body(query, fields)
        if alternatives is not None:
            body |= {"logprobs": True, "top_logprobs": alternatives}
        completion = parse(_Completion, await self.client.send(self._url(query), body, retries=retries))
        if completion.done_reason not in ("stop", "length"):
            raise invalid_reply(f"was not finished: its done_reason is {completion.done_reason!r:.40}")
        message = completion.message or _Message(content=completion.response, thinking=completion.thinking)
        has_stops = fields.get("options", {}).get("stop")
        prefill, decode = completion.prompt_eval_duration, completion.eval_duration
        return Reply(
            text=message.content,
            thought=message.thinking or None,
            finish_reason="length" if completion.done_reason == "length" else "stop" if has_stops else "eos",
            tokens=_with_true_bytes(completion.logprobs or [], message.content),
            tool_calls=message.tool_calls or None,
            prompt_tokens=completion.prompt_eval_count,
            completion_tokens=completion.eval_count,
            prefill_seconds=None if prefill is None else prefill / _NANOSECONDS,
            decode_seconds=None if decode is None else decode / _NANOSECONDS,
        )

    def _url(self, query: Query) -> str:
        return f"{self.client.address.root}/api/{'chat' if query.is_chat else 'generate'}"

    def _body(self, query: Query, fields: Mapping[str, Any]) -> Json:
        # By default, Ollama silently cuts a long prompt, and drops the oldest tokens when the window is full.
        body: Json = {"model": self.model, "stream": False, "truncate": False, "shift": False, **fields}
        options = body["options"] = dict(body.get("options", {}))
        if self._sets_typical_p and "top_p" in options:  # The translator turns off every other filter.
            options.setdefault("typical_p", 1.0)
        if "stop" in options and query.is_chat:
            # A request's stops replace the Modelfile's, which Ollama's templates need in order to end a turn.
            options["stop"] = list(dict.fromkeys([*options["stop"], *self._stops]))
        if query.messages is None:
            if not isinstance(query.raw, str):
                raise InputError("Ollama takes no token ids as a prompt", "give text")
            return body | {"prompt": query.raw + query.prefix, "raw": True}
        body["messages"] = list(map(_as_ollama_message, query.messages))
        if query.tools:
            body["tools"] = as_function_tools(query.tools)
        if (think := think_field(query.chat_template_kwargs or {})) is not None:
            body["think"] = think
        return body


class OllamaAsOpenAI(OpenAI):
    """Ollama's `/v1` routes, which many applications use. Their defaults differ from those of its own routes."""

    engine = "ollama"
    title = "Ollama's /v1 route"

    def __init__(self, own: Ollama) -> None:
        super().__init__(own.client, own.model)
        self.has_chat_template = own.has_chat_template
        self._own = own

    async def render(self, query: Query) -> Rendered:
        return await self._own.render(query)


def _with_true_bytes(tokens: list[Listed], text: str) -> list[Listed]:
    """Ollama lists each byte of a part of a character as U+FFFD. The text shows which bytes they were."""
    sizes = [len(token.token.replace("\ufffd", "?").encode(errors="replace")) for token in tokens]
    data = text.encode(errors="replace")
    pieces = [data[end - size : end] for size, end in zip(sizes, accumulate(sizes), strict=True)]
    return [
        token.model_copy(update={"bytes": list(piece)}) if "\ufffd" in token.token and not piece.isascii() else token
        for token, piece in zip(tokens, pieces, strict=True)
    ]


def _stops_in(parameters: str) -> list[str]:
    """`/api/show` lists a parameter on each line, with text in double quotes and escaped."""
    stops = []
    for quoted in re.findall(r'^stop\s+(".*")$', parameters, re.MULTILINE):
        try:
            stops.append(json.loads(quoted, strict=False))
        except ValueError:
            raise ModelError(f"cannot read the model's stop string {quoted:.60}") from None
    return stops


def _as_ollama_message(message: Json) -> Json:
    """Ollama takes a message's content only as text, and has its own name for the reasoning."""
    thought = message.get("reasoning_content") or message.get("reasoning")
    role = "system" if message["role"] == "developer" else message["role"]
    return message | {"role": role, "content": joined_text(message)} | ({"thinking": thought} if thought else {})
