"""The two kinds of algorithm. Each declares its profile keys as pydantic fields."""

from __future__ import annotations

from collections.abc import Generator, Sequence
from typing import TYPE_CHECKING, ClassVar

from pydantic import BaseModel, ConfigDict

if TYPE_CHECKING:
    from decodecli.decoding.branch import Branch
    from decodecli.decoding.job import Job
    from decodecli.decoding.options import Options
    from decodecli.models.runners.contract import ModelShape
    from decodecli.models.vocabulary import Vocabulary

MAX_BEAMS = 4096

Search = Generator[Sequence["Branch"], None, list["Branch"]]


class Keys(BaseModel):
    """Validation, the JSON Schema, `--help` and the docs' key table all come from these fields."""

    model_config = ConfigDict(strict=True, frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)


class Stage(Keys):
    """A pure function from a step's options to fewer or reweighted ones."""

    key: ClassVar[str]  # the profile key that turns it on
    order: ClassVar[int]  # stages run from low to high
    sampling: ClassVar[bool] = False  # a filter, for strategies that sample; otherwise a penalty, for all
    alias: ClassVar[str | None] = None  # a shorter name for the profile key `order`
    movable: ClassVar[bool] = True  # by that key

    @property
    def name(self) -> str:
        return self.key

    @property
    def active(self) -> bool:
        return bool(getattr(self, self.key) != type(self).model_fields[self.key].get_default(call_default_factory=True))

    @property
    def leaves_one_token(self) -> bool:
        return False

    @property
    def by_chance(self) -> bool:
        """It draws, so a token that it removed might have stayed."""
        return False

    def check(self, vocabulary: Vocabulary) -> None:
        """Raise `DecodeError` if the settings do not suit this model."""

    def apply(self, options: Options, branch: Branch) -> Options:
        """`options` always holds at least one token."""
        raise NotImplementedError

    def unmet(self, output: Branch) -> str | None:
        """For a stage that promises something of the whole output: a note, if this one ended before keeping it."""
        return None


class Strategy(Keys):
    key: ClassVar[str]  # its value for the profile key `strategy`
    required: ClassVar[tuple[str, ...]] = ()  # keys of stages that the profile must set
    ranks_outputs: ClassVar[bool] = False  # one search returns all outputs, rather than one search for each
    on_logprobs: ClassVar[bool] = False  # stages see log-probabilities rather than logits

    @property
    def samples(self) -> bool:
        return False

    @property
    def hidden_layers(self) -> frozenset[int]:
        return frozenset()

    def rows(self, outputs: int) -> int:
        """The most branches that one `yield` names."""
        return 1

    def own_stages(self) -> list[Stage]:
        """Stages that its own keys set, to be ordered with the profile's."""
        return []

    def takes(self, stage: type[Stage]) -> bool:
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
