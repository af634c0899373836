"""A stage that does more than reshape one step: it may read a second context, look ahead, go back, or end an output."""

from collections.abc import Generator, Sequence
from typing import Any, ClassVar, NamedTuple

from decodecli.decoding.branch import Branch
from decodecli.decoding.stage import Stage
from decodecli.engine.edges import Edge, Prediction
from decodecli.models.runners.contract import ModelShape

# It may ask the engine for predictions, as a search does, and returns the tokens that it expects next.
Guess = Generator[Sequence[Edge], list[Prediction], tuple[int, ...]]


class Context(NamedTuple):
    """A second reading of the output, by another model or after another prompt."""

    model_key: str  # The profile key that names the model, for messages.
    model: str | None = None  # None is the main one.
    prompt: str | None = None  # None is the prompt itself.
    last_token_only: bool = False  # Of that prompt.
    on_demand: bool = False  # It is in `rules.aside`, and not among the predictions of every branch.


class Method(Stage):
    """Each member has a default that does nothing. One that defines no `apply` is left out of a step's trail."""

    movable = False
    predicts: ClassVar[bool] = False  # It makes the prediction that all other stages start from.
    needs_one_path: ClassVar[bool] = False
    only_for: ClassVar[tuple[str, ...]] = ()  # The keys of the strategies that take it, if not all do.

    @property
    def context(self) -> Context | None:
        return None

    def hidden_layers(self, shape: ModelShape) -> frozenset[int]:
        """Those that its predictions must hold. Raises `DecodeError` if the model does not suit it."""
        return frozenset()

    def forces(self, branch: Branch) -> int | None:
        """The token that must follow, whatever the other stages say."""
        return None

    def after(self, child: Branch) -> Branch:
        """Where the output goes on from: the child, which it may end, or an ancestor if `job.follows_one_path`."""
        return child

    def settled(self, branch: Branch) -> Branch:
        """The longest part of an unfinished output that `after` can no longer take back."""
        return branch

    def guess(self, branch: Branch, held: Sequence[Edge], spare_rows: int) -> Guess:
        """Tokens to read in the same pass as `branch`. They change no result.

        `held` are edges that have been met. Asking for them again beside its own keeps their cache.
        """
        yield from ()
        return ()

    def holds(self, branch: Branch) -> Sequence[Edge]:
        """Edges of its own that have been met, and whose cache should stay while `branch` is read."""
        return ()

    def summary(self, output: Branch) -> dict[str, Any]:
        """Further fields of a finished output's record."""
        return {}
