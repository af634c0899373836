"""Spreading prompts over Ray workers, each of which loads its models once."""

import math
import os
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import Any, NamedTuple

from decodecli.errors import DecodeError, RunError, first_line
from decodecli.jobs import local_ray
from decodecli.jobs.chunks import is_ready, next_chunk, sequences_per_prompt
from decodecli.jobs.model_pool import ModelPool
from decodecli.models.kernel import default_threads
from decodecli.profiles import catalog
from decodecli.profiles.profile import Profile
from decodecli.prompts.prompt import Prompt
from decodecli.records.output import Output, Usage

_RETRIES = 3  # Retries are limited, because the chunk itself may be what kills the worker.
# A worker that cannot be reached gets about two minutes, in which Ray declares its node dead and restarts it elsewhere.
_UNREACHABLE_RETRIES = 20
_RETRY_SECONDS = 5
_SEQUENCES_PER_CHUNK = 64
_MIN_CHUNKS_PER_WORKER = 4  # Several chunks each let the workers finish at about the same time.


class _Decoded(NamedTuple):
    outputs: list[Output]
    usage: Usage
    runtimes: dict[str, dict[str, Any]]


class _Worker:
    def __init__(self, arguments: Mapping[str, Any], threads: int, plugins: Mapping[Path, str]) -> None:
        os.environ["OMP_NUM_THREADS"] = str(threads)
        for path, source in plugins.items():
            catalog.load_plugin(path, source)
        self._models = ModelPool(arguments)

    def decode(
        self, prompts: list[Prompt] | None, profiles: Sequence[Profile], **options: Any
    ) -> _Decoded | DecodeError:
        """Decode a chunk, or with None only check the profiles. Ray would wrap a raised error, so it is returned."""
        before = self._models.usage
        try:
            if prompts is None:
                self._models.check(profiles)
            outputs = list(self._models.generate(prompts, profiles, **options)) if prompts else []
        except DecodeError as error:
            return error
        return _Decoded(outputs, self._models.usage.since(before), self._models.runtimes)


class Cluster:
    """A replacement for `ModelPool` that runs on Ray, with the same `check`, `generate`, `runtimes` and `usage`."""

    def __init__(self, ray: Any, arguments: Mapping[str, Any], workers: int | None) -> None:
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        resources = ray.cluster_resources()
        nodes = [node["NodeID"] for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
        cpus = resources.get("CPU", 1)
        gpus = 0 if arguments["device"] == "cpu" else resources.get("GPU", 0)
        count = workers or int(gpus) or max(len(nodes), 2)
        share = {"num_cpus": _round_share(cpus / count), "num_gpus": min(_round_share(gpus / count), 1)}
        if gpus or len(nodes) > 1:
            share["num_cpus"] = 0  # Reserving no cores lets every worker be placed, however the cores are spread.
        # Ray's SPREAD may put workers that reserve nothing on one node. A soft affinity lets them leave a dead node.
        places = [NodeAffinitySchedulingStrategy(node, soft=True) for node in nodes if not gpus] or ["SPREAD"]
        remote = ray.remote(max_restarts=-1, max_task_retries=_RETRIES, **share)(_Worker)
        self._ray = ray
        self._workers = [
            remote.options(scheduling_strategy=place).remote(
                arguments, max(int(cpus / count), 1), catalog.plugin_sources
            )
            for place in islice(cycle(places), count)
        ]
        self.usage = Usage()
        self.runtimes: dict[str, dict[str, Any]] = {}

    def check(self, profiles: Sequence[Profile]) -> None:
        submit = partial(self._workers[0].decode.remote, None, profiles)
        self._unpack(self._result(submit(), submit))

    def generate(
        self, prompts: Iterator[Prompt], profiles: Sequence[Profile], *, watch: object = None, **options: Any
    ) -> Generator[Output]:
        """`watch` is never called, since the outputs are made in other processes."""
        size = max(_SEQUENCES_PER_CHUNK // sequences_per_prompt(profiles), 1)
        if total := getattr(prompts, "total", None):
            size = min(size, math.ceil(total / (_MIN_CHUNKS_PER_WORKER * len(self._workers))))
        free = deque(self._workers * 2)  # Each worker is listed twice, so that its next chunk is queued.
        pending: deque[tuple[Any, Any, Callable[[], Any]]] = deque()  # Each worker, its task, and how to repeat it.
        while True:
            while free and (is_ready(prompts) or not pending) and (chunk := next_chunk(prompts, size)):
                worker = free.popleft()
                submit = partial(worker.decode.remote, chunk, profiles, **options)
                pending.append((worker, submit(), submit))
            if not pending:
                return
            worker, task, repeat = pending.popleft()
            yield from self._unpack(self._result(task, repeat))
            free.append(worker)

    def _result(self, task: Any, submit: Callable[[], Any]) -> _Decoded | DecodeError:
        """Wait for a task. Ray's own retries end before it notices that a node has died, so this keeps trying."""
        errors = self._ray.exceptions
        for _ in range(_UNREACHABLE_RETRIES):
            try:
                result: _Decoded | DecodeError = self._ray.get(task)
                return result
            except errors.RayError as error:
                cause = first_line(getattr(error, "cause", None) or error)
                if not isinstance(error, errors.ActorUnavailableError):
                    break
            time.sleep(_RETRY_SECONDS)
            task = submit()
        raise RunError(f"a Ray worker kept failing: {cause}", "finished work is saved, so try --resume")

    def _unpack(self, result: _Decoded | DecodeError) -> list[Output]:
        if isinstance(result, DecodeError):
            raise result
        # The counts add up over all workers. The other figures are those of the latest worker to report.
        passes = self.usage.passes + result.usage.passes
        rows = self.usage.rows + result.usage.rows
        self.usage = replace(result.usage, passes=passes, rows=rows)
        self.runtimes |= result.runtimes
        return result.outputs


@contextmanager
def cluster(address: str, arguments: Mapping[str, Any], workers: int | None) -> Iterator[Cluster]:
    try:
        ray = local_ray.connect(address, default_threads())
    except (OSError, ValueError, RuntimeError, ImportError, AttributeError) as error:
        verb = "start" if address == local_ray.LOCAL else "reach"
        raise DecodeError(f"cannot {verb} Ray: {first_line(error)}") from None
    try:
        yield Cluster(ray, arguments, workers)
    finally:
        ray.shutdown()


def _round_share(amount: float) -> float:
    """Round a worker's share of a resource down. Ray accepts fractions only below 1."""
    return math.floor(amount) or math.floor(amount * 100) / 100
