"""What a strategy is."""

from collections.abc import Generator, Sequence
from typing import ClassVar

from decodecli.decoding.branch import Branch
from decodecli.decoding.job import Job
from decodecli.decoding.keys import Keys
from decodecli.decoding.method import Method
from decodecli.decoding.options import Options
from decodecli.decoding.stage import Stage
from decodecli.models.runners.contract import ModelShape
from decodecli.models.vocabulary import Vocabulary

MAX_BEAMS = 4096

Search = Generator[Sequence[Branch], None, list[Branch]]


class Strategy(Keys):
    key: ClassVar[str]  # Its value for the profile key `strategy`.
    required: ClassVar[tuple[str, ...]] = ()  # The keys of stages that the profile must set.
    ranks_outputs: ClassVar[bool] = False  # One search returns all outputs, rather than one search for each.
    on_logprobs: ClassVar[bool] = False  # Stages see log-probabilities rather than logits.

    @property
    def samples(self) -> bool:
        return False

    @property
    def hidden_layers(self) -> frozenset[int]:
        return frozenset()

    @property
    def follows_one_path(self) -> bool:
        """Whether it weighs no rivals, and goes on from whichever branch `job.extend` returns."""
        return not self.ranks_outputs and not self.hidden_layers and self.rows(1) == 1

    @property
    def keeps_its_choices(self) -> bool:
        """Whether a token that it has gone on from is sure to be in its output."""
        return self.follows_one_path

    def rows(self, outputs: int) -> int:
        """The most branches that one `yield` names."""
        return 1

    def own_stages(self) -> list[Stage]:
        """Stages that its own keys set, to be ordered with the profile's."""
        return []

    def takes(self, stage: type[Stage]) -> bool:
        if issubclass(stage, Method):
            if stage.needs_one_path and not self.follows_one_path:
                return False
            if stage.only_for and self.key not in stage.only_for:
                return False
        return self.samples or not stage.sampling

    def check(self, outputs: int, stages: Sequence[Stage]) -> None:
        """Raise `ValueError` if the profile's other keys do not suit this strategy."""

    def pipeline(self, stages: Sequence[Stage], vocabulary: Vocabulary, shape: ModelShape) -> list[Stage]:
        """The stages to run, given the profile's. Raises `DecodeError` if the settings do not suit this model."""
        return list(stages)

    def can_choose(self, options: Options, token: int) -> bool:
        """Whether it could ever take `token` from what the stages left."""
        return options.holds(token)

    def search(self, job: Job, root: Branch) -> Search:
        """Yield the branches whose logits are needed next, starting with the root; return the outputs, best first."""
        raise NotImplementedError
