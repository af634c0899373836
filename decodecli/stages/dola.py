"""Chuang et al. (2023), "DoLa: Decoding by Contrasting Layers", as transformers 4.55.4 has it."""

import math
from typing import Annotated, ClassVar, Literal

import numpy as np
from pydantic import Field, NonNegativeInt

from decodecli.errors import DecodeError
from decodecli.models.arrays import Floats
from decodecli.models.runners.contract import ModelShape
from decodecli.plugin import Branch, Column, Method, Options

_PLAUSIBILITY = 0.1  # Tokens below this share of the top token's probability are removed.
_WIDEST_RANGE = 20  # The most layers that `low` or `high` spans.


class Dola(Method):
    key = "dola_layers"
    order = -20
    replaceable = True
    runs_first = True
    record_columns: ClassVar = {
        "dola_layer": Column("layer", "the layer that was contrasted with the last"),
    }

    dola_layers: Literal["low", "high"] | Annotated[list[NonNegativeInt], Field(min_length=1)] | None = Field(
        None,
        description="DoLa: contrasts the last layer with whichever of these differs most from it. Layer 0 is the "
        "embeddings, and low and high mean the lower and upper half.",
    )

    def exit_layers(self, shape: ModelShape) -> frozenset[int]:
        count = shape.layers
        if shape.encoder_decoder:
            raise DecodeError("dola_layers is for causal models, and this is an encoder-decoder", "remove it")
        if isinstance(self.dola_layers, list):
            if max(self.dola_layers) >= count:
                raise DecodeError(
                    f"dola_layers has {max(self.dola_layers)}, but this model's earlier layers are 0 to {count - 1}"
                )
            return frozenset(self.dola_layers)
        if self.dola_layers == "high":
            return frozenset(range(max(count // 2, count - _WIDEST_RANGE), count, 2))
        # With tied embeddings, the LM head would turn the earliest hidden states back into the input token.
        first = min(2, count - 1) if shape.tied else 0
        return frozenset(range(first, min(count // 2, _WIDEST_RANGE), 2) or [first])

    def apply(self, options: Options, branch: Branch) -> Options:
        logits = branch.prediction.logits
        layers = sorted(self.exit_layers(branch.job.rules.runner.shape))
        early = [Options.dense(logits.exits[layer]) for layer in layers]
        if not all(math.isfinite(one.moments.peak) for one in early):
            branch.job.fail(branch, "the model gave NaN hidden states", kind="model")
        final = Options.of(logits).logprobs()  # [vocabulary]
        candidates = [one.logprobs() for one in early]
        most_different = 0 if len(layers) == 1 else int(np.argmax(_divergences(final, np.stack(candidates))))
        plausible = options.normalised().at_least(-options.moments.log_sum + math.log(_PLAUSIBILITY))
        contrast = plausible.values - candidates[most_different][plausible.ids]
        return plausible.with_values(contrast, dola_layer=layers[most_different])


def _divergences(final: Floats, early: Floats) -> Floats:
    """KL(M ‖ p) + KL(M ‖ q) for each row q of `early` [layers, vocabulary], where M is their mean."""
    final = np.maximum(final, -1e4)
    mean = (np.exp(final) + np.exp(early)) / 2
    log_mean = np.log(np.maximum(mean, np.finfo(np.float32).tiny))
    divergences: Floats = (mean * (2 * log_mean - final - early)).sum(axis=1, dtype=np.float64)
    return divergences
