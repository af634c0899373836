"""Classifier-free guidance (Sanchez et al., 2023), context-aware decoding and contrastive decoding, as one rule."""

import math
from collections.abc import Iterator
from typing import ClassVar

import numpy as np
from pydantic import Field

from decodecli.decoding.detokenize import label
from decodecli.models.arrays import resized
from decodecli.models.runners.stand_in import StandInRunner
from decodecli.plugin import Branch, Column, Context, Method, Options

_LEAST_LOGPROB = -1e4  # This replaces -inf under the other context, which would make the result NaN.


class Guidance(Method):
    key = "guidance_scale"
    order = -10
    replaceable = True
    runs_first = True
    record_columns: ClassVar = {
        "other_logprob": Column("other", "logprob under the other context"),
    }

    guidance_scale: float = Field(
        1.0, ge=-1e3, le=1e3, description="Above 1, steers away from `negative_prompt` or `amateur_model`; 1 is off."
    )
    negative_prompt: str | None = Field(
        None,
        description="The prompt to steer away from. If it is unset, `amateur_model` gets the real prompt. Without "
        "that model, only the prompt's last token is used.",
        json_schema_extra={"per_prompt": True},
    )
    amateur_model: str | None = Field(
        None,
        min_length=1,
        description="The model to steer away from. It needs the same vocabulary, apart from added tokens.",
        json_schema_extra={"model": True},
    )
    plausibility: float = Field(
        0.0, ge=0, le=1, description="Before guidance, removes tokens less likely than this times the top token."
    )

    @property
    def active(self) -> bool:
        return self.guidance_scale != 1 or self.plausibility > 0

    @property
    def contexts(self) -> list[Context]:
        if self.guidance_scale == 1:
            return []
        unconditional = self.negative_prompt is None and self.amateur_model is None
        return [Context(self.negative_prompt, self.amateur_model, unconditional, "negative_prompt", "amateur_model")]

    def apply(self, options: Options, branch: Branch) -> Options:
        options = options.normalised()
        if self.plausibility:
            options = options.at_least(options.moments.peak + math.log(self.plausibility))
        if not self.contexts:
            return options
        other = branch.options_in(*self.contexts)
        if amateur := self._smaller_amateur(branch):
            other = _with_added_tokens(other, Options.of(branch.prediction.logits), amateur.lacked)
        options = options.present()
        base = np.maximum(resized(other.logprobs(), branch.job.rules.vocabulary.size)[options.ids], _LEAST_LOGPROB)
        return options.with_values(base + self.guidance_scale * (options.values - base), other_logprob=other.logprob)

    def notes(self, output: Branch) -> Iterator[str]:
        if not (amateur := self._smaller_amateur(output)):
            return
        yield f"amateur_model lacks {len(amateur.lacked):,} of the model's tokens, so guidance does not steer those"
        [prefill] = (output.job.rules.contexts[context] for context in self.contexts)
        if not set(amateur.lacked).isdisjoint((*prefill.root.source, *prefill.tokens, *output.tokens()[:-1])):
            stand_in = label(output.tokenizer, amateur.stand_in)
            yield f"amateur_model was fed {stand_in!r} in place of each token that it lacks"

    def _smaller_amateur(self, branch: Branch) -> StandInRunner | None:
        """The amateur model's runner, if that model lacks some of the main model's tokens."""
        runners = (branch.job.rules.contexts[context].root.runner for context in self.contexts)
        return next((runner for runner in runners if isinstance(runner, StandInRunner)), None)


def _with_added_tokens(other: Options, own: Options, added: tuple[int, ...]) -> Options:
    """Give the tokens that the amateur lacks the main model's own probabilities, and scale the rest to make room.

    With a probability of zero, those tokens would win every step.
    """
    shared = own.remove(added).log_total - own.log_total
    logprobs = resized(other.remove(added).logprobs(), len(own.ids)) + shared
    logprobs[list(added)] = own.logprobs()[list(added)]
    return Options.dense(logprobs)
