"""Two loaded models' predictions at each step of one output, for the explorer to show side by side."""

import math
from collections.abc import Generator
from dataclasses import replace
from typing import NamedTuple

from decodecli.errors import ModelError
from decodecli.jobs.kl import AddedTokens, kl
from decodecli.models.arrays import Floats, largest
from decodecli.models.shared_tokens import conflict
from decodecli.records.identity import model_label
from decodecli.records.output import Output
from decodecli.workbench.workbench import Workbench

_LISTED = 8  # Each step lists this many of each model's likeliest tokens.


class PairedToken(NamedTuple):
    id: int
    text: str
    probabilities: tuple[float, float]  # Each model's raw probability.


class PairedStep(NamedTuple):
    kl: float  # KL(first ‖ second), in nats.
    likeliest: tuple[int, int]  # The id of each model's likeliest token.
    tokens: list[PairedToken]  # The output's own token and each model's likeliest, by the larger probability.

    @property
    def disagrees(self) -> bool:
        return self.likeliest[0] != self.likeliest[1]


class ModelPair:
    def __init__(self, first: Workbench, second: Workbench) -> None:
        """Raises `DecodeError` unless the two models can be given the same token ids."""
        self.benches = first, second
        self.names = model_label(first.runtime), model_label(second.runtime)
        both = " and ".join(self.names)
        fix = "compare their outputs with decode compare, or their scores of one text with decode score"
        if conflict(first.vocabulary, second.vocabulary):
            raise ModelError(f"{both} have different tokenizers, so they cannot be compared token by token", fix)
        if first.is_encoder_decoder != second.is_encoder_decoder:
            raise ModelError(f"only one of {both} is an encoder-decoder, so they cannot take the same tokens", fix)
        self._added = AddedTokens.between(self.names[0], first.vocabulary, self.names[1], second.vocabulary)

    def steps(self, output: Output) -> Generator[PairedStep]:
        """Both models are given the output's own prompt ids and tokens. Each step is computed as it is asked for."""
        if cause := self._added.unspellable((*output.prompt_ids, *output.token_ids[:-1])):
            raise ModelError(cause)
        # The other settings do not change a raw prediction, and could need a chat template that one model lacks.
        kept = {key: output.settings.get(key) for key in ("prefix", "max_new_tokens")}
        plain = replace(output, settings={"strategy": "greedy", "chat": False, **kept})
        for token, *rows in zip(output.token_ids, *(bench.distributions(plain) for bench in self.benches), strict=True):
            yield self._step(token, *rows)

    def _step(self, own: int, first: Floats, second: Floats) -> PairedStep:
        """`first` and `second` are log-probabilities [vocabulary]."""
        heads = [largest(row, _LISTED).tolist() for row in (first, second)]
        tokens = [
            PairedToken(one, self._text(one), (_probability(first, one), _probability(second, one)))
            for one in dict.fromkeys([*heads[0], *heads[1], own])
        ]
        tokens.sort(key=lambda token: -max(token.probabilities))
        if self._added.ids:  # As in `decode score`, the KL covers only the tokens that both models have.
            first, second = self._added.without(first)[0], self._added.without(second)[0]
        return PairedStep(kl(first, second), (heads[0][0], heads[1][0]), tokens)

    def _text(self, token: int) -> str:
        owner = max(self.benches, key=lambda bench: any(bench.vocabulary[token : token + 1]))
        return owner.token_bytes(token).decode(errors="replace")


def _probability(logprobs: Floats, token: int) -> float:
    return math.exp(logprobs[token]) if token < len(logprobs) else 0.0
