"""What a job did on the way to its outputs, kept only for those who ask: `explain` and trees."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from decodecli.decoding.branch import Branch
from decodecli.decoding.options import Options

Fate = Literal["kept", "finished", "pruned"]


class Staged(NamedTuple):
    name: str
    options: Options  # As that stage left them.


@dataclass
class Trace:
    history: list[int] | None = None  # Stages are large, so only those of the step after these tokens are kept.
    trails: dict[Options, list[Staged]] = field(default_factory=dict)  # By the options that they end in.
    chosen_from: dict[Branch, Options] = field(default_factory=dict)
    fates: dict[Branch, Fate] = field(default_factory=dict)  # Of the candidates that the strategy weighed.

    def follows(self, branch: Branch) -> bool:
        return self.history is not None and branch.length == len(self.history) and branch.tokens() == self.history

    def weighs(self, step: int) -> bool:
        """Whether anyone will ask about the candidates that were pruned at that step."""
        return self.history is not None and step == len(self.history) + 1

    def dead_ends(self, results: Sequence[Branch]) -> list[Branch]:
        """Hypotheses that were kept for a time, but led to no output."""
        lived = [branch for branch, fate in self.fates.items() if fate != "pruned"]
        went_on = {*results, *(branch.parent for branch in lived)}
        return [branch for branch in lived if branch not in went_on]


def removed_by(trail: Sequence[Staged], token: int) -> str | None:
    if trail[-1].options.holds(token):
        return None
    return next((name for name, options in trail[1:] if not options.holds(token)), trail[0].name)
