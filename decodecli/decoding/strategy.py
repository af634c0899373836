"""The base class of strategies. A strategy chooses tokens from what the stages leave, and decides what to extend."""

import math
from collections.abc import Sequence
from typing import ClassVar

from decodecli.decoding.branch import Branch
from decodecli.decoding.job import Job, Search
from decodecli.decoding.keys import Keys
from decodecli.decoding.method import Method
from decodecli.decoding.options import Options
from decodecli.decoding.rules import Rules
from decodecli.decoding.stage import Stage
from decodecli.models.runners.contract import ModelShape
from decodecli.models.vocabulary import Vocabulary

MAX_BEAMS = 4096


class Strategy(Keys):
    key: ClassVar[str]  # The value of the profile key `strategy` that selects it.
    required: ClassVar[tuple[str, ...]] = ()  # The keys of stages that the profile must set.
    ranks_outputs: ClassVar[bool] = False  # True if one search returns all of a prompt's outputs, as beam search does.
    on_logprobs: ClassVar[bool] = False  # True if stages should be given log-probabilities rather than logits.

    @property
    def samples(self) -> bool:
        """Whether the strategy is random. Only such a strategy gets a seed, and takes the sampling filters."""
        return False

    @property
    def hidden_layers(self) -> frozenset[int]:
        """The layers that `branch.prediction.hidden` must hold."""
        return frozenset()

    @property
    def follows_one_path(self) -> bool:
        """Whether the search has one hypothesis, and always continues from the branch that `job.extend` returns."""
        return not self.ranks_outputs and not self.hidden_layers and self.rows(1) == 1

    @property
    def keeps_its_choices(self) -> bool:
        """Whether a token that the search has continued from is sure to be in the output, and so can be streamed."""
        return self.follows_one_path

    def rows(self, outputs: int) -> int:
        """The most branches in one `yield`, when `num_return_sequences` is `outputs`."""
        return 1

    def top_tokens_needed(self, rules: Rules) -> float:
        """How many of the likeliest tokens the search reads, of those that the stages leave. Infinity means all."""
        return math.inf

    def own_stages(self) -> list[Stage]:
        """Stages that the strategy's own keys configure. They are sorted together with the profile's stages."""
        return []

    def takes(self, stage: type[Stage]) -> bool:
        """Whether a profile with this strategy may set the stage's keys."""
        if issubclass(stage, Method):
            if stage.needs_one_path and not self.follows_one_path:
                return False
            if stage.only_for and self.key not in stage.only_for:
                return False
        return self.samples or not stage.sampling

    def check(self, outputs: int, stages: Sequence[Stage]) -> None:
        """Raise `DecodeError` or `ValueError` if the profile's other keys do not suit this strategy."""

    def pipeline(self, stages: Sequence[Stage], vocabulary: Vocabulary, shape: ModelShape) -> list[Stage]:
        """The stages to run, given the profile's. Raise `DecodeError` if the settings do not suit this model."""
        return list(stages)

    def can_choose(self, options: Options, token: int) -> bool:
        """Whether the strategy could ever take `token` from what the stages left. `decode score` asks this."""
        return options.holds(token)

    def explain_candidate(self, candidate: Branch) -> dict[str, str]:
        """Further terms for `explain` to show with a candidate that was passed to `job.judge`."""
        return {}

    def search(self, job: Job, root: Branch) -> Search:
        """Yield the branches whose logits are needed next, starting with the root. Return the outputs, best first."""
        raise NotImplementedError
