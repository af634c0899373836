"""How the owners of tasks share the engine: whose rows run in a step, how much of each long prefill, and memory."""

from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from weakref import WeakKeyDictionary, WeakSet

from decodecli.engine.budget import Allocation, Budget
from decodecli.engine.prefix_cache import Node, PrefixCache
from decodecli.engine.task import LogitsRequest, PendingLogits, Task

_MAX_LOOKAHEAD = 256  # Tasks share this many lookahead tokens in a step, since each takes a row of logits.
_PATIENCE = 32  # An owner that has waited this many steps for memory reserves it.
_MUCH_LARGER = 8  # A task that needs this many times the memory of a waiting one may be preempted for it.
_FIRST_PROTECTION = 32  # Such a task then gets this many steps before it is preempted again, and twice as many next.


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
    """A task whose lookahead would exceed the limit waits for a later step. Owners take turns to go first."""
    last_turn = Counter[Hashable]()
    for task in tasks:
        if any(pending.lookahead for pending in task.pending):
            last_turn[task.owner] = max(last_turn[task.owner], task.last_step)
    if not last_turn:
        return list(tasks)
    chosen = set()
    lookahead: set[Node] = set()
    for task in sorted(tasks, key=lambda task: last_turn[task.owner]):
        more = {node for pending in task.pending for node in pending.lookahead} - lookahead
        if not lookahead or not more or len(lookahead) + len(more) <= _MAX_LOOKAHEAD:
            chosen.add(task)
            lookahead |= more
    return [task for task in tasks if task in chosen]


class PrefillChunks:
    """Chunked prefill. In one step, each owner may compute `limit` tokens beyond one for each of its rows."""

    def __init__(self, cache: PrefixCache, limit: int) -> None:
        self._cache = cache
        self._limit = limit
        self._spent = Counter[Hashable]()
        # An owner's samples share their prompt's chunk. Another owner of that prompt plans its own, from its own share.
        self._planned: dict[tuple[Hashable, Node, frozenset[int]], PendingLogits | None] = {}

    def next_part(self, owner: Hashable, pending: PendingLogits) -> PendingLogits | None:
        """What to compute for a request in this step: all of it, its next chunk, or nothing."""
        last = pending.nodes[-1]
        if last.root.runner.capabilities.resumes == "never" or pending.error or pending.is_ready:
            return pending
        key = owner, last, pending.layers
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


class MemoryShares:
    """Decides whether a task may start within the memory budget, and which tasks are preempted for it."""

    def __init__(self) -> None:
        # For each refused task whose owner has nothing running, the step of its first refusal. The oldest is first.
        self._waiting_since = WeakKeyDictionary[Task, int]()
        self._overtakers = WeakSet[Task]()  # The tasks that started while the oldest of those had a reservation.
        self._started_at = WeakKeyDictionary[Task, int]()
        self._protection = WeakKeyDictionary[Task, int]()  # For how many steps from its start a task is protected.

    def claim(self, task: Task, running: Sequence[Task], budget: Budget, step: int) -> list[Task] | None:
        """The tasks to preempt so that this one can start, or None if it has to wait."""
        reserved = self._reserved(step)
        overtakes = reserved is not None and reserved is not task
        # Once the tasks from before its reservation have ended, a task has to fit beside all that overtook it.
        together = [task, reserved, *filter(self._overtakers.__contains__, running)] if reserved and overtakes else []
        victims = self._victims(task, running, budget, step) if budget.holds(_memory_of(together)) else None
        if victims is None:
            if all(other.owner != task.owner for other in running):
                self._waiting_since.setdefault(task, step)
            return None
        if overtakes:
            self._overtakers.add(task)
        else:
            self._overtakers.clear()
        self._waiting_since.pop(task, None)
        self._started_at[task] = step
        return victims

    def _reserved(self, step: int) -> Task | None:
        """The task that has waited longest, if it has run out of patience."""
        oldest = next((task for task in self._waiting_since if not task.ended), None)
        return oldest if oldest and step - self._waiting_since[oldest] >= _PATIENCE else None

    def _victims(self, task: Task, running: Sequence[Task], budget: Budget, step: int) -> list[Task] | None:
        victims: list[Task] = []
        large = []
        staying = list(running)
        while staying and not budget.holds(_memory_of([task, *staying])):
            by_owner: dict[Hashable, list[Task]] = {task.owner: [task]}
            for other in staying:
                by_owner.setdefault(other.owner, []).append(other)
            own = _bytes_of(by_owner.pop(task.owner))
            # An owner must still hold more afterwards, or the two owners would preempt each other in turn.
            left = {tasks[-1]: _bytes_of(tasks[:-1]) for tasks in by_owner.values()}
            victim = max(left, key=left.__getitem__, default=None)
            if victim is None or left[victim] < own:
                # A far smaller task is the exception, since it could otherwise wait for all of a very long output.
                sizes = {other: _bytes_of([other]) for other in left if not self._is_protected(other, step)}
                victim = max(sizes, key=sizes.__getitem__, default=None)
                if victim is None or sizes[victim] < _MUCH_LARGER * own:
                    return None
                large.append(victim)
            victims.append(victim)
            staying.remove(victim)
        for victim in large:  # Doubling limits how often a task's KV cache is computed again, and lets the task end.
            self._protection[victim] = 2 * self._protection.get(victim, 0) or _FIRST_PROTECTION
        return victims

    def _is_protected(self, task: Task, step: int) -> bool:
        return step < self._started_at[task] + self._protection.get(task, 0)


def _memory_of(tasks: Iterable[Task]) -> dict[Allocation, float]:
    return {allocation: size for task in tasks for allocation, size in task.memory.items()}


def _bytes_of(tasks: Iterable[Task]) -> float:
    return sum(_memory_of(tasks).values())
