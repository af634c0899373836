"""The explorer's branches: which exist, which are in view, and which are saved. Nothing here runs the model."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from decodecli import DecodeError, Output
from decodecli.explorer.branch import Branch
from decodecli.profiles.resolve import unique_name
from decodecli.render.safe import inline

_MAX_NAME = 200


class Tree:
    current: Branch  # This is set when a prompt or a file is opened.

    def __init__(self) -> None:
        self.branches: list[Branch] = []
        self.pinned: list[Branch] = []
        self.saved: set[Branch] = set()  # The branches that are in a file, or that the same command would generate.
        # While settings are being changed, these are the branches of the latest notch, which the next one replaces,
        # and the output up to the cursor before the first change, after which the distribution is shown.
        self.notched: list[Branch] = []
        self.held: Output | None = None
        self._undo: list[Callable[[], str]] = []

    @property
    def in_view(self) -> list[Branch]:
        return list(dict.fromkeys([*self.pinned, self.current]))

    @property
    def unsaved(self) -> list[Branch]:
        return [branch for branch in self.branches if branch not in self.saved]

    @property
    def unsaved_deletions(self) -> int:
        return len(self.saved.difference(self.branches))

    def reschedule(self) -> None:
        """This is called after any change. `Session` overrides it to update its background work."""

    def select(self, branch: Branch) -> None:
        self.current = branch
        self.end_turning()
        self.reschedule()

    def end_turning(self) -> None:
        """Keep the latest notch's branch for good, and let the distribution follow the cursor again."""
        self.notched = []
        self.held = None

    def names(self, prompt_id: str, but: Sequence[Branch] = ()) -> list[str]:
        return [one.output.profile for one in self.branches if one.output.id == prompt_id and one not in but]

    def rename(self, name: str) -> None:
        branch = self.current
        before = branch.output.profile
        name = name.strip()
        if not name or len(name) > _MAX_NAME or inline(name) != name:
            raise DecodeError(f"a name is one line of 1 to {_MAX_NAME} characters")
        if name == before:
            return
        if name in self.names(branch.output.id):
            raise DecodeError(f"another branch of this prompt is named {name}", "choose another name")

        def undo() -> str:
            self._keep_as(branch, before)
            return f"{name} is named {branch.name} again"

        self._keep_as(branch, name)
        self._undo.append(undo)

    def delete(self) -> None:
        """Delete the current branch. Its children stay, and get its parent."""
        branch = self.current
        if len(self.branches) == 1:
            raise DecodeError("this is the only branch", "make another one first")
        place = self.branches.index(branch)
        panes = [at for at, one in enumerate(self.pinned) if one is branch]
        children = [one for one in self.branches if one.parent is branch]

        def undo() -> str:
            self.branches.insert(place, branch)
            branch.parent = branch.parent if branch.parent in self.branches else None
            for at in panes:
                self.pinned.insert(at, branch)
            for child in children:
                child.parent = branch
            self._keep_as(branch, branch.output.profile)
            return f"restored {branch.name}"

        self._remove(branch, branch.parent)
        nearby = [*self.pinned, branch.parent, self.branches[max(place - 1, 0)]]
        self._undo.append(undo)
        self.select(next(one for one in nearby if one and one in self.branches))

    def undo(self) -> str:
        """Undo the latest deletion or renaming, and say what that did."""
        if not self._undo:
            raise DecodeError("there is no deletion or renaming to undo", "press u to go to the parent branch")
        return self._undo.pop()()

    def _keep_as(self, branch: Branch, name: str) -> None:
        self._set_name(branch, name)
        branch.is_kept = True
        self.select(branch)

    def _set_name(self, branch: Branch, name: str) -> None:
        """The name is numbered if it would no longer identify the record, as can happen after an undo."""
        siblings = [one for one in self.branches if one is branch or one.output.index != branch.output.index]
        name = unique_name(name, self.names(branch.output.id, but=siblings))
        if name != branch.output.profile:
            self.saved.discard(branch)
            branch.output = replace(branch.output, profile=name)
        if branch.request:
            branch.request = replace(branch.request, name=name)

    def _store(self, branch: Branch, outputs: Sequence[Output]) -> None:
        """Finish the branch with the first of its request's outputs. Each further output becomes a sibling."""
        branch.finish(outputs[0])
        if branch not in self.branches:  # It was deleted while a save waited for it.
            return
        siblings = [Branch(output, None, branch.parent, branch.cursor) for output in outputs[1:]]
        self.branches += siblings
        if branch in self.notched:
            self.notched += siblings
        for one in (branch, *siblings):
            if branch.parent and branch is self.current and one.output.index == branch.parent.output.index:
                self.current = one
        for one in (branch, *siblings):
            if not one.is_kept and (original := next(filter(one.duplicates, self.branches), None)):
                self._merge(one, original)
                continue
            self._set_name(one, one.output.profile)
            if branch in self.saved:
                self.saved.add(one)
        self.saved -= {branch}.difference(self.branches)

    def _merge(self, duplicate: Branch, original: Branch) -> None:
        """Replace a branch with an equal one that already exists, as happens when a setting is changed back."""
        self.pinned = list(dict.fromkeys(original if one is duplicate else one for one in self.pinned))
        if self.current is duplicate:
            self.current = original
            original.cursor = duplicate.cursor
            if original not in _ancestors(duplicate):  # Otherwise the parents would go in a circle.
                original.parent = duplicate.parent
        self._remove(duplicate, original)

    def _remove(self, branch: Branch, heir: Branch | None) -> None:
        """`heir` becomes the parent of the branch's children."""
        self.branches.remove(branch)
        self.pinned = [one for one in self.pinned if one is not branch]
        self.notched = [one for one in self.notched if one is not branch]
        for other in self.branches:
            if other.parent is branch:
                other.parent = None if other is heir else heir


def _ancestors(branch: Branch) -> list[Branch]:
    found: list[Branch] = []
    while branch.parent and branch.parent not in found:
        branch = branch.parent
        found.append(branch)
    return found
