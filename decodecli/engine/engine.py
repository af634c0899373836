"""The scheduler. It does continuous batching: tasks join and leave the batch at any step."""

import threading
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from time import perf_counter

from decodecli.engine.budget import Budget
from decodecli.engine.executor import BatchExecutor, Computed
from decodecli.engine.prefix_cache import Node, PrefixCache
from decodecli.engine.task import PendingLogits, Task

_MAX_LOOKAHEAD = 256  # Tasks share this many lookahead tokens in a step, since each takes a row of logits.
_MAX_CACHE_HITS = 16  # The most cached tokens that one task decodes in one step, so that it cannot stall the others.


class Engine:
    def __init__(self, batch_size: int, budget: Budget) -> None:
        self.cache = PrefixCache()
        self.executor = BatchExecutor(self.cache, batch_size, self._evict_all_unpinned)
        self.budget = budget
        self._batch_size = batch_size
        self._waiting: deque[Task] = deque()
        self._running: list[Task] = []
        self._busy = False
        self._last_thread = 0

    @property
    def has_queue(self) -> bool:
        return bool(self._waiting)

    @property
    def has_room(self) -> bool:
        return not self._waiting and self._rows_in_use() < self._batch_size

    def submit(self, task: Task) -> None:
        with self._exclusive():
            self._waiting.append(task)
            self._admit()

    def step(self) -> None:
        """Run the model on what the running tasks have asked for, and let each task make its next requests."""
        with self._exclusive():
            self._admit()
            self._forward()
            spare_rows = self._spare_rows_per_task()
            for task in self._running:
                task.spare_rows = spare_rows
                self._advance(task)
            self._evict()

    def cancel(self, tasks: Iterable[Task]) -> None:
        """End these tasks, whether they are waiting or running."""
        for task in tasks:
            task.ended = True
        # The garbage collector may cancel tasks during a step, or on another thread. A step then cleans up.
        if not self._busy and threading.get_ident() == self._last_thread:
            self._waiting = deque(task for task in self._waiting if not task.ended)
            with self._exclusive():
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

    def _admit(self) -> None:
        """Start waiting tasks, first come first served, while the batch and the memory budget have room."""
        while self._waiting and (self._waiting[0].ended or self._fits(self._waiting[0])):
            task = self._waiting[0]
            if not task.ended and task not in self._running[-1:]:
                self._running.append(task)
            self._waiting.popleft()  # The task leaves the queue last, so that Ctrl-C cannot lose it in between.
            task.stats.started = perf_counter()
            task.spare_rows = self._spare_rows_per_task()
            self._advance(task)
            if task.ended:  # The prefix cache answered all of its requests.
                self._drop_ended()

    def _fits(self, task: Task) -> bool:
        if not self._running:
            return True
        if self._rows_in_use() + task.rows > self._batch_size:
            return False
        return self.budget.holds({key: size for one in (task, *self._running) for key, size in one.memory.items()})

    def _rows_in_use(self) -> int:
        return sum(task.rows for task in self._running)

    def _spare_rows_per_task(self) -> int:
        return max(self._batch_size - self._rows_in_use(), 0) // max(len(self._running), 1)

    def _forward(self) -> None:
        tasks = _within_lookahead_limit(self._running)
        started = perf_counter()
        computed = self.executor.run([pending for task in tasks for pending in task.pending])
        _charge(tasks, computed, perf_counter() - started)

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
                    if task.stats.prefill is None:  # The prompt was cached, so no later pass may count as prefill.
                        task.stats.prefill = 0.0
                    if error := next((pending.error for pending in task.pending if pending.error), None):
                        requests = task.generator.throw(error)
                    else:
                        requests = task.generator.send([pending.prediction() for pending in task.pending])
                task.pending = [PendingLogits(self.cache, request) for request in requests]
        except StopIteration:
            task.ended = True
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
        if self._waiting:  # The next task's prompt is pinned too, since an earlier task may have cached it already.
            pinned.update(self.cache.insert(one.start, one.tokens)[-1] for one in self._waiting[0].prefills)
        self.cache.evict(self.budget.cache_size, pinned)

    def _evict_all_unpinned(self) -> bool:
        """Returns whether that freed any memory."""
        before = self.cache.size
        self.cache.evict(0, self._pinned())
        return self.cache.size < before

    def _pinned(self) -> set[Node]:
        """The nodes that running tasks pin against eviction."""
        return {node for task in self._running for pending in task.pending for node in pending.pinned()}


def _within_lookahead_limit(tasks: Sequence[Task]) -> list[Task]:
    """The tasks to run in this step. A task whose lookahead would exceed the limit waits for a later step."""
    chosen = []
    lookahead: set[Node] = set()
    for task in tasks:
        more = {node for pending in task.pending for node in pending.lookahead} - lookahead
        if not lookahead or not more or len(lookahead) + len(more) <= _MAX_LOOKAHEAD:
            chosen.append(task)
            lookahead |= more
    return chosen


def _charge(tasks: Sequence[Task], computed: Computed, seconds: float) -> None:
    """Add the cost of one step's forward passes to the statistics of the tasks that needed them."""
    rows_of_each = [
        [node for one in task.pending for node in (one.nodes[-1], *one.lookahead) if node in computed.logits]
        for task in tasks
    ]
    sharers = Counter(node for rows in rows_of_each for node in rows)
    for task, rows in zip(tasks, rows_of_each, strict=True):
        stats = task.stats
        stats.rows += sum(1 / sharers[node] for node in rows)
        if stats.prefill is None and task.pending:
            prompt = task.pending[0].nodes
            stats.prefill = seconds
            stats.ran_encoder = computed.charge(prompt[0].parent)
            stats.prefilled_tokens = sum(map(computed.charge, prompt))
