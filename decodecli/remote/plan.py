"""Translates a profile and its prompts into requests, and accounts for every setting that a server cannot honour."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from decodecli.errors import DecodeError, InputError, Option
from decodecli.models.chat import continued_text
from decodecli.profiles.dialects import translate
from decodecli.profiles.dialects.conversion import Loss
from decodecli.profiles.few_shot import after_text_shots
from decodecli.profiles.profile import Profile
from decodecli.prompts.prompt import Prompt
from decodecli.remote.api import Api, Json, Query

_SEED_LIMIT = 2**31  # Every engine takes a seed below this.
_CONSTRAINT_FIELDS = ("json_schema", "grammar", "response_format", "structured_outputs", "format")
# The request fields that have to go if a query cannot be sent with the profile key.
_FIELDS_OF = {"json_schema": "response_format", "thinking_budget": "thinking_budget_tokens"}


class Request(NamedTuple):
    query: Query
    fields: Json  # The sampling settings, in the engine's own names.
    lost: list[Loss]
    notes: Sequence[str] = ()


@dataclass(frozen=True)
class Plan:
    """A profile that has been checked against a server. One plan serves every prompt of a call."""

    api: Api
    profile: Profile
    lossy: bool
    fields: Json
    lost: list[Loss]
    notes: list[str]

    @staticmethod
    def make(api: Api, profile: Profile, *, lossy: bool) -> "Plan":
        """Raises `DecodeError` for a setting that the server cannot honour, unless `lossy` allows leaving it out."""
        try:
            profile.selection.check_installed()
            conversion = translate.to_request_fields(profile, api.engine)
            plan = Plan(api, profile, lossy, conversion.result, conversion.lost, conversion.notes)
            plan.request(Prompt("", "any text"))
        except DecodeError as error:
            raise error.at(f"profile {profile.name}") from None
        return plan

    def request(self, prompt: Prompt) -> Request:
        """The request for a prompt, which may bring settings of its own. It has no seed yet."""
        prompt.check()
        query = self._query(prompt)
        of_query = [*self.api.losses(query, self.fields), *self._prefix_losses(query)]
        lost = list({loss.key: loss for loss in (*of_query, *self.lost)}.values())
        if lost and not self.lossy:
            cause = f"{self.api.title} cannot honour {', '.join(map(str, lost))}"
            raise DecodeError(
                cause, "change the profile", Option("pass {} to leave that out", "lossy", True), key=lost[0].key
            )
        keys = {loss.key for loss in of_query}
        query = replace(
            query,
            prefix="" if "prefix" in keys else query.prefix,
            tools=None if "tools" in keys else query.tools,
            chat_template_kwargs=None if "chat_template_kwargs" in keys else query.chat_template_kwargs,
        )
        dropped = {_FIELDS_OF.get(key) for key in keys}
        fields, notes = self.fields, list[str]()
        if prompt.shots and not query.is_chat:
            profile, notes = after_text_shots(self.profile, prompt.shots)
            fields = translate.to_request_fields(profile, self.api.engine).result
        return Request(query, {name: value for name, value in fields.items() if name not in dropped}, lost, notes)

    def needs_chat(self, prompt: Prompt) -> bool:
        """Whether the prompt or the profile has anything that only a chat can hold."""
        common = self.profile.common
        has_messages = prompt.messages is not None or bool(prompt.shots and prompt.shots.need_chat)
        return has_messages or bool(common.chat_keys) or any(common.chat_settings(prompt).values())

    def _query(self, prompt: Prompt) -> Query:
        common = self.profile.common
        continued = continued_text(prompt.messages)
        prefix = common.prefix_for(prompt, continued) or ""
        if prompt.token_ids is not None:
            return Query(raw=prompt.token_ids, prefix=prefix)
        needs_chat = self.needs_chat(prompt)
        if common.chat is False and needs_chat:
            raise InputError("messages and tools need a chat template, but chat is false", "give a plain prompt")
        if common.chat is False or not (needs_chat or self.api.has_chat_template):
            text = prompt.shots.before_text(prompt.text or "") if prompt.shots else prompt.text or ""
            if not (text or prefix):  # llama.cpp and Ollama would return an empty text and no error.
                raise InputError("the prompt is empty, which a server cannot continue", "give some text")
            return Query(raw=text, prefix=prefix)

        messages = prompt.messages or [{"role": "user", "content": prompt.text}]
        messages = prompt.shots.before_messages(messages) if prompt.shots else messages
        if common.system is not None:
            if messages[0]["role"] == "system":
                raise DecodeError("the messages have a system message, and system is set too", "keep one", key="system")
            messages = [{"role": "system", "content": common.system}, *messages]
        return Query(messages if continued is None else messages[:-1], prefix=prefix, **common.chat_settings(prompt))

    def _prefix_losses(self, query: Query) -> Iterator[Loss]:
        if not query.prefix:
            return
        if not isinstance(query.raw, str):
            yield Loss("prefix", "text cannot follow a prompt of token ids")
        elif self.is_constrained:
            yield Loss("prefix", "decode's constraint covers the prefix too, and a server's does not")
        elif self.profile.selection.select in ("logprob", "mean_logprob"):
            yield Loss("prefix", "a server does not score it, and select needs the whole log-probability")

    @property
    def is_constrained(self) -> bool:
        return any(self.fields.get(name) not in (None, "") for name in _CONSTRAINT_FIELDS)

    def with_seed(self, request: Request, prompt: Prompt, seed: int, sample: int) -> Request:
        """As in decode's own draws, each prompt and sample gets independent numbers, which all profiles share."""
        digest = hashlib.sha256(json.dumps([seed, prompt.token_ids or prompt.as_given, sample]).encode()).digest()
        own = {"seed": int.from_bytes(digest) % _SEED_LIMIT}
        fields = request.fields
        return request._replace(fields=fields | ({"options": fields["options"] | own} if "options" in fields else own))
