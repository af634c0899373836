"""A profile fitted to a model, and the tasks that it makes of prompts."""

import math
from dataclasses import dataclass

from decodecli.decoding.algorithm import Stage
from decodecli.decoding.job import Task
from decodecli.decoding.text import Cursor, encode_continuation
from decodecli.engine.memory import shortage
from decodecli.errors import DecodeError
from decodecli.models.model import Model
from decodecli.profiles.profile import Profile
from decodecli.workbench.encoding import Encoded, check_chat, opening, output_cursor


@dataclass(frozen=True)
class Plan:
    model: Model
    profile: Profile
    stages: list[Stage]
    stop_sequences: list[list[int]]

    @staticmethod
    def fit(model: Model, profile: Profile) -> "Plan":
        """Raises `DecodeError` for settings that no prompt could run under on this model."""
        common, vocabulary = profile.common, model.vocabulary
        stops = [ids if isinstance(ids, list) else [ids] for ids in common.stop_token_ids]
        try:
            check_chat(model, common)
            profile.selection.check_installed()
            vocabulary.check("stop_token_ids", (token for ids in stops for token in ids))
            vocabulary.check("forced_eos_token_id", filter(None, [common.forced_eos_token_id]))
            for stage in profile.active_stages:
                stage.check(vocabulary)
            stages = profile.strategy.pipeline(profile.active_stages, vocabulary, model.runner.shape)
        except DecodeError as error:
            raise DecodeError(f"profile {profile.name}: {error}") from None
        return Plan(model, profile, stages, stops)

    def task(
        self, prompt: Encoded, prefix: str | None, seed: int, alternatives: int, given: tuple[int, ...] = ()
    ) -> Task:
        model, common, shape = self.model, self.profile.common, self.model.runner.shape
        start, source = prompt.ids, ()
        if shape.encoder_decoder:
            assert model.decoder_start is not None
            start, source = (model.decoder_start,), prompt.ids  # type: ignore[assignment]
        cursor = output_cursor(model, prompt)

        limit = min(common.max_new_tokens, common.max_length - len(start) if common.max_length else math.inf)
        if limit < 1:
            raise DecodeError(f"the prompt has {len(start)} tokens, but max_length is {common.max_length}; raise it")
        forced = opening(model, prompt, common) + self.spell(prefix or "", cursor)
        if len(forced) > limit:
            raise DecodeError(
                f"the prefix has {len(forced)} tokens, but the output may have {limit}; raise max_new_tokens"
            )
        task = Task(
            strategy=self.profile.strategy,
            stages=self.stages,
            vocabulary=model.vocabulary,
            start=start,
            source=source,
            cursor=cursor,
            max_new_tokens=int(limit),
            room=math.inf if shape.window is None else shape.window - len(start),
            min_new_tokens=self.profile.settings["min_new_tokens"],
            prefix=forced,
            forced_eos=common.forced_eos_token_id,
            stop_strings=common.stop_strings,
            stop_sequences=self.stop_sequences,
            outputs=common.num_return_sequences,
            alternatives=alternatives,
            seed=seed,
            given=given,
        )
        if problem := shortage(task, shape, model.free_bytes):
            raise DecodeError(problem)
        return task

    def spell(self, text: str, cursor: Cursor) -> tuple[int, ...]:
        """Output text as tokens of its own: none of them straddles the end of what came before."""
        if not text:
            return ()
        ids = encode_continuation(cursor.codec, text) if cursor.context else cursor.codec.encode(text)
        self.model.vocabulary.check(f"the text {text!r:.40}", ids)
        return tuple(ids)
