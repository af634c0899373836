"""Classifier-free guidance (Sanchez et al., 2023), context-aware decoding and contrastive decoding, as one rule."""

import math
from typing import ClassVar

import numpy as np
from pydantic import Field

from decodecli.decoding.branch import Branch
from decodecli.decoding.keys import Column
from decodecli.decoding.method import Context, Method
from decodecli.decoding.options import Options
from decodecli.models.arrays import resized

_LEAST_LOGPROB = -1e4  # It stands in for -inf under the other context, which would give NaN.


class Guidance(Method):
    key = "guidance_scale"
    order = -10
    predicts = True
    record_columns: ClassVar = {
        "other_logprob": Column("other", "logprob under the other context"),
    }

    guidance_scale: float = Field(
        1.0, ge=-1e3, le=1e3, description="Above 1 moves the prediction away from the other context's; 1 is off."
    )
    negative_prompt: str | None = Field(
        None, description="The other context's prompt. Unset, it is the prompt for an amateur, else its last token."
    )
    amateur_model: str | None = Field(
        None,
        min_length=1,
        description="The model that reads the other context; it needs the same vocabulary.",
        json_schema_extra={"model": True},
    )
    plausibility: float = Field(
        0.0, ge=0, le=1, description="Guidance keeps tokens at least this times as likely as the likeliest; 0 is off."
    )

    @property
    def active(self) -> bool:
        return self.guidance_scale != 1 or self.plausibility > 0

    @property
    def context(self) -> Context | None:
        if self.guidance_scale == 1:
            return None
        has_nothing_else = self.negative_prompt is None and self.amateur_model is None
        return Context("amateur_model", self.amateur_model, self.negative_prompt, last_token_only=has_nothing_else)

    def apply(self, options: Options, branch: Branch) -> Options:
        options = options.normalised()
        if self.plausibility:
            options = options.at_least(options.moments.peak + math.log(self.plausibility))
        if self.context is None:
            return options
        other = Options.of(branch.predictions[1].logits)
        if not math.isfinite(other.moments.peak):
            branch.job.fail(branch, "the model gave NaN or infinite logits under the other context")
        options = options.present()
        base = np.maximum(resized(other.logprobs(), branch.job.rules.vocabulary.size)[options.ids], _LEAST_LOGPROB)
        return options.with_values(base + self.guidance_scale * (options.values - base), other_logprob=other.logprob)
