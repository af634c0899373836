"""Feeding the engine from a stream of prompts, and giving out records in the order asked."""

import secrets
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass

from decodecli.decoding.job import Job
from decodecli.decoding.trace import Trace
from decodecli.engine.engine import Engine
from decodecli.errors import DecodeError
from decodecli.prompts.prompt import Prompt, numbered
from decodecli.records.output import Output
from decodecli.workbench.encoding import Truncation, encode, fit
from decodecli.workbench.order import Order
from decodecli.workbench.plan import Plan

MAX_BACKLOG = 1024  # jobs that may wait behind a slow one before we stop reading ahead

Watcher = Callable[[Iterator[tuple[Order, Job]]], None]


@dataclass(frozen=True)
class Batch:
    plans: Sequence[Plan]
    alternatives: int
    truncate: Truncation | None = None
    isolate: bool = False  # run each profile alone, so that its time is its own
    traced: bool = False  # keep the hypotheses that searches drop

    def run(self, engine: Engine, specs: Iterator[object], watch: Watcher | None = None) -> Generator[Output]:
        # A source that can say when it would block is read only when that stalls no job.
        ready = getattr(specs, "ready", lambda: True)
        groups, reading = self._groups(specs), True
        queue: deque[tuple[Order, list[Job]]] = deque()
        finished: deque[Output] = deque()
        failure: Exception | None = None
        try:
            while reading or queue:
                while reading and (not queue or (self._may_read_ahead(engine, len(queue)) and ready())):
                    try:
                        orders = next(groups)
                    except Exception as error:  # the caller's iterator ended or broke; finish what it gave us first
                        reading, failure = False, None if isinstance(error, StopIteration) else error
                        break
                    engine.submit([job for order in orders for job in order.jobs if not job.ended])
                    queue.extend((order, jobs) for order in orders for jobs in order.hand_over())
                engine.step()
                if watch:
                    watch((order, job) for order, jobs in queue for job in jobs)
                while queue and all(job.ended for job in reversed(queue[0][1])):
                    finished.extend(queue[0][0].outputs(queue[0][1]))
                    queue.popleft()
                    while finished:
                        yield finished.popleft()
        except KeyboardInterrupt:
            # Outputs that were only waiting their turn are not lost.
            yield from finished
            for order, jobs in queue:
                yield from order.outputs(jobs) if all(job.ended for job in jobs) else ()
            raise
        finally:
            engine.close()
        if failure:
            raise failure

    def _may_read_ahead(self, engine: Engine, backlog: int) -> bool:
        return engine.has_room and backlog < MAX_BACKLOG and not self.isolate

    def _groups(self, specs: Iterator[object]) -> Iterator[list[Order]]:
        """Orders that go to the engine together, and so share a prefill."""
        for prompt in numbered(specs):
            orders = self.orders(prompt)
            yield from ([order] for order in orders) if self.isolate else [orders]

    def orders(self, prompt: Prompt) -> list[Order]:
        # One for all profiles, so that they part only where their settings do.
        fresh_seed = secrets.randbits(32) if prompt.seed is None else prompt.seed
        unfinished = (
            plan
            for plan in self.plans
            if not all((plan.profile.name, at) in prompt.done for at in range(plan.profile.outputs))
        )
        return [self._order(prompt, plan, fresh_seed) for plan in unfinished]

    def _order(self, prompt: Prompt, plan: Plan, fresh_seed: int) -> Order:
        common, strategy = plan.profile.common, plan.profile.strategy
        order = Order(prompt, plan, fresh_seed if common.seed is None and strategy.samples else common.seed)
        try:
            order.encoded = fit(plan.model, encode(plan.model, prompt, common), common, self.truncate)
            task = plan.task(order.encoded, order.prefix, order.seed or 0, self.alternatives)
            saved = () if strategy.ranks_outputs or plan.profile.selection.select else prompt.done
            count = 1 if strategy.ranks_outputs else task.outputs
            samples = (sample for sample in range(count) if (plan.profile.name, sample) not in saved)
            order.jobs = [Job(task, sample, Trace() if self.traced else None) for sample in samples]
        except DecodeError as error:
            order.error = str(error)
        return order
