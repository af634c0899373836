"""Classifier-free guidance (Sanchez et al., 2023), context-aware decoding and contrastive decoding, as one rule."""

import math
from typing import ClassVar

import numpy as np
from pydantic import Field

from decodecli.models.arrays import resized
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
        description="The model to steer away from. It needs the same vocabulary.",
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
        options = options.present()
        base = np.maximum(resized(other.logprobs(), branch.job.rules.vocabulary.size)[options.ids], _LEAST_LOGPROB)
        return options.with_values(base + self.guidance_scale * (options.values - base), other_logprob=other.logprob)
