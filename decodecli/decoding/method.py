"""`Method`, the base class of decoding methods such as guidance and speculation. It is a stage with more hooks."""

from collections.abc import Generator, Mapping, Sequence
from typing import Any, ClassVar

from decodecli.decoding.branch import Branch
from decodecli.decoding.rules import Context, Rollback
from decodecli.decoding.stage import Stage
from decodecli.engine.task import LogitsRequest, Prediction
from decodecli.models.runners.contract import ModelShape
from decodecli.models.vocabulary import Vocabulary


class Method(Stage):
    """A stage that may also use other contexts, force tokens, backtrack, end the output, and add to the record.

    Every member is optional, `apply` included.
    """

    order = 50  # After the built-in penalties, and before the sampling filters.
    movable = False
    runs_first: ClassVar[bool] = False  # The method replaces the model's prediction, so other stages start from it.
    needs_one_path: ClassVar[bool] = False  # Searches that keep several hypotheses, such as beam search, refuse it.
    only_for: ClassVar[tuple[str, ...]] = ()  # If not empty, only the strategies with these keys take the method.

    @property
    def contexts(self) -> Sequence[Context]:
        """Other prompts or models to run beside the main one. `branch.options_in(context)` gives their logits."""
        return ()

    def hidden_layers(self, shape: ModelShape) -> frozenset[int]:
        """The layers that `branch.prediction.hidden` must hold. Raise `DecodeError` if the model is unsuitable."""
        return frozenset()

    def exit_layers(self, shape: ModelShape) -> frozenset[int]:
        """The layers that `branch.prediction.logits.exits` must hold. This may raise, as `hidden_layers` may."""
        return frozenset()

    def forced_token(self, branch: Branch) -> int | None:
        """The token that must follow the branch, if there is one. No stage can remove it."""
        return None

    def after_token(self, child: Branch) -> Branch:
        """Called on each new branch, whose `finish_reason` and `score` it may set. Return the branch to continue from.

        To backtrack, return an ancestor of `child`. That is allowed only if `child.job.follows_one_path`.
        """
        return child

    def settled(self, branch: Branch) -> Branch:
        """For a method that backtracks: the longest start of `branch` that it will never undo, for streaming."""
        return branch

    def summary(self, output: Branch) -> dict[str, Any]:
        """Further fields for the output's record. Each number among them is also a metric in reports."""
        return {}


# A drafter's generator may ask the engine for logits, as a task does. It returns the draft tokens.
Draft = Generator[Sequence[LogitsRequest], list[Prediction], tuple[int, ...]]


class Drafter(Method):
    """A method that proposes tokens for the next forward pass to verify. Drafts change the speed, and nothing else."""

    needs_one_path = True

    def propose_draft(self, branch: Branch, previous: Sequence[LogitsRequest], spare_rows: int) -> Draft:
        """Guess up to `spare_rows` tokens after `branch`.

        `previous` holds the job's last requests. Yield them beside your own, so that their KV cache stays pinned.
        """
        raise NotImplementedError

    def pinned(self, branch: Branch) -> Sequence[LogitsRequest]:
        """The drafter's own last requests, whose KV cache should stay pinned while the main model runs."""
        raise NotImplementedError


class Retokenizer(Method):
    """A method that has the last token of given text rolled back, so that the model can tokenize that text anew."""

    def can_roll_back(self, token: int, vocabulary: Vocabulary) -> bool:
        raise NotImplementedError

    def recorded_rollbacks(self, fields: Mapping[str, Any]) -> tuple[Rollback, ...]:
        """Read the rollbacks that `summary` put in a record's fields. This is called even if the method is inactive."""
        raise NotImplementedError
