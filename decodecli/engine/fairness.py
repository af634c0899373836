"""How the owners of tasks share a step: whose rows run in it, and how much of each long prefill."""

from collections import Counter
from collections.abc import Hashable, Sequence

from decodecli.engine.prefix_cache import Node, PrefixCache
from decodecli.engine.task import LogitsRequest, PendingLogits, Task

_MAX_LOOKAHEAD = 256  # Tasks share this many lookahead tokens in a step, since each takes a row of logits.


def take_turns(running: Sequence[Task], batch_size: int) -> list[Task]:
    """The tasks to run in this step. Owners get equal numbers of rows, and the tasks that waited longest go first."""
    if sum(task.rows for task in running) <= batch_size:
        return _within_lookahead_limit(running)
    owners_rows = Counter[Hashable]()
    place = {}
    for task in sorted(running, key=lambda task: task.last_step):
        place[task] = owners_rows[task.owner], task.last_step
        owners_rows[task.owner] += task.rows
    chosen = []
    rows = 0
    for task in sorted(running, key=place.__getitem__):
        if rows < batch_size:
            chosen.append(task)
            rows += task.rows
    return _within_lookahead_limit(chosen)


def _within_lookahead_limit(tasks: Sequence[Task]) -> list[Task]:
    """A task whose lookahead would exceed the limit waits for a later step."""
    chosen = []
    lookahead: set[Node] = set()
    for task in tasks:
        more = {node for pending in task.pending for node in pending.lookahead} - lookahead
        if not lookahead or not more or len(lookahead) + len(more) <= _MAX_LOOKAHEAD:
            chosen.append(task)
            lookahead |= more
    return chosen


class PrefillChunks:
    """Chunked prefill. In one step, each owner may compute `limit` tokens beyond one for each of its rows."""

    def __init__(self, cache: PrefixCache, limit: int) -> None:
        self._cache = cache
        self._limit = limit
        self._spent = Counter[Hashable]()
        self._planned: dict[tuple[Node, frozenset[int]], PendingLogits | None] = {}  # Samples share their prompt.

    def next_part(self, owner: Hashable, pending: PendingLogits) -> PendingLogits | None:
        """What to compute for a request in this step: all of it, its next chunk, or nothing."""
        last = pending.nodes[-1]
        if last.root.runner.capabilities.resumes == "never" or pending.error or pending.is_ready:
            return pending
        key = last, pending.layers
        if key not in self._planned:
            self._planned[key] = self._plan(owner, pending)
        part = self._planned[key]
        if part is None or part.nodes[-1] is not last:
            return part
        del pending.lookahead[self._spend(owner, len(pending.lookahead)) :]
        return pending

    def _plan(self, owner: Hashable, pending: PendingLogits) -> PendingLogits | None:
        nodes = pending.uncomputed()
        extra = self._spend(owner, len(nodes) - 1)
        if extra == len(nodes) - 1:
            return pending
        if not extra:
            return None
        assert nodes[0].parent is not None
        tokens = tuple(node.token for node in nodes[:extra])
        chunk = PendingLogits(self._cache, LogitsRequest(nodes[0].parent, tokens, pending.layers))
        return pending if chunk.is_ready else chunk  # A recurrent model may have a chunk's logits, but not its state.

    def _spend(self, owner: Hashable, wanted: int) -> int:
        """Take up to `wanted` tokens from the owner's share of this step, and return how many there were."""
        granted = min(wanted, self._limit - self._spent[owner])
        self._spent[owner] += granted
        return granted
