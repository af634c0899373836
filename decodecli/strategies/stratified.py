from collections.abc import Sequence
from typing import Annotated, ClassVar

import numpy as np
from pydantic import Field, NonNegativeInt

from decodecli.decoding.detokenize import single_token
from decodecli.errors import DecodeError
from decodecli.models.runners.contract import ModelShape
from decodecli.models.vocabulary import Vocabulary
from decodecli.plugin import Branch, Column, Options, Stage
from decodecli.stages.temperature import Temperature
from decodecli.strategies.sample import Sample

TokenName = NonNegativeInt | Annotated[str, Field(min_length=1)]


class Stratified(Sample):
    """Sample in two steps: first whether to take a special token, such as EOS, and if not, which other token."""

    key = "stratified"
    record_columns: ClassVar = {
        "special_before": Column("special", "the special token's probability"),
        "special_after": Column("→ after", "the same after first_temperature"),
    }

    special_token: Annotated[list[TokenName], Field(min_length=1)] | None = Field(
        None, description="The special tokens: an id, one token's text, or a list. The default is the model's EOS."
    )
    first_temperature: float = Field(
        1.0, ge=0, description="The temperature for choosing a special token or any other. Higher evens the odds."
    )
    second_temperature: float = Field(1.0, ge=0, description="The temperature among the other tokens.")

    def takes(self, stage: type[Stage]) -> bool:
        return super().takes(stage) and stage is not Temperature

    def own_stages(self) -> list[Stage]:
        return [Temperature(temperature=self.second_temperature)]

    def check(self, outputs: int, stages: Sequence[Stage]) -> None:
        if list(stages) != sorted(stages, key=lambda stage: stage.sampling):
            raise DecodeError(
                "order puts a penalty after a filter, but stratified applies penalties first", key="order"
            )

    def pipeline(self, stages: Sequence[Stage], vocabulary: Vocabulary, shape: ModelShape) -> list[Stage]:
        special = self._special_ids(vocabulary)
        return [
            *(stage for stage in stages if not stage.sampling),
            _Share(special=special, temperature=self.first_temperature),
            *(_AmongOthers(special=special, stage=stage) for stage in stages if stage.sampling),
        ]

    def _special_ids(self, vocabulary: Vocabulary) -> list[int]:
        ids = {single_token(vocabulary, "special_token", name) for name in self.special_token or vocabulary.eos_ids}
        if not ids:
            raise DecodeError("this model has no EOS token", "set special_token", key="special_token")
        return sorted(ids)


class _Share(Stage):
    """Changes the special tokens' total probability from s to sigmoid(logit(s) / temperature)."""

    key = "first_temperature"

    special: list[int]
    temperature: float

    def apply(self, options: Options, branch: Branch) -> Options:
        special, others = _split(options, self.special)
        if not special.kept or not others.kept:
            share = float(special.kept > 0)
            return options.with_values(options.values, special_before=share, special_after=share)
        logit = special.log_total - others.log_total
        tempered = np.inf if logit > 0 else -np.inf
        if self.temperature:
            tempered = logit / self.temperature
        values = others.logprobs() + _log_sigmoid(-tempered)
        values[options.positions(special.ids)] = special.logprobs() + _log_sigmoid(tempered)
        before, after = np.exp([_log_sigmoid(logit), _log_sigmoid(tempered)]).tolist()
        return options.with_values(values, special_before=before, special_after=after)


class _AmongOthers(Stage):
    """Runs a filter on the other tokens alone, and rescales the result to the total probability that they had."""

    special: list[int]
    stage: Stage

    @property
    def name(self) -> str:
        return "second_temperature" if isinstance(self.stage, Temperature) else self.stage.name

    @property
    def by_chance(self) -> bool:
        return self.stage.by_chance

    def apply(self, options: Options, branch: Branch) -> Options:
        special, others = _split(options, self.special)
        if not others.kept:
            return options
        shaped = self.stage.apply(others, branch)
        stale = shaped.positions(special.ids)
        ids = np.delete(shaped.ids, stale)
        values = np.delete(shaped.logprobs(), stale) + others.log_total
        at = ids.searchsorted(special.ids)
        return Options(np.insert(ids, at, special.ids), np.insert(values, at, special.values), shaped.terms)


def _split(options: Options, special: list[int]) -> tuple[Options, Options]:
    return options.keep(options.positions(special)), options.remove(special)


def _log_sigmoid(x: float) -> float:
    return -float(np.logaddexp(0.0, -x))
