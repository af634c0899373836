"""The base class of stages. A stage is what transformers and vLLM call a logits processor."""

import math
from collections.abc import Callable, Iterable
from typing import ClassVar, TypeVar

import numpy as np

from decodecli.decoding.branch import Branch
from decodecli.decoding.keys import Keys
from decodecli.decoding.options import Options
from decodecli.models.arrays import Floats
from decodecli.models.vocabulary import Vocabulary

T = TypeVar("T")


class Stage(Keys):
    """Removes or reweights the tokens that a step may choose from. Its pydantic fields are its profile keys."""

    key: ClassVar[str]  # The profile key that turns the stage on.
    order: ClassVar[int]  # Stages run in ascending order. docs/strategies.md lists the built-in ones in that order.
    sampling: ClassVar[bool] = False  # If true, only strategies that sample take the stage, which is called a filter.
    alias: ClassVar[str | None] = None  # A shorter name for the stage in the profile key `order`.
    movable: ClassVar[bool] = True  # Whether the profile key `order` may move the stage.
    # If true, a plug-in with the same key replaces this stage. Every new built-in stage sets it, so that it cannot
    # break a plug-in that already uses the key.
    replaceable: ClassVar[bool] = False
    keys_only: ClassVar[bool] = False  # If true, the class only declares keys that the profile reads, and never runs.
    constrains: ClassVar[bool] = False  # If true, the stage makes the whole answer follow a grammar.

    @property
    def name(self) -> str:
        """The stage's name in `explain` and in messages."""
        return self.key

    @property
    def active(self) -> bool:
        """Whether the profile turns the stage on. An inactive stage never runs."""
        default = type(self).model_fields[self.key].get_default(call_default_factory=True)
        return bool(getattr(self, self.key) != default)

    @property
    def leaves_one_token(self) -> bool:
        """Whether the stage makes sampling deterministic, as temperature 0 does."""
        return False

    @property
    def by_chance(self) -> bool:
        """Whether the stage is random, so that a token which it removed might have stayed under another seed."""
        return False

    def check(self, vocabulary: Vocabulary) -> None:
        """Raise `DecodeError` if the settings do not suit this model."""

    def apply(self, options: Options, branch: Branch) -> Options:
        """Return the options for the token after `branch`. The given options always hold at least one token."""
        raise NotImplementedError

    def top_tokens_needed(self, wanted: float) -> float:
        """How many of the likeliest tokens `apply` reads, if only the `wanted` likeliest of its result are used.

        Infinity means all of them. A device sends a summary of the logits instead of the row if the answer is small.
        """
        return wanted if type(self).apply is Stage.apply else math.inf

    def notes(self, output: Branch) -> Iterable[str]:
        """Warnings for a finished output's record, such as a likely mistake in the settings."""
        return ()

    def unmet(self, output: Branch) -> str | None:
        """For a constraint on the whole output: a note if the output ended before satisfying it, and otherwise None."""
        return None

    def once(self, branch: Branch, make: Callable[[Vocabulary], T]) -> T:
        """The result of `make`, which is called only once for each job. Use it to index a long list of settings."""
        memo = branch.job.memo
        if (key := ("once", id(self))) not in memo:
            memo[key] = make(branch.job.rules.vocabulary)
        result: T = memo[key]
        return result

    def random_numbers(self, branch: Branch, count: int = 1) -> Floats:
        """Uniform numbers in (0, 1) for this step, from a random stream that belongs to this stage alone."""
        return branch.job.draws.uniform(branch.length, np.arange(count), self.name)
