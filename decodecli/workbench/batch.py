"""Feeding the engine from a stream of prompts, and giving out records in the order asked."""

import secrets
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass, replace

from decodecli.core.engine import Engine
from decodecli.core.job import Job
from decodecli.errors import DecodeError
from decodecli.prompts.prompt import Prompt, to_prompt
from decodecli.records import Output
from decodecli.workbench.encoding import Truncation, encode
from decodecli.workbench.order import Order
from decodecli.workbench.plan import Plan

MAX_BACKLOG = 1024  # jobs that may wait behind a slow one before we stop reading ahead

Watcher = Callable[[Sequence[tuple[Order, Job]]], None]


@dataclass(frozen=True)
class Batch:
    plans: Sequence[Plan]
    alternatives: int
    truncate: Truncation | None = None

    def run(self, engine: Engine, specs: Iterator[object], watch: Watcher | None = None) -> Generator[Output]:
        # A source that can say when it would block is read only when that stalls no job.
        ready = getattr(specs, "ready", lambda: True)
        prompts, reading = _prompts(specs), True
        queue: deque[tuple[Order, Job | None]] = deque()
        failure: Exception | None = None
        try:
            while reading or queue:
                while reading and engine.has_room and len(queue) < MAX_BACKLOG and (not queue or ready()):
                    try:
                        orders = self.orders(next(prompts))
                    except Exception as error:  # the caller's iterator ended or broke; finish what it gave us first
                        reading, failure = False, None if isinstance(error, StopIteration) else error
                        break
                    queue.extend((order, job) for order in orders for job in order.jobs or [None])
                    engine.submit([job for order in orders for job in order.jobs if not job.ended])
                engine.step()
                if watch:
                    watch([(order, job) for order, job in queue if job])
                while queue and (queue[0][1] is None or queue[0][1].ended):
                    order, job = queue.popleft()
                    yield from order.outputs(job) if job else [order.refusal()]
        finally:
            engine.close()
        if failure:
            raise failure

    def orders(self, prompt: Prompt) -> list[Order]:
        fresh_seed = secrets.randbits(32)  # one for all profiles, so that they part only where their settings do
        return [self._order(prompt, plan, fresh_seed) for plan in self.plans]

    def _order(self, prompt: Prompt, plan: Plan, fresh_seed: int) -> Order:
        common, strategy = plan.profile.common, plan.profile.strategy
        order = Order(prompt, plan, fresh_seed if common.seed is None and strategy.samples else common.seed)
        try:
            if prompt.error:
                raise DecodeError(prompt.error)
            order.encoded = encode(plan.model, prompt, common, self.truncate)
            task = plan.task(order.encoded, order.prefix, order.seed or 0, self.alternatives)
            order.jobs = [Job(task, sample) for sample in range(1 if strategy.ranks_outputs else task.outputs)]
        except DecodeError as error:
            order.error = str(error)
        return order


def _prompts(specs: Iterator[object]) -> Iterator[Prompt]:
    seen: set[str] = set()
    for position, spec in enumerate(specs, 1):
        prompt = to_prompt(spec, position)
        if prompt.id in seen and not prompt.error:
            prompt = replace(prompt, error=f"the id {prompt.id!r} is repeated; give each prompt its own")
        seen.add(prompt.id)
        yield prompt
