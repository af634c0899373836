"""OpenAI's routes for chats and completions, and what vLLM and llama.cpp add to them."""

from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

from pydantic import Field

from decodecli.profiles.dialects.chat import as_function_tools
from decodecli.profiles.dialects.conversion import Loss
from decodecli.records.output import FinishReason
from decodecli.remote.address import Engine
from decodecli.remote.api import (
    Api,
    Candidate,
    Count,
    Extra,
    Json,
    Listed,
    Query,
    Rendered,
    Reply,
    Shape,
    parse,
)
from decodecli.remote.client import RequestError, invalid_reply

_CHATML = "<|im_start|>"
_NEVER_WRITTEN = "\uffff\uffff"  # Unicode reserves this character for a program's own use, so no text has it.


class _Logprobs(Shape):
    content: list[Listed] | None = None
    # The completions route has an older form, with one list for each field.
    tokens: list[str] | None = None
    token_logprobs: list[float | None] | None = None
    top_logprobs: list[dict[str, float | None] | None] | None = None

    def listed(self) -> list[Listed]:
        if self.content or not self.tokens or len(self.tokens) != len(self.token_logprobs or ()):
            return self.content or []
        tokens = []
        for at, (token, logprob) in enumerate(zip(self.tokens, self.token_logprobs or (), strict=True)):
            top = next(iter((self.top_logprobs or [])[at : at + 1]), None) or {}
            others = [Candidate(token=text, logprob=value) for text, value in top.items()]
            tokens.append(Listed(token=token, bytes=_escaped_bytes(token), logprob=logprob, top_logprobs=others))
        return tokens


def _escaped_bytes(token: str) -> list[int] | None:
    r"""The older form writes part of a character as in `bytes:\xe2\x80`."""
    if not token.startswith("bytes:") or "\\x" not in token:
        return None
    try:
        return list(token.removeprefix("bytes:").encode().decode("unicode_escape").encode("latin-1"))
    except UnicodeError:
        return None


class _Message(Shape):
    content: str | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None  # Newer releases of vLLM, and some gateways, use this name.
    tool_calls: list[Json] | None = None


class _Choice(Shape):
    message: _Message | None = None
    text: str | None = None
    finish_reason: str | None = None
    logprobs: Extra[_Logprobs] = None
    # vLLM adds the next three fields.
    stop_reason: str | int | None = None
    token_ids: Extra[list[int]] = None
    prompt_token_ids: Extra[list[int]] = None


class _Details(Shape):
    cached_tokens: Count = None
    reasoning_tokens: Count = None


class _Usage(Shape):
    prompt_tokens: Count = None
    completion_tokens: Count = None
    prompt_tokens_details: _Details | None = None
    completion_tokens_details: _Details | None = None


class _Timings(Shape):
    prompt_ms: float = Field(ge=0, allow_inf_nan=False)
    predicted_ms: float = Field(ge=0, allow_inf_nan=False)


class _Completion(Shape):
    choices: list[_Choice] = Field(min_length=1)
    usage: Extra[_Usage] = None
    timings: Extra[_Timings] = None  # llama.cpp adds this.
    prompt_token_ids: Extra[list[int]] = None  # vLLM adds this to a chat's reply.


class OpenAI(Api):
    engine: ClassVar[Engine] = "openai"
    title = "an OpenAI-compatible server"

    _gives_logprobs = True  # This holds until the server refuses to.

    async def inspect(self, card: Mapping[str, Any]) -> None:
        self.notes.append("OpenAI's API cannot turn off a server's own filters, such as top_k, so any of those apply")

    def losses(self, query: Query, fields: Mapping[str, Any]) -> Iterator[Loss]:
        if query.is_chat and query.prefix:
            yield Loss("prefix", "OpenAI's API does not continue the assistant's message")
        if query.chat_template_kwargs:
            yield Loss("chat_template_kwargs", "OpenAI's API has no such field")
        if not query.is_chat and "response_format" in fields:
            yield Loss("json_schema", "OpenAI's API takes a schema only in a chat")

    async def complete(
        self, query: Query, fields: Mapping[str, Any], alternatives: int | None, *, retries: bool = True
    ) -> Reply:
        body = self._body(query, fields)
        asks_logprobs = alternatives is not None and self._gives_logprobs
        if asks_logprobs:
            count = max(alternatives or 0, 1)  # llama.cpp lists no token unless it lists an alternative.
            body |= {"logprobs": True, "top_logprobs": count} if query.is_chat else {"logprobs": count}
        url = f"{self.client.address.base}/{'chat/completions' if query.is_chat else 'completions'}"
        try:
            completion = parse(_Completion, await self.client.send(url, body, retries=retries))
        except RequestError as error:
            if not asks_logprobs or error.status not in (400, 403, 422, 501) or "logprobs" not in error.cause.lower():
                raise
            self._gives_logprobs = False
            return await self.complete(query, fields, None, retries=retries)
        return self._reply(completion, query, fields)

    def _body(self, query: Query, fields: Mapping[str, Any]) -> Json:
        return {"model": self.model, **self._prompt_fields(query), "stream": False, **fields}

    def _prompt_fields(self, query: Query) -> Json:
        if query.messages is None:
            return {"prompt": query.raw + query.prefix if isinstance(query.raw, str) else query.raw}
        fields: Json = {"messages": query.messages}
        if query.prefix:
            fields["messages"] = [*query.messages, {"role": "assistant", "content": query.prefix}]
            fields |= {"continue_final_message": True, "add_generation_prompt": False}
        if query.tools:
            fields["tools"] = as_function_tools(query.tools)
        if query.chat_template_kwargs:
            fields["chat_template_kwargs"] = query.chat_template_kwargs
        return fields

    def _reply(self, completion: _Completion, query: Query, fields: Mapping[str, Any]) -> Reply:
        choice = completion.choices[0]
        if choice.message is None and choice.text is None:
            raise invalid_reply("has no text")
        message = choice.message or _Message(content=choice.text)
        usage = completion.usage or _Usage()
        tokens = choice.logprobs.listed() if choice.logprobs else []
        if choice.token_ids and len(choice.token_ids) == len(tokens):
            tokens = [one.model_copy(update={"id": own}) for one, own in zip(tokens, choice.token_ids, strict=True)]
        timings = completion.timings
        return Reply(
            text=message.content or message.refusal or "",
            thought=message.reasoning_content or message.reasoning or None,
            finish_reason=self._finish_reason(choice, tokens, fields),
            tokens=tokens,
            tool_calls=message.tool_calls or None,
            prompt_ids=completion.prompt_token_ids or choice.prompt_token_ids,
            prompt_tokens=usage.prompt_tokens,
            completion_tokens=usage.completion_tokens,
            thinking_tokens=(usage.completion_tokens_details or _Details()).reasoning_tokens,
            cached_tokens=(usage.prompt_tokens_details or _Details()).cached_tokens,
            prefill_seconds=timings.prompt_ms / 1000 if timings else None,
            decode_seconds=timings.predicted_ms / 1000 if timings else None,
        )

    def _finish_reason(self, choice: _Choice, tokens: list[Listed], fields: Mapping[str, Any]) -> FinishReason:
        if choice.finish_reason == "length":
            return "length"
        if choice.finish_reason in ("tool_calls", "eos", "eos_token", "end_turn"):
            return "eos"
        if choice.finish_reason not in ("stop", "stop_sequence"):
            raise invalid_reply(f"was not finished: its finish_reason is {choice.finish_reason!r:.40}")
        has_stops = fields.get("stop") or fields.get("stop_token_ids")
        return "stop" if has_stops and not self._ended_with_eos(choice, tokens) else "eos"

    def _ended_with_eos(self, choice: _Choice, tokens: list[Listed]) -> bool:
        """OpenAI's API says `stop` for both an EOS and a stop string. Some engines show which it was."""
        return False


class Vllm(OpenAI):
    engine = "vllm"
    title = "vLLM"

    async def inspect(self, card: Mapping[str, Any]) -> None:
        self.identity = [card.get("root")]
        self.version = (await self.client.optional(f"{self.client.address.root}/version")).get("version")

    def losses(self, query: Query, fields: Mapping[str, Any]) -> Iterator[Loss]:
        return iter(())

    def _body(self, query: Query, fields: Mapping[str, Any]) -> Json:
        # As in decode, the tools only go to the chat template, and a call stays in the text.
        return (
            {"return_token_ids": True} | ({"tool_choice": "none"} if query.tools else {}) | super()._body(query, fields)
        )

    def _ended_with_eos(self, choice: _Choice, tokens: list[Listed]) -> bool:
        return "stop_reason" in choice.model_fields_set and choice.stop_reason is None


class LlamaCpp(OpenAI):
    engine = "llama.cpp"
    title = "llama.cpp"
    max_alternatives = 1000

    _has_own_routes = False  # A gateway in front of the server may pass on only OpenAI's routes.
    _has_own_grammar = False

    async def inspect(self, card: Mapping[str, Any]) -> None:
        properties = await self.client.optional(f"{self.client.address.root}/props")
        meta = card.get("meta") if isinstance(card.get("meta"), dict) else None
        template = properties.get("chat_template")
        self.version = properties.get("build_info")
        self.identity = [template, *((meta or {}).get(name) for name in ("n_vocab", "n_params", "size"))]
        self._has_own_routes = isinstance(template, str)
        if isinstance(template, str):
            # For a model without a template the server falls back on ChatML, whose marker is then no single token.
            is_fallback = _CHATML in template and len(await self.tokenize(_CHATML, add_special=False) or ()) > 1
            self.has_chat_template = bool(template) and not is_fallback
            # A grammar from the server's own flags cannot be turned off, and only a reply's settings show it.
            match await self.client.optional(f"{self.client.address.root}/completion", {"prompt": "a", "n_predict": 0}):
                case {"generation_settings": {"grammar": str(grammar)}}:
                    self._has_own_grammar = bool(grammar)

    def losses(self, query: Query, fields: Mapping[str, Any]) -> Iterator[Loss]:
        if not query.is_chat and "thinking_budget_tokens" in fields:
            yield Loss("thinking_budget", "llama.cpp applies it only in a chat")
        if self._has_own_grammar and not fields.keys() & {"grammar", "json_schema"}:
            yield Loss("free text", "the server was started with a grammar or a schema, which no request turns off")

    async def tokenize(self, text: str, *, add_special: bool = True) -> list[int] | None:
        body = {"content": text, "add_special": add_special}
        ids = (await self.client.optional(f"{self.client.address.root}/tokenize", body)).get("tokens")
        return ids if isinstance(ids, list) and all(type(one) is int for one in ids) else None

    async def render(self, query: Query) -> Rendered:
        if not self._has_own_routes:
            return Rendered()
        fields = self._prompt_fields(query)
        if query.is_chat:
            fields = await self.client.optional(f"{self.client.address.root}/apply-template", fields)
        text = fields.get("prompt")
        return Rendered(text, await self.tokenize(text)) if isinstance(text, str) else Rendered()

    def _body(self, query: Query, fields: Mapping[str, Any]) -> Json:
        body = {"post_sampling_probs": False} | super()._body(query, fields)
        if body.get("stop") == [] and self._has_own_routes:
            body["stop"] = [_NEVER_WRITTEN]  # With an empty list, the server would use the stops of its own flags.
        return body

    def _reply(self, completion: _Completion, query: Query, fields: Mapping[str, Any]) -> Reply:
        reply = super()._reply(completion, query, fields)
        # Newer servers repeat a chat's prefix in the text, and older ones do not. Neither lists its tokens.
        listed = "".join(token.token for token in reply.tokens)
        if query.is_chat and not (listed and reply.text.startswith(listed) and listed.startswith(query.prefix)):
            reply.text = reply.text.removeprefix(query.prefix)
        return reply

    def _ended_with_eos(self, choice: _Choice, tokens: list[Listed]) -> bool:
        """The server lists an EOS with no text, and leaves out the tokens of a stop string."""
        return bool(tokens) and not tokens[-1].token
