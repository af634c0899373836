"""The field `explorer` of a saved record, from which the panes and the cursor are restored."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from pydantic import BaseModel, PositiveInt, ValidationError

from decodecli import Output
from decodecli.errors import log
from decodecli.explorer.branch import Branch
from decodecli.explorer.tree import Tree
from decodecli.profiles.resolve import unique_name

FIELD = "explorer"


class ViewState(BaseModel):
    parent: tuple[str, str, int] | None = None  # The id, profile and index of the parent branch.
    cursor: PositiveInt = 1
    pane: int | None = None  # The branch's place among the pinned ones.
    current: bool = False
    second_model: dict[str, Any] | None = None  # That model's runtime, which only the current branch holds.


def read_state(output: Output) -> ViewState:
    try:
        return ViewState.model_validate(output.extra.get(FIELD, {}))
    except ValidationError:
        log.warning("the pane and cursor of %s are not restored, since its field %s is damaged", output.profile, FIELD)
        return ViewState()


def write_state(tree: Tree, branch: Branch, second_model: dict[str, Any] | None) -> dict[str, Any]:
    """The field, or nothing if it would hold only defaults."""
    state = ViewState(
        parent=_identity(branch.parent) if branch.parent else None,
        cursor=branch.step or 1,
        pane=tree.pinned.index(branch) if branch in tree.pinned else None,
        current=branch is tree.current,
        second_model=second_model if branch is tree.current else None,
    ).model_dump(mode="json", exclude_defaults=True)
    return {FIELD: state} if state else {}


def restore(tree: Tree, outputs: Iterable[Output]) -> None:
    """Add a branch for each output, with the parent, cursor and pane that it was saved with."""
    names: dict[tuple[str, int], list[str]] = {}
    states = {}
    for output in outputs:
        taken = names.setdefault((output.id, output.index), [])
        taken.append(unique_name(output.profile, taken))  # Concatenated files may repeat a name.
        extra = {name: value for name, value in output.extra.items() if name != FIELD}
        states[Branch(replace(output, profile=taken[-1], extra=extra))] = read_state(output)
    by_identity = {_identity(branch): branch for branch in states}
    for branch, state in states.items():
        branch.cursor = state.cursor
        branch.parent = by_identity.get(state.parent) if state.parent and state.parent != _identity(branch) else None
    panes = {branch: state.pane for branch, state in states.items() if state.pane is not None}
    tree.branches += states
    tree.pinned = sorted(panes, key=panes.__getitem__)
    tree.saved.update(states)


def _identity(branch: Branch) -> tuple[str, str, int]:
    return branch.output.id, branch.output.profile, branch.output.index
