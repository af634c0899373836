"""A log of a job's intermediate results, which is kept only for `explain` and `--tree`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from decodecli.decoding.branch import Branch
from decodecli.decoding.options import Options

Fate = Literal["kept", "finished", "pruned"]


class Staged(NamedTuple):
    """The result of one stage. A step's trail is the list of these, starting with the raw prediction."""

    name: str
    options: Options


@dataclass
class Trace:
    path: Sequence[int] = ()  # The tokens of the output that is being explained.
    steps: range = range(0)  # The steps to explain, counted from 1.
    # This receives each explained step's new branch and trail. Trails are large, so the trace does not keep them.
    on_step: Callable[[Branch, list[Staged]], None] = lambda chosen, trail: None
    fates: dict[Branch, Fate] = field(default_factory=dict)  # What the strategy reported through `Job.judge`.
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
                self.on_step(child, self._trails[parent])

    def explains(self, step: int) -> bool:
        """Whether the step is being explained, so that its pruned candidates are worth reporting too."""
        return step in self.steps

    def dead_ends(self, results: Sequence[Branch]) -> list[Branch]:
        """Hypotheses that were kept for a time, but led to no output."""
        survivors = [branch for branch, fate in self.fates.items() if fate != "pruned"]
        continued = {*results, *(branch.parent for branch in survivors)}
        return [branch for branch in survivors if branch not in continued]

    def _is_on_path(self, branch: Branch) -> bool:
        return branch.parent is None or branch in self._on_path


def removed_by(trail: Sequence[Staged], token: int) -> str | None:
    if trail[-1].options.holds(token):
        return None
    return next((name for name, options in trail[1:] if not options.holds(token)), trail[0].name)
