"""Chuang et al. (2023), "DoLa: Decoding by Contrasting Layers", as transformers 4.55.4 has it."""

import math
from typing import Annotated, ClassVar, Literal

import numpy as np
from pydantic import Field, NonNegativeInt

from decodecli.decoding.branch import Branch
from decodecli.decoding.keys import Column
from decodecli.decoding.method import Method
from decodecli.decoding.options import Options
from decodecli.errors import DecodeError
from decodecli.models.arrays import Floats
from decodecli.models.runners.contract import ModelShape

_PLAUSIBILITY = 0.1
_WIDEST_RANGE = 20  # layers


class Dola(Method):
    key = "dola_layers"
    order = -20
    predicts = True
    record_columns: ClassVar = {
        "dola_layer": Column("layer", "the layer that was contrasted with the last"),
    }

    dola_layers: Literal["low", "high"] | Annotated[list[NonNegativeInt], Field(min_length=1)] | None = Field(
        None, description="Contrasts the last layer with whichever of these differs from it most. 0 is the embeddings."
    )

    def hidden_layers(self, shape: ModelShape) -> frozenset[int]:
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
        # With tied embeddings, the head would read the first states as the input token itself.
        first = min(2, count - 1) if shape.tied else 0
        return frozenset(range(first, min(count // 2, _WIDEST_RANGE), 2) or [first])

    def apply(self, options: Options, branch: Branch) -> Options:
        prediction = branch.prediction
        layers = sorted(branch.job.rules.layers)
        states = np.stack([prediction.hidden[layer][-1] for layer in layers])  # [layers, width]
        early = [Options.dense(row) for row in prediction.node.origin.runner.head(states)]
        if not all(math.isfinite(one.moments.peak) for one in early):
            branch.job.fail(branch, "the model gave NaN hidden states")
        final = Options.of(prediction.logits).logprobs()  # [vocabulary]
        candidates = [one.logprobs() for one in early]
        farthest = 0 if len(layers) == 1 else int(np.argmax(_divergences(final, np.stack(candidates))))
        plausible = options.normalised().at_least(-options.moments.log_sum + math.log(_PLAUSIBILITY))
        contrast = plausible.values - candidates[farthest][plausible.ids]
        return plausible.with_values(contrast, dola_layer=layers[farthest])


def _divergences(final: Floats, early: Floats) -> Floats:
    """KL(M ‖ p) + KL(M ‖ q) for each row q of `early` [layers, vocabulary], where M is their mean."""
    final = np.maximum(final, -1e4)
    mean = (np.exp(final) + np.exp(early)) / 2
    log_mean = np.log(np.maximum(mean, np.finfo(np.float32).tiny))
    divergences: Floats = (mean * (2 * log_mean - final - early)).sum(axis=1, dtype=np.float64)
    return divergences
