"""Cache slots: one for each token in the tree, written once and shared by every descendant."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray


class SlotPool:
    """Bookkeeping only. Runners keep their tensors at least `size` slots long."""

    def __init__(self, reserved: int = 0) -> None:
        self.size = reserved
        self._reserved = reserved
        self._free: list[int] = []

    @property
    def in_use(self) -> int:
        return self.size - self._reserved - len(self._free)

    def extend(self, parent: "Path | None", count: int, context: Any = None) -> "Path":
        reused = [self._free.pop() for _ in range(min(count, len(self._free)))]
        slots = [*reused, *range(self.size, self.size + count - len(reused))]
        self.size += count - len(reused)
        own = np.array(slots, np.int32)
        if parent is None:
            return Path(own, _Lease(self._free, slots, None), context)
        return Path(np.concatenate([parent.slots, own]), _Lease(self._free, slots, parent.lease), parent.context)


@dataclass(slots=True)
class _Lease:
    """Gives slots back once no path runs through them. Apart from `Path`, so that ancestors keep no arrays."""

    free: list[int]
    slots: list[int]
    parent: "_Lease | None"

    def __del__(self) -> None:
        self.free.extend(reversed(self.slots))


@dataclass(frozen=True, slots=True, eq=False)
class Path:
    """A node's state: the slots of its ancestors and itself, in order."""

    slots: NDArray[np.int32]
    lease: _Lease
    context: Any = None  # what the whole sequence shares, such as an encoder's output


def capacity_for(size: int) -> int:
    """Room to grow, so that copying the cache is rare."""
    return max(512, size + size // 2)
