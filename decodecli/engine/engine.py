"""The only step loop: admit waiting jobs, run one forward pass for all of them, let each choose."""

import re
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from time import perf_counter

from decodecli.decoding.algorithm import Search
from decodecli.decoding.branch import Branch
from decodecli.decoding.job import Job
from decodecli.engine import memory
from decodecli.errors import StepError, first_line
from decodecli.models.runners.contract import Feed, Node, Runner


@dataclass(eq=False)
class _Prompt:
    """Kept alive by the jobs that have yet to start from it, so that it is prefilled once."""

    feed: Feed
    size: float  # bytes
    node: Node | None = None
    seconds: float = 0.0


@dataclass(eq=False)
class _Running:
    job: Job
    search: Search
    prompt: _Prompt | None  # until the job has its first logits
    layers: frozenset[int]
    sizes: dict[object, float]  # bytes that it may come to hold, by owner, so that a shared prompt counts once
    started: float = field(default_factory=perf_counter)
    wanted: list[tuple[Branch, Feed]] = field(default_factory=list)


@dataclass
class Counts:
    passes: int = 0
    rows: int = 0


class Engine:
    def __init__(self, runner: Runner, batch_size: int, counts: Counts, free_bytes: float) -> None:
        self._runner = runner
        self._batch_size = batch_size
        self._counts = counts
        self._free_bytes = free_bytes
        self._waiting: deque[tuple[Job, _Prompt]] = deque()
        self._running: list[_Running] = []
        self._demand = 0  # rows that all running and waiting jobs could ask for

    @property
    def has_room(self) -> bool:
        return self._demand < self._batch_size

    def submit(self, jobs: Sequence[Job]) -> None:
        """Queue jobs. Those that start from the same tokens share one prefill."""
        groups: dict[tuple[tuple[int, ...], ...], list[Job]] = {}
        for job in jobs:
            groups.setdefault((job.task.start, job.task.source), []).append(job)
        for (start, source), group in groups.items():
            layers = frozenset().union(*(job.task.strategy.hidden_layers for job in group))
            prompt = _Prompt(
                Feed(start, source=source, layers=layers), memory.prompt_bytes(group[0].task, self._runner.shape)
            )
            self._waiting.extend((job, prompt) for job in group)
        self._demand += sum(job.task.rows for job in jobs)

    def step(self) -> None:
        self._admit()
        rows: dict[tuple[int, ...], list[tuple[_Running, Branch, Feed]]] = {}
        for running in self._running:
            for branch, feed in running.wanted:
                edge = (id(feed),) if feed.state is None else (id(feed.state), *feed.tokens)
                rows.setdefault(edge, []).append((running, branch, feed))

        started = perf_counter()
        nodes = self.forward([_merge([feed for _, _, feed in askers]) for askers in rows.values()])
        seconds = perf_counter() - started

        for askers, node in zip(rows.values(), nodes, strict=True):
            for running, branch, _ in askers:
                running.job.clock.rows += 1 / len(askers)
                if isinstance(node, StepError):
                    running.job.error = f"step {branch.length + 1}: {node}"
                    continue
                branch.prediction = node
                if running.prompt:
                    running.prompt.node, running.prompt.seconds = node, seconds
        self._running = [running for running in self._running if self._resume(running)]

    def close(self) -> None:
        """Drop all unfinished work, and with it every hold on the cache."""
        for running in self._running:
            running.search.close()
            for branch, _ in running.wanted:
                branch.prediction = None
            running.wanted, running.prompt = [], None
        self._running.clear()
        self._waiting.clear()
        self._demand = 0

    def _admit(self) -> None:
        if not self._waiting:
            return
        rows = sum(running.job.task.rows for running in self._running)
        held = {owner: size for running in self._running for owner, size in running.sizes.items()}
        while self._waiting:
            job, prompt = self._waiting[0]
            strategy, shape = job.task.strategy, self._runner.shape
            own = memory.step_bytes(job.task, shape) + memory.output_bytes(job.task, shape)
            sizes: dict[object, float] = {prompt.feed: prompt.size, job: own}
            if rows and (rows + job.task.rows > self._batch_size or sum((held | sizes).values()) > self._free_bytes):
                return
            self._waiting.popleft()
            running = _Running(job, strategy.search(job, job.root), prompt, strategy.hidden_layers, sizes)
            running.wanted = [(branch, prompt.feed) for branch in next(running.search)]
            if prompt.node:
                job.root.prediction = prompt.node
                running.started -= prompt.seconds
            if not prompt.node or self._resume(running):
                self._running.append(running)
                rows += job.task.rows
                held |= sizes

    def forward(self, feeds: Sequence[Feed]) -> list[Node | StepError]:
        """A node for each feed, or why there is none."""
        if len(feeds) > self._batch_size:
            chunks = (feeds[at : at + self._batch_size] for at in range(0, len(feeds), self._batch_size))
            return [node for chunk in chunks for node in self.forward(chunk)]
        if not feeds:
            return []
        try:
            nodes = self._runner.forward(feeds)
        except (MemoryError, RuntimeError, IndexError) as error:
            full = isinstance(error, MemoryError) or re.search("out of memory|allocate memory", str(error))
            cause = "out of memory; lower --batch-size or max_new_tokens" if full else first_line(error)
        else:
            self._counts.passes += 1
            self._counts.rows += len(feeds)
            return list(nodes)
        # Fewer rows may fit in memory, and a row that breaks the model must not take the others with it.
        if len(feeds) == 1:
            return [StepError(f"the model failed: {cause}")]
        return self.forward(feeds[: len(feeds) // 2]) + self.forward(feeds[len(feeds) // 2 :])

    def _resume(self, running: _Running) -> bool:
        """Let a job choose from the logits that it asked for. False once it has ended."""
        job, lent = running.job, [branch for branch, _ in running.wanted]
        if running.prompt:
            job.clock.prefill = running.prompt.seconds
        running.wanted, running.prompt = [], None
        try:
            if job.error is None:
                branches = next(running.search)
                running.wanted = [(branch, _edge(branch, running.layers)) for branch in branches]
                # Several branches are candidates; only what they grew from is settled.
                job.leader = branches[0] if len(branches) == 1 else branches[0].parent or job.root
        except StopIteration as done:
            job.results = done.value
        except StepError as error:
            job.error = f"{error} (dtype {self._runner.dtype})"
        finally:
            for branch in lent:
                branch.prediction = None

        job.clock.total = perf_counter() - running.started
        if job.clock.first_token is None and (job.leader.length or job.results):
            job.clock.first_token = job.clock.total
        if not running.wanted:
            running.search.close()
            self._demand -= job.task.rows
        return bool(running.wanted)


def _edge(branch: Branch, layers: frozenset[int]) -> Feed:
    assert branch.parent is not None, "the root is yielded once, first"
    return Feed((branch.choice.token,), branch.parent.node.state, layers=layers)


def _merge(feeds: Sequence[Feed]) -> Feed:
    """One feed that serves every job asking for the same edge."""
    first, layers = feeds[0], frozenset().union(*(feed.layers for feed in feeds))
    return first if layers == first.layers else Feed(first.tokens, first.state, first.source, layers)
