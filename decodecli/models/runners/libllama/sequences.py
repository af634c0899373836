"""Immutable KV states on top of libllama's few mutable sequences.

A state knows its tokens, and a sequence holds the KV cache of one path of tokens. To extend a state, the runner leases
a sequence that ends there: the one that does already, or else a fork. Whatever no sequence holds any more is computed
again, so the engine may keep any number of states.
"""

import weakref
from bisect import bisect_left
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import chain

from decodecli.models.runners.libllama.context import Context


@dataclass(slots=True, eq=False)
class Position:
    """One token of a path."""

    token: int
    length: int  # The length of the path, including this token.
    parent: "Position | None" = field(repr=False)
    sequence: int = -1  # The sequence that last computed this token. It may no longer hold it.
    state: "weakref.ref[State] | None" = None

    @property
    def is_wanted(self) -> bool:
        return self.state is not None and self.state() is not None

    def lineage(self) -> "list[Position]":
        positions = [self]
        while parent := positions[-1].parent:
            positions.append(parent)
        return positions[::-1]


class State:
    """The KVState after a position. Positions refer to it weakly, so they can tell when the engine has dropped it."""

    __slots__ = ("__weakref__", "position", "size")

    def __init__(self, position: Position, size: int) -> None:
        self.position = position
        self.size = size
        position.state = weakref.ref(self)


class SequencePool:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._is_recurrent = context.model.is_recurrent
        self.paths: dict[int, list[Position]] = {}  # By sequence id. The least recently used comes first.
        self.has_run_short = False  # Whether a state had to be computed again while every sequence was in use.
        self._leased: set[int] = set()

    def release_dropped(self) -> None:
        """Free the cells of the states that the engine has dropped."""
        for sequence, path in [item for item in self.paths.items() if not item[1][-1].is_wanted]:
            length = 0 if self._is_recurrent else len(path)
            while length and not path[length - 1].is_wanted:
                length -= 1
            self._truncate(sequence, length)
            if not path:
                self._release(sequence)

    def touch(self, positions: Iterable[Position]) -> None:
        """Mark the sequences of these positions as recently used, so that a fork does not evict one of them."""
        for position in positions:
            if position.sequence in self.paths:
                self.paths[position.sequence] = self.paths.pop(position.sequence)

    def lease(self, end: Position | None, compute: Callable[[int, list[Position]], object]) -> int:
        """A sequence that holds exactly the path to `end`, and that is not evicted until `end_leases`.

        `compute` runs the positions that no sequence holds through the model, at the end of a sequence.
        """
        if end is None:
            return self._fork(None, 0)
        source, length = self._longest_prefix(end)
        # An attention cache still holds a state after it is extended. A recurrent one does not, so it is always forked.
        is_at_end = source is not None and length == len(self.paths[source]) == end.length
        if source is not None and is_at_end and not self._is_recurrent and source not in self._leased:
            self._leased.add(source)
            return source
        sequence = self._fork(source, length)
        if (held := len(self.paths[sequence])) < end.length:
            self.has_run_short |= len(self.paths) == self._context.sequences
            missing = end.lineage()[held:]
            compute(sequence, missing)
            self.extend(sequence, missing)
            if self._is_recurrent:
                self._leased.remove(sequence)
                return self._fork(sequence, end.length)
        return sequence

    def extend(self, sequence: int, positions: list[Position]) -> None:
        """Record that these positions were computed at the end of the sequence."""
        for position in positions:
            position.sequence = sequence
        path = self.paths[sequence] = self.paths.pop(sequence)
        path += positions

    def end_leases(self) -> None:
        self._leased.clear()

    def evict(self) -> bool:
        """Free the older half of the sequences that are not leased. False if there are none."""
        idle = [sequence for sequence in self.paths if sequence not in self._leased]
        for sequence in idle[: (len(idle) + 1) // 2]:
            self._release(sequence)
        return bool(idle)

    def _longest_prefix(self, end: Position) -> tuple[int | None, int]:
        """The sequence from which the most of the path to `end` can be reused, and the number of those tokens."""
        for sequence in chain([end.sequence], self.paths):
            path = self.paths.get(sequence, ())
            if len(path) >= end.length and path[-1 if self._is_recurrent else end.length - 1] is end:
                return sequence, end.length
        wanted = end.lineage()

        def reusable(path: list[Position]) -> int:
            both = range(min(len(path), len(wanted)))
            shared = bisect_left(both, True, key=lambda at: path[at] is not wanted[at])
            return 0 if self._is_recurrent and shared < len(path) else shared  # A recurrent state cannot go back.

        length, best = max(((reusable(path), sequence) for sequence, path in self.paths.items()), default=(0, 0))
        return (best, length) if length else (None, 0)

    def _fork(self, source: int | None, length: int) -> int:
        """Lease a sequence with the first `length` tokens of `source`, or with none if libllama has lost some."""
        if len(self.paths) == self._context.sequences:
            self._release(next(one for one in self.paths if one not in self._leased and one != source))
        sequence = next(one for one in range(self._context.sequences) if one not in self.paths)
        self._leased.add(sequence)
        self.paths[sequence] = []
        if source is not None:
            self._context.copy(source, sequence)
            self.paths[sequence] += self.paths[source]
            self._truncate(sequence, length)
        return sequence

    def _truncate(self, sequence: int, length: int) -> None:
        """Keep the first `length` tokens, or none if the sequence could not go on from there."""
        path = self.paths[sequence]
        if length < len(path) and not (length and self._context.truncate(sequence, length)):
            self._context.remove(sequence)
            length = 0
        del path[length:]

    def _release(self, sequence: int) -> None:
        self._truncate(sequence, 0)
        del self.paths[sequence]
