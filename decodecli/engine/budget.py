"""The memory budget, which covers both running tasks and what the prefix cache keeps for reuse."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from typing import NamedTuple

from decodecli.engine.prefix_cache import DROPPABLE_SHARE
from decodecli.errors import log
from decodecli.models.runners.contract import Runner

DEFAULT_CACHE_SIZE = 1 << 30

_USABLE_SHARE = 0.9  # The budget is this share of the host's free memory.
# The prefix cache evicts above this share of the budget. That leaves room for running tasks, and for the KV cache's
# tensors, which grow by half at a time.
_REUSE_SHARE = 1 / 2


class Allocation(NamedTuple):
    """Names a piece of memory. Tasks that name the same one, such as a shared prompt's KV cache, count it only once."""

    owner: Hashable
    pool: Runner | None = None  # The runner whose fixed-size KV pool holds it. None means the host's memory.


class Budget:
    def __init__(self, cache_size: int | None, available: Callable[[], float], pool_bytes: int | None = None) -> None:
        """`available` returns the host's free bytes. `pool_bytes` is the size of the KV pool, if it is fixed."""
        self._requested = DEFAULT_CACHE_SIZE if cache_size is None else cache_size
        self._available = available
        self._pool_bytes = pool_bytes
        self._peak_cache_size = 0
        self.host_bytes = 0.0  # What KV caches and logits may take on the host, including what they hold already.
        self.measure()
        if cache_size is not None and self.cache_size < cache_size:
            is_pool = pool_bytes is not None and self.cache_size == pool_bytes * _REUSE_SHARE
            reason = "it may take half of --pool-size" if is_pool else "memory is short"
            log.warning("%s, so the cache is held to %.0f MiB", reason, self.cache_size / 2**20)

    @property
    def cache_size(self) -> float:
        """The size in bytes above which the prefix cache evicts."""
        if self._pool_bytes is None:
            return min(self._requested, self.host_bytes * _REUSE_SHARE)
        # With a fixed pool, the keys and values are in the pool, and only the cached logits take the host's memory.
        return min(self._requested, self._pool_bytes * _REUSE_SHARE, self.host_bytes * _REUSE_SHARE / DROPPABLE_SHARE)

    def capacity(self, pool: Runner | None) -> float:
        return self.host_bytes if pool is None else pool.shape.pool_bytes or 0

    def holds(self, allocations: Mapping[Allocation, float]) -> bool:
        totals: dict[Runner | None, float] = defaultdict(float)
        for allocation, size in allocations.items():
            totals[allocation.pool] += size
        return all(total <= self.capacity(pool) for pool, total in totals.items())

    def measure(self) -> None:
        """Look at the host's free memory again, since other processes change it."""
        # Runners keep the memory of evicted slots for later use, so the cache's peak size is still available to us.
        self.host_bytes = _USABLE_SHARE * self._available() + self._peak_cache_size

    def note_cache_size(self, size: int) -> None:
        if self._pool_bytes is None:
            self._peak_cache_size = max(self._peak_cache_size, size)
