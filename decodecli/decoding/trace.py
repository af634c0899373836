"""What a job did on the way to its outputs, kept only for those who ask: `explain` and trees."""

from collections.abc import Callable, Sequence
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
    path: Sequence[int] = ()  # The tokens of the output that is being explained.
    steps: range = range(0)  # The steps of it that matter, counted from 1.
    # Trails are large, so each is handed over as soon as the path's next token has been chosen from it.
    take: Callable[[Branch, list[Staged]], None] = lambda chosen, trail: None
    fates: dict[Branch, Fate] = field(default_factory=dict)  # Of the candidates that the strategy weighed.
    _on_path: set[Branch] = field(default_factory=set)
    _trails: dict[Branch, list[Staged]] = field(default_factory=dict)

    def note_trail(self, branch: Branch, trail: list[Staged]) -> None:
        if self._is_on_path(branch) and branch.length + 1 in self.steps:
            self._trails = {other: kept for other, kept in self._trails.items() if other.length == branch.length}
            self._trails[branch] = trail

    def note_choice(self, parent: Branch, child: Branch) -> None:
        if self._is_on_path(parent) and child.choice.token in self.path[parent.length : child.length]:
            self._on_path.add(child)
            if parent in self._trails:
                self.take(child, self._trails[parent])

    def weighs(self, step: int) -> bool:
        """Whether anyone will ask about the candidates that were pruned at that step."""
        return step in self.steps

    def dead_ends(self, results: Sequence[Branch]) -> list[Branch]:
        """Hypotheses that were kept for a time, but led to no output."""
        lived = [branch for branch, fate in self.fates.items() if fate != "pruned"]
        went_on = {*results, *(branch.parent for branch in lived)}
        return [branch for branch in lived if branch not in went_on]

    def _is_on_path(self, branch: Branch) -> bool:
        return branch.parent is None or branch in self._on_path


def removed_by(trail: Sequence[Staged], token: int) -> str | None:
    if trail[-1].options.holds(token):
        return None
    return next((name for name, options in trail[1:] if not options.holds(token)), trail[0].name)
