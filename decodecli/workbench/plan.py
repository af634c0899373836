"""A profile fitted to a model, and the rules that it makes of each prompt."""

import math
from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import cached_property

from decodecli.decoding.method import Context, Method
from decodecli.decoding.rules import Healed, Rules
from decodecli.decoding.stage import Stage
from decodecli.decoding.stages.token_healing import TokenHealing, can_heal
from decodecli.decoding.text import Cursor, encode_continuation
from decodecli.engine.edges import Edge
from decodecli.engine.node import Origin
from decodecli.errors import DecodeError
from decodecli.models.model import Model
from decodecli.profiles.profile import Profile
from decodecli.prompts.prompt import Prompt
from decodecli.records.identity import model_version
from decodecli.workbench.companions import Companions
from decodecli.workbench.encoding import Encoded, check_chat, encode_like, opening, output_cursor


@dataclass(frozen=True)
class Plan:
    model: Model
    profile: Profile
    stages: list[Stage]
    alternatives: int
    companions: Companions
    layers: frozenset[int]  # Those whose hidden states its stages need.
    readers: list[tuple[Context, Model]]  # Its stages' contexts, each with the model that reads it.

    @staticmethod
    def fit(model: Model, profile: Profile, alternatives: int, companions: Companions) -> "Plan":
        """Raises `DecodeError` for settings that no prompt could run under on this model."""
        if model.check_unchanged:
            model.check_unchanged()
        vocabulary = model.vocabulary
        methods = [stage for stage in profile.active_stages if isinstance(stage, Method)]
        try:
            check_chat(model, profile.common)
            model = model.writing_in(profile.common.tgt_lang)
            profile.selection.check_installed()
            vocabulary.check("stop_token_ids", (token for ids in _stop_sequences(profile) for token in ids))
            vocabulary.check("forced_eos_token_id", filter(None, [profile.common.forced_eos_token_id]))
            for stage in profile.active_stages:
                stage.check(vocabulary)
            stages = profile.strategy.pipeline(profile.active_stages, vocabulary, model.runner.shape)
            layers = frozenset[int]().union(*(method.hidden_layers(model.runner.shape) for method in methods))
            readers = []
            for context in filter(None, (method.context for method in methods)):
                reader = companions.get(context.model_key, context.model) if context.model else model
                readers.append((context, reader.writing_in(profile.common.tgt_lang)))
        except DecodeError as error:
            raise error.at(f"profile {profile.name}") from None
        if others := {one.model: model_version(reader.runtime) for one, reader in readers if one.model}:
            model = replace(model, runtime=model.runtime | {"other_models": others})
        return Plan(model, profile, stages, alternatives, companions, layers, readers)

    def for_prompt(self, prompt: Prompt, encoded: Encoded) -> "Plan":
        """More tokens may end a chat than end plain text, and a prompt may have keys of its own."""
        plan = self._in_chat if encoded.chat and self.model.turn_ends else self
        profile = self.profile.for_prompt(prompt)
        return plan if profile is self.profile else Plan.fit(plan.model, profile, self.alternatives, self.companions)

    @cached_property
    def _in_chat(self) -> "Plan":
        return Plan.fit(self.model.in_chat, self.profile, self.alternatives, self.companions)

    @property
    def heals(self) -> bool:
        return any(isinstance(stage, TokenHealing) for stage in self.stages)

    @property
    def rows(self) -> int:
        return self.profile.strategy.rows(self.profile.common.num_return_sequences)

    def rules(
        self,
        prompt: Encoded,
        prefix: str | None,
        seed: int | None,
        layers: frozenset[int] = frozenset(),
        scope: Hashable = None,
        *,
        heals_prefix: bool = True,
    ) -> Rules:
        """Whichever job reads the prompt first keeps the hidden states of `layers`, for those that come after."""
        common = self.profile.common
        context = _edge(self.model, prompt.ids, scope, layers | self.layers)
        start = len(context.tokens)
        limit = common.max_new_tokens
        if common.max_length:
            limit = min(limit, common.max_length - start)
        if limit < 1:
            raise DecodeError(f"the prompt has {start} tokens, but max_length is {common.max_length}", "raise it")

        forced = self.forced_start(prompt, prefix)
        if len(forced) > limit and prompt.continued:
            raise DecodeError(
                f"the output continues the assistant's last message, which has {len(forced)} tokens, "
                f"but it may have {limit}",
                "raise max_new_tokens, or hold the message back with --last-message reference",
            )
        if len(forced) > limit:
            raise DecodeError(
                f"the prefix has {len(forced)} tokens, but the output may have {limit}", "raise max_new_tokens"
            )
        cursor = replace(output_cursor(self.model, prompt), skips_special=common.skip_special_tokens)
        healed = []
        if prompt.taken_back is not None:
            healed.append(Healed("prompt", 0, prompt.taken_back))
            cursor = replace(cursor, owed=cursor.advance(prompt.taken_back)[0])
        if heals_prefix and self.heals and prefix and forced and can_heal(self.model.vocabulary, forced[-1]):
            healed.append(Healed("prefix", len(forced) - 1, forced[-1]))
            forced = forced[:-1]

        others = [(one.on_demand, self._other_edge(one, reader, prompt, scope)) for one, reader in self.readers]
        contexts = (context, *(edge for on_demand, edge in others if not on_demand))
        return Rules(
            contexts=contexts,
            aside=tuple(edge for on_demand, edge in others if on_demand),
            layers=self.layers,
            healed=tuple(healed),
            vocabulary=self.model.vocabulary,
            cursor=cursor,
            max_new_tokens=limit,
            room=min(map(_room_after, contexts)),
            min_new_tokens=self.profile.settings["min_new_tokens"],
            prefix=forced,
            forced_eos=common.forced_eos_token_id,
            stop_strings=common.stop_strings,
            stop_sequences=_stop_sequences(self.profile),
            on_logprobs=self.profile.strategy.on_logprobs,
            outputs=common.num_return_sequences,
            alternatives=self.alternatives,
            seed=seed or 0,
        )

    def forced_start(self, prompt: Encoded, prefix: str | None) -> tuple[int, ...]:
        return opening(self.model, prompt) + self.spell(prefix or "", prompt)

    def spell(self, text: str, prompt: Encoded, after: tuple[int, ...] = ()) -> tuple[int, ...]:
        """Output text that follows the tokens `after`, as tokens of its own: none straddles the boundary."""
        if not text:
            return ()
        codec = self.model.tokenizer
        cursor = Cursor.after(codec, output_cursor(self.model, prompt).context + after)
        ids = encode_continuation(codec, text) if cursor.context else codec.encode(text)
        self.model.vocabulary.check(f"the text {text!r:.40}", ids)
        return tuple(ids)

    def _other_edge(self, context: Context, reader: Model, prompt: Encoded, scope: Hashable) -> Edge:
        ids = (
            prompt.ids
            if context.prompt is None
            else encode_like(self.model, context.prompt, prompt, self.profile.common)
        )
        if context.last_token_only:
            ids = ids[-1:]
        shape = reader.runner.shape
        window = shape.source_window if shape.encoder_decoder else shape.window
        if window is not None and len(ids) >= window and not context.on_demand:
            raise DecodeError(
                f"the other context has {len(ids)} tokens, but the window of {reader.runtime['model']} holds {window}",
                f"shorten {('the prompt' if context.prompt is None else 'negative_prompt')}",
            )
        return _edge(reader, ids, scope)


def _edge(model: Model, ids: tuple[int, ...], scope: Hashable, layers: frozenset[int] = frozenset()) -> Edge:
    if not model.runner.shape.encoder_decoder:
        return Edge(Origin(model.runner, (), scope), ids, layers)
    assert model.decoder_start is not None
    return Edge(Origin(model.runner, ids, scope), (model.decoder_start,), layers)


def _room_after(context: Edge) -> float:
    window = context.origin.runner.shape.window
    return math.inf if window is None else window - len(context.tokens)


def _stop_sequences(profile: Profile) -> list[list[int]]:
    return [ids if isinstance(ids, list) else [ids] for ids in profile.common.stop_token_ids]
