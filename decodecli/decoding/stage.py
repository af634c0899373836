"""What a penalty or a filter is."""

from collections.abc import Iterable
from typing import ClassVar

from decodecli.decoding.branch import Branch
from decodecli.decoding.keys import Keys
from decodecli.decoding.options import Options
from decodecli.models.vocabulary import Vocabulary


class Stage(Keys):
    """A pure function from a step's options to fewer or reweighted ones."""

    key: ClassVar[str]  # The profile key that turns it on.
    order: ClassVar[int]  # Stages run from low to high.
    sampling: ClassVar[bool] = False  # A filter is for strategies that sample; a penalty is for all.
    alias: ClassVar[str | None] = None  # A shorter name, for the profile key `order`.
    movable: ClassVar[bool] = True  # Whether that key may move it.

    @property
    def name(self) -> str:
        return self.key

    @property
    def active(self) -> bool:
        default = type(self).model_fields[self.key].get_default(call_default_factory=True)
        return bool(getattr(self, self.key) != default)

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

    def notes(self, output: Branch) -> Iterable[str]:
        """For a finished output's record: likely mistakes in the settings."""
        return ()

    def unmet(self, output: Branch) -> str | None:
        """For a stage that promises something of the whole output: a note, if this one ended before keeping it."""
        return None
