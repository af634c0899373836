"""A profile fitted to a model, and the rules that it makes of each prompt."""

import math
from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import cached_property

from decodecli.decoding.rules import Rules
from decodecli.decoding.stage import Stage
from decodecli.decoding.text import Cursor, encode_continuation
from decodecli.engine.edges import Edge
from decodecli.engine.node import Origin
from decodecli.errors import DecodeError
from decodecli.models.model import Model
from decodecli.profiles.profile import Profile
from decodecli.workbench.encoding import Encoded, check_chat, opening, output_cursor


@dataclass(frozen=True)
class Plan:
    model: Model
    profile: Profile
    stages: list[Stage]
    alternatives: int

    @staticmethod
    def fit(model: Model, profile: Profile, alternatives: int) -> "Plan":
        """Raises `DecodeError` for settings that no prompt could run under on this model."""
        if model.check_unchanged:
            model.check_unchanged()
        vocabulary = model.vocabulary
        try:
            check_chat(model, profile.common)
            model = model.writing_in(profile.common.tgt_lang)
            profile.selection.check_installed()
            vocabulary.check("stop_token_ids", (token for ids in _stop_sequences(profile) for token in ids))
            vocabulary.check("forced_eos_token_id", filter(None, [profile.common.forced_eos_token_id]))
            for stage in profile.active_stages:
                stage.check(vocabulary)
            stages = profile.strategy.pipeline(profile.active_stages, vocabulary, model.runner.shape)
        except DecodeError as error:
            raise DecodeError(f"profile {profile.name}: {error}") from None
        return Plan(model, profile, stages, alternatives)

    def for_prompt(self, prompt: Encoded) -> "Plan":
        """More tokens may end a chat than end plain text."""
        return self._in_chat if prompt.chat and self.model.turn_ends else self

    @cached_property
    def _in_chat(self) -> "Plan":
        return Plan.fit(self.model.in_chat, self.profile, self.alternatives)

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
    ) -> Rules:
        """Whichever job reads the prompt first keeps the hidden states of `layers`, for those that come after."""
        common = self.profile.common
        context = self._context(prompt, layers, scope)
        start = len(context.tokens)
        limit = common.max_new_tokens
        if common.max_length:
            limit = min(limit, common.max_length - start)
        if limit < 1:
            raise DecodeError(f"the prompt has {start} tokens, but max_length is {common.max_length}; raise it")

        forced = self.forced_start(prompt, prefix)
        if len(forced) > limit and prompt.continued:
            raise DecodeError(
                f"the output continues the assistant's last message, which has {len(forced)} tokens, but it may have "
                f"{limit}; raise max_new_tokens, or hold the message back with --last-message reference"
            )
        if len(forced) > limit:
            raise DecodeError(
                f"the prefix has {len(forced)} tokens, but the output may have {limit}; raise max_new_tokens"
            )
        window = self.model.runner.shape.window
        return Rules(
            contexts=(context,),
            vocabulary=self.model.vocabulary,
            cursor=replace(output_cursor(self.model, prompt), skips_special=common.skip_special_tokens),
            max_new_tokens=limit,
            room=math.inf if window is None else window - start,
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

    def _context(self, prompt: Encoded, layers: frozenset[int], scope: Hashable) -> Edge:
        runner = self.model.runner
        if not runner.shape.encoder_decoder:
            return Edge(Origin(runner, (), scope), prompt.ids, layers)
        assert self.model.decoder_start is not None
        return Edge(Origin(runner, prompt.ids, scope), (self.model.decoder_start,), layers)


def _stop_sequences(profile: Profile) -> list[list[int]]:
    return [ids if isinstance(ids, list) else [ids] for ids in profile.common.stop_token_ids]
