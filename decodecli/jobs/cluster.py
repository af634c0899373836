"""Spreading prompts over Ray workers, each of which loads its models once."""

import math
import os
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

from decodecli.errors import DecodeError, RunError, first_line
from decodecli.jobs import local_ray
from decodecli.jobs.chunks import is_ready, rows_of, take
from decodecli.jobs.model_pool import ModelPool
from decodecli.models.kernel import default_threads
from decodecli.profiles.profile import Profile
from decodecli.prompts.prompt import Prompt
from decodecli.records.output import Output
from decodecli.records.usage import Usage

_RETRIES = 3  # Of one parcel of prompts, in case it is what kills the worker.
_ROWS_IN_A_PARCEL = 64
_PARCELS_FOR_EACH_WORKER = 4  # At least, so that the workers end at about the same time.


class _Decoded(NamedTuple):
    outputs: list[Output]
    usage: Usage
    runtimes: dict[str, dict[str, Any]]


class _Worker:
    def __init__(self, arguments: Mapping[str, Any], threads: int) -> None:
        os.environ["OMP_NUM_THREADS"] = str(threads)
        self._lineup = ModelPool(arguments)

    def decode(self, prompts: list[Prompt], profiles: Sequence[Profile], **options: Any) -> _Decoded | DecodeError:
        """Ray would wrap an error that is raised in a traceback, so one meant for the user is returned."""
        before = self._lineup.usage
        try:
            outputs = list(self._lineup.generate(prompts, profiles, **options))
        except DecodeError as error:
            return error
        return _Decoded(outputs, self._lineup.usage.since(before), self._lineup.runtimes)


class Cluster:
    """It stands in for a `Lineup`, with the same `generate`, `runtimes` and `usage`."""

    def __init__(self, ray: Any, arguments: Mapping[str, Any], workers: int | None) -> None:
        resources = ray.cluster_resources()
        nodes = sum(node["Alive"] for node in ray.nodes())
        cpus = resources.get("CPU", 1)
        gpus = 0 if arguments["device"] == "cpu" else resources.get("GPU", 0)
        count = workers or int(gpus) or max(nodes, 2)
        share = {"num_cpus": _whole_or_part(cpus / count), "num_gpus": min(_whole_or_part(gpus / count), 1)}
        if gpus or nodes > 1:
            share["num_cpus"] = 0  # So every worker finds a place, however the cores are spread.
        remote = ray.remote(max_restarts=-1, max_task_retries=_RETRIES, scheduling_strategy="SPREAD", **share)(_Worker)
        self._ray = ray
        self._workers = [remote.remote(arguments, max(int(cpus / count), 1)) for _ in range(count)]
        self.usage = Usage()
        self.runtimes: dict[str, dict[str, Any]] = {}

    def generate(
        self, prompts: Iterator[Prompt], profiles: Sequence[Profile], *, watch: object = None, **options: Any
    ) -> Generator[Output]:
        """Bad settings raise here, from a worker that is given no prompts. Workers show `watch` nothing."""
        with self._failures():
            self._unpack(self._ray.get(self._workers[0].decode.remote([], profiles, **options)))
        return self._spread(prompts, profiles, options)

    def _spread(self, prompts: Iterator[Prompt], profiles: Sequence[Profile], options: Any) -> Generator[Output]:
        from ray.util import ActorPool

        size = self._parcel_size(getattr(prompts, "total", None), profiles)
        pool: Any = ActorPool(self._workers * 2)  # Each is listed twice, so that it has its next parcel waiting.
        with self._failures():
            while True:
                while pool.has_free() and (is_ready(prompts) or not pool.has_next()):
                    parcel = take(prompts, size)
                    if not parcel:
                        break
                    pool.submit(lambda worker, some: worker.decode.remote(some, profiles, **options), parcel)
                if not pool.has_next():
                    return
                yield from self._unpack(pool.get_next())

    def _parcel_size(self, prompts: int | None, profiles: Sequence[Profile]) -> int:
        size = _ROWS_IN_A_PARCEL // rows_of(profiles)
        if prompts:
            size = min(size, math.ceil(prompts / (_PARCELS_FOR_EACH_WORKER * len(self._workers))))
        return max(size, 1)

    def _unpack(self, result: _Decoded | DecodeError) -> list[Output]:
        if isinstance(result, DecodeError):
            raise result
        passes = self.usage.passes + result.usage.passes
        rows = self.usage.rows + result.usage.rows
        self.usage = replace(result.usage, passes=passes, rows=rows)
        self.runtimes |= result.runtimes
        return result.outputs

    @contextmanager
    def _failures(self) -> Iterator[None]:
        try:
            yield
        except self._ray.exceptions.RayError as error:
            cause = first_line(getattr(error, "cause", None) or error)
            raise RunError(
                f"a Ray worker kept failing: {cause}", "what is finished is saved, so try --resume"
            ) from None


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


def _whole_or_part(amount: float) -> float:
    """Ray takes whole numbers above 1."""
    return math.floor(amount) or math.floor(amount * 100) / 100
