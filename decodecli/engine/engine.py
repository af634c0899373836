"""The scheduler. It does continuous batching: tasks join and leave the batch at any step.

Each task has an owner, such as one request to the server. An owner's tasks start in order, and owners share the batch
and the memory equally, so that a large call cannot keep a small one waiting.
"""

import threading
from collections import Counter, deque
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from time import perf_counter

from decodecli.engine.budget import Budget
from decodecli.engine.executor import BatchExecutor, Computed
from decodecli.engine.fairness import MemoryShares, PrefillChunks, take_turns
from decodecli.engine.prefix_cache import Node, PrefixCache
from decodecli.engine.task import PendingLogits, Task

_MAX_CACHE_HITS = 16  # The most cached tokens that one task decodes in one step, so that it cannot stall the others.
_MAX_OWNER_SECONDS = 0.25  # Beside other owners, an owner whose stages have taken this long waits for the next step.
_SMALLEST_CHUNK = 32  # In tokens. Beside other owners, a prefill chunk is this long or as long as a full batch.
_CHUNKS_WHEN_ALONE = 4  # With no other owner yet, a step prefills this many chunks at once.


class Engine:
    def __init__(self, batch_size: int, budget: Budget) -> None:
        self.cache = PrefixCache()
        self.executor = BatchExecutor(self.cache, batch_size, self._evict_all_unpinned)
        self.budget = budget
        self._batch_size = batch_size
        self._waiting: dict[Hashable, deque[Task]] = {}  # By owner. No queue is empty.
        self._running: list[Task] = []
        self._memory = MemoryShares()
        self._steps = 0
        self._busy = False
        self._last_thread = 0

    def has_queue(self, owner: Hashable) -> bool:
        return owner in self._waiting

    def has_room(self, owner: Hashable) -> bool:
        return owner not in self._waiting and self._has_rows(self._rows_by_owner(), owner, 1)

    def submit(self, task: Task) -> None:
        with self._exclusive():
            self._waiting.setdefault(task.owner, deque()).append(task)
            self._admit([task.owner])

    def step(self, *, expects_more: bool = False) -> None:
        """Run the model on what the running tasks have asked for, and let each task make its next requests.

        `expects_more` says that other owners may arrive at any time, so that even a lone prefill is done in chunks.
        """
        with self._exclusive():
            self._steps += 1
            self._admit(self._waiting)
            is_shared = len(self._rows_by_owner()) > 1
            tasks = take_turns(self._running, self._batch_size)
            chunk = max(self._batch_size, _SMALLEST_CHUNK) * (1 if is_shared else _CHUNKS_WHEN_ALONE)
            self._forward(tasks, PrefillChunks(self.cache, chunk) if is_shared or expects_more else None)

            spare_rows = self._spare_rows_per_task()
            seconds: dict[Hashable, float] = {}
            for task in sorted(tasks, key=lambda task: task.last_step) if is_shared else tasks:
                if not is_shared or seconds.setdefault(task.owner, 0.0) < _MAX_OWNER_SECONDS:
                    started = perf_counter()
                    task.spare_rows = spare_rows
                    task.last_step = self._steps
                    self._advance(task)
                    seconds[task.owner] = seconds.get(task.owner, 0.0) + perf_counter() - started
            self._evict()

    def cancel(self, tasks: Iterable[Task]) -> None:
        """End these tasks, whether they are waiting or running."""
        for task in tasks:
            task.ended = True
        # The garbage collector may cancel tasks during a step, or on another thread. A step then cleans up.
        if not self._busy and threading.get_ident() == self._last_thread:
            with self._exclusive():
                queues = {owner: deque(one for one in queue if not one.ended) for owner, queue in self._waiting.items()}
                self._waiting = {owner: queue for owner, queue in queues.items() if queue}
                self._evict()

    @contextmanager
    def _exclusive(self) -> Iterator[None]:
        if self._busy:
            raise RuntimeError("a workbench was used from two threads at once, or from inside one of its own stages")
        try:
            self._busy = True
            self._last_thread = threading.get_ident()
            self._drop_ended()
            yield
        finally:
            self._busy = False
            self._drop_ended()

    def _drop_ended(self) -> None:
        self._running = [task for task in self._running if not task.ended]

    def _admit(self, owners: Iterable[Hashable]) -> None:
        """Start these owners' waiting tasks while there is room. The owner with the fewest rows running goes first."""
        candidates = list(owners)
        rows = self._rows_by_owner()
        while candidates:
            owner = min(candidates, key=rows.__getitem__)
            queue = self._waiting[owner]
            task = queue[0]
            if not task.ended and not (self._has_rows(rows, owner, task.rows) and self._make_room_for(task)):
                candidates.remove(owner)
                continue
            # The task joins the batch before it leaves the queue, so that Ctrl-C cannot lose it in between. After such
            # an interruption it is in both, and must not join twice.
            if not task.ended and task not in self._running:
                self._running.append(task)
            if len(queue) > 1:
                queue.popleft()
            else:
                del self._waiting[owner]
                candidates.remove(owner)
            self._start(task)
            rows = self._rows_by_owner()

    def _has_rows(self, rows: Counter[Hashable], owner: Hashable, wanted: int) -> bool:
        """Whether an owner may add rows. Beyond a full batch it may add only its share, and the tasks take turns."""
        share = self._batch_size // max(len(rows), 1)
        return not rows[owner] or rows.total() + wanted <= self._batch_size or rows[owner] + wanted <= share

    def _start(self, task: Task) -> None:
        task.stats.started = task.stats.started or perf_counter()
        task.spare_rows = self._spare_rows_per_task()
        task.pending = [PendingLogits(self.cache, pending.request) for pending in task.pending]  # It was preempted.
        self._advance(task)
        if task.ended:  # The prefix cache answered all of its requests.
            self._drop_ended()

    def _make_room_for(self, task: Task) -> bool:
        """Whether the task fits in the memory budget, if need be after preempting others.

        A preempted task waits at the head of its queue. Its KV cache may be evicted, and is then computed again.
        """
        victims = self._memory.claim(task, self._running, self.budget, self._steps)
        if victims is None:
            return False
        for victim in victims:  # An owner's newest task comes first, so its queue ends up in the original order.
            self._waiting.setdefault(victim.owner, deque()).appendleft(victim)
        self._running = [other for other in self._running if other not in victims]
        return True

    def _rows_by_owner(self) -> Counter[Hashable]:
        rows = Counter[Hashable]()
        for task in self._running:
            rows[task.owner] += task.rows
        return rows

    def _spare_rows_per_task(self) -> int:
        return max(self._batch_size - sum(task.rows for task in self._running), 0) // max(len(self._running), 1)

    def _forward(self, tasks: Sequence[Task], chunks: PrefillChunks | None) -> None:
        parts = {
            task: [chunks.next_part(task.owner, one) for one in task.pending] if chunks else [*task.pending]
            for task in tasks
        }
        for task, own in parts.items():
            for pending, part in zip(task.pending, own, strict=True):
                pending.prefilled = part.nodes[-1] if part else pending.prefilled
        started = perf_counter()
        computed = self.executor.run([part for own in parts.values() for part in own if part])
        _charge(parts, computed, perf_counter() - started)
        for task, own in parts.items():
            for pending, part in zip(task.pending, own, strict=True):
                pending.error = part.error if part else None

    def _advance(self, task: Task) -> None:
        """Resume the task's generator repeatedly, until it asks for something that the prefix cache does not hold."""
        # Lookahead logits must be used in this step, because nothing pins them afterwards.
        most_turns = _MAX_CACHE_HITS + sum(len(pending.lookahead) for pending in task.pending)
        try:
            for _ in range(most_turns):
                if task.ended or not all(pending.error or pending.is_ready for pending in task.pending):
                    break
                if task.generator is None:
                    task.generator = task.run()
                    requests = next(task.generator)
                else:
                    task.stats.is_prefilled = True
                    if error := next((pending.error for pending in task.pending if pending.error), None):
                        requests = task.generator.throw(error)
                    else:
                        requests = task.generator.send([pending.prediction() for pending in task.pending])
                task.pending = [PendingLogits(self.cache, request) for request in requests]
        except StopIteration:
            task.ended = True
            for pending in task.pending:  # A chat's next turn resumes where this output ended.
                self.cache.keep_state(pending.nodes[-1])
        except Exception as error:
            task.error = error
            task.ended = True
        except BaseException:
            # Ctrl-C has killed the generator. The task is reset, so that it restarts if its owner keeps stepping.
            task.generator = None
            task.pending = []
            raise
        task.stats.total = task.stats.elapsed

    def _evict(self) -> None:
        self._drop_ended()
        self.budget.note_cache_size(self.cache.size)
        pinned = self._pinned()
        # The next task's prompt is pinned too, since an earlier task may have cached it already.
        if queue := next(iter(self._waiting.values()), None):
            pinned.update(self.cache.insert(one.start, one.tokens)[-1] for one in queue[0].prefills)
        self.cache.evict(self.budget.cache_size, pinned)

    def _evict_all_unpinned(self) -> bool:
        """Returns whether that freed any memory."""
        before = self.cache.size
        self.cache.evict(0, self._pinned())
        return self.cache.size < before

    def _pinned(self) -> set[Node]:
        """The nodes that running tasks pin against eviction."""
        return {node for task in self._running for pending in task.pending for node in pending.pinned()}


def _charge(parts: Mapping[Task, Sequence[PendingLogits | None]], computed: Computed, seconds: float) -> None:
    """Add the cost of one step's forward passes to the statistics of the tasks that needed them."""
    rows_of_each = [
        [node for one in own if one for node in (one.nodes[-1], *one.lookahead) if node in computed.logits]
        for own in parts.values()
    ]
    sharers = Counter(node for rows in rows_of_each for node in rows)
    for (task, own), rows in zip(parts.items(), rows_of_each, strict=True):
        stats = task.stats
        stats.rows += sum(1 / sharers[node] for node in rows)
        if not stats.is_prefilled and own and (prompt := own[0]):
            stats.prefill += seconds
            stats.ran_encoder |= computed.charge(prompt.nodes[0].parent)
            stats.prefilled_tokens += sum(map(computed.charge, prompt.nodes))
