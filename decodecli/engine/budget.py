"""How much memory the engine may use: for work in progress, and for what it keeps to reuse."""

import contextlib
import logging
import resource
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from pathlib import Path
from typing import NamedTuple

import psutil

from decodecli.engine.tree import SPARE_SHARE
from decodecli.models.runners.contract import Runner

log = logging.getLogger("decodecli")

DEFAULT_CACHE_SIZE = 1 << 30

_HEADROOM = 0.9
# A cache's tensors grow by half at a time, and work in progress needs room beside them.
_MOST_FOR_REUSE = 1 / 2

# The limit, the use and the details of a container's memory, under the second and the first version of cgroups.
_CGROUPS = (
    ("/sys/fs/cgroup", "memory.max", "memory.current", "inactive_file"),
    ("/sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)


class Need(NamedTuple):
    """Something that work will hold. All the work that has the same need shares its bytes."""

    owner: Hashable
    pool: Runner | None = None  # The runner whose fixed pool it lies in. With none, it is in the host's memory.


class Budget:
    def __init__(self, cache_size: int | None, available: Callable[[], float], pool_bytes: int | None = None) -> None:
        """`available` gives the bytes that the host could still allocate. Other processes change it at any time.

        `pool_bytes` is the size of the main model's pool, if that is fixed.
        """
        self._asked = DEFAULT_CACHE_SIZE if cache_size is None else cache_size
        self._available = available
        self._pool_bytes = pool_bytes
        self._largest_tree = 0
        self.free = 0.0  # On the host, for caches and logits, in use or not.
        self.measure()
        if cache_size is not None and self.cache_size < cache_size:
            short = "memory is short" if pool_bytes is None else "it may take half of --pool-size"
            log.warning("%s, so the cache is held to %.0f MiB", short, self.cache_size / 2**20)

    @property
    def cache_size(self) -> float:
        """The bytes that the tree is trimmed to."""
        if self._pool_bytes is None:
            return min(self._asked, self.free * _MOST_FOR_REUSE)
        # Of all that the tree holds, only its logits can still burden the host.
        return min(self._asked, self._pool_bytes * _MOST_FOR_REUSE, self.free * _MOST_FOR_REUSE / SPARE_SHARE)

    def room_in(self, pool: Runner | None) -> float:
        return self.free if pool is None else pool.shape.pool_bytes or 0

    def holds(self, needs: Mapping[Need, float]) -> bool:
        totals: dict[Runner | None, float] = defaultdict(float)
        for need, size in needs.items():
            totals[need.pool] += size
        return all(total <= self.room_in(pool) for pool, total in totals.items())

    def measure(self) -> None:
        # Runners keep the memory of evicted slots, so the most that the tree has ever held is still ours.
        self.free = _HEADROOM * self._available() + self._largest_tree

    def note_size(self, tree_size: int) -> None:
        if self._pool_bytes is None:
            self._largest_tree = max(self._largest_tree, tree_size)


def available_on_host() -> float:
    """The least that the machine, a container and `ulimit -v` leave."""
    left = [psutil.virtual_memory().available]
    for folder, limit, used, reclaimable in _CGROUPS:
        with contextlib.suppress(OSError, ValueError, KeyError):  # There is no such container, or it has no limit.
            left.append(_left_in_container(Path(folder), limit, used, reclaimable))
    address_space, _ = resource.getrlimit(resource.RLIMIT_AS)
    if address_space != resource.RLIM_INFINITY:
        left.append(address_space - psutil.Process().memory_info().vms)
    return max(min(left), 0)


def _left_in_container(folder: Path, limit: str, used: str, reclaimable: str) -> int:
    """psutil sees only the whole machine."""
    details = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
    return int((folder / limit).read_text()) - int((folder / used).read_text()) + int(details[reclaimable])
