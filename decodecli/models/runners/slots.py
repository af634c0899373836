"""Cache slots: one for each token in the tree, written once and shared by every descendant."""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from decodecli.models.runners.contract import ForwardInput

Path = NDArray[np.int32]  # The indices of a slot's ancestors and of itself, in order.

_MOST_PATHS = 256


@dataclass(slots=True, eq=False)
class Slot:
    """The state after one token. It keeps its ancestors alive, and gives its place back when it is dropped."""

    index: int
    token: int
    length: int  # Of the sequence, this token included.
    parent: "Slot | None" = field(repr=False)
    source: "Source | None"
    size: int
    free: list[int] = field(repr=False)

    def __del__(self) -> None:
        heapq.heappush(self.free, self.index)

    def lineage(self) -> "list[Slot]":
        """Its ancestors and itself, in order."""
        slots = [self]
        while slots[-1].parent is not None:
            slots.append(slots[-1].parent)
        return slots[::-1]


@dataclass(frozen=True, eq=False)
class Source:
    """What an encoder-decoder's rows cross-attend to, and the state before the decoder's first token."""

    tokens: Sequence[int]
    path: Path
    last: Slot = field(repr=False)  # It keeps the slots taken.

    @property
    def size(self) -> int:
        return self.last.size * len(self.path)


class KVSlotPool:
    """Bookkeeping only: runners hold the tensors, and make them long enough for the slots of each pass.

    The lowest free slots go out first. So the tensors stay compact, and a pass for which they could not grow
    leaves no demand behind for the next.
    """

    def __init__(self, slot_bytes: int, reserved: int = 0) -> None:
        self._slot_bytes = slot_bytes
        self._reserved = reserved
        self._end = reserved
        self._free: list[int] = []
        # Only recent paths are kept, by their last slot. One for every slot would take quadratic memory.
        self._paths: dict[int, Path] = {}

    @property
    def in_use(self) -> int:
        return self._end - self._reserved - len(self._free)

    @property
    def bytes_in_use(self) -> int:
        return self.in_use * self._slot_bytes

    def source_of(self, feed: ForwardInput) -> Source | None:
        """A feed that brings a source takes slots for it."""
        if feed.source:
            slots, path = self._chain(None, feed.source, None)
            return Source(feed.source, path, slots[-1])
        source: Source | None = feed.state.source if isinstance(feed.state, Slot) else feed.state
        return source

    def extend(self, feed: ForwardInput, source: Source | None) -> tuple[list[Slot], Path]:
        """A new slot for each token, and the path to the last of them."""
        return self._chain(feed.state if isinstance(feed.state, Slot) else None, feed.tokens, source)

    def _chain(self, parent: Slot | None, tokens: Sequence[int], source: Source | None) -> tuple[list[Slot], Path]:
        before = self._path_to(parent)
        slots = []
        for length, token in enumerate(tokens, len(before) + 1):
            parent = Slot(self._take(), token, length, parent, source, self._slot_bytes, self._free)
            slots.append(parent)
        own = np.array([slot.index for slot in slots], np.int32)
        path = np.concatenate([before, own])
        self._remember(path)
        return slots, path

    def _take(self) -> int:
        if not self._free:
            self._end += 1
            return self._end - 1
        index = heapq.heappop(self._free)
        self._paths.pop(index, None)
        return index

    def _path_to(self, slot: Slot | None) -> Path:
        if slot is None:
            return np.zeros(0, np.int32)
        if slot.index not in self._paths:
            self._remember(np.array([ancestor.index for ancestor in slot.lineage()], np.int32))
        return self._paths[slot.index]

    def _remember(self, path: Path) -> None:
        self._paths[int(path[-1])] = path
        if len(self._paths) > _MOST_PATHS:
            del self._paths[next(iter(self._paths))]


def capacity_for(size: int) -> int:
    """Room to grow, so that copying the cache is rare."""
    return max(512, size + size // 2)
