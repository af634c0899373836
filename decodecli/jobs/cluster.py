"""Spreading prompts over Ray workers, each of which loads the model once."""

import math
import os
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import Any

from decodecli.engine.engine import Counts
from decodecli.errors import DecodeError, RunError, first_line
from decodecli.jobs import local_ray
from decodecli.models.kernel import default_threads
from decodecli.profiles.profile import Profile
from decodecli.prompts.prompt import Prompt
from decodecli.records.output import Output
from decodecli.workbench.workbench import Workbench

_RETRIES = 3  # of one parcel of prompts, in case it is what kills the worker
_ROWS_IN_A_PARCEL = 64


class _Worker:
    def __init__(self, model: Mapping[str, Any], threads: int) -> None:
        os.environ["OMP_NUM_THREADS"] = str(threads)
        self._model = model
        self._bench: Workbench | None = None

    def decode(self, prompts: list[Prompt], profiles: Sequence[Profile], **options: Any) -> Any:
        """Ray would wrap an error that is raised in a traceback, so one meant for the user is returned."""
        try:
            bench = self._bench = self._bench or Workbench(**self._model)
            bench._counts = Counts()
            outputs = list(bench.generate(prompts, profiles, **options))
        except DecodeError as error:
            return error
        return outputs, bench._counts, bench._model.runtime, bench._model.load_seconds


class Cluster:
    def __init__(self, ray: Any, model: Mapping[str, Any], workers: int | None) -> None:
        resources, nodes = ray.cluster_resources(), sum(node["Alive"] for node in ray.nodes())
        cpus, gpus = resources.get("CPU", 1), 0 if model["device"] == "cpu" else resources.get("GPU", 0)
        count = workers or int(gpus) or max(nodes, 2)
        share = {"num_cpus": _whole_or_part(cpus / count), "num_gpus": min(_whole_or_part(gpus / count), 1)}
        if gpus or nodes > 1:  # so that every worker finds a place, however the cores are spread
            share["num_cpus"] = 0
        remote = ray.remote(max_restarts=-1, max_task_retries=_RETRIES, scheduling_strategy="SPREAD", **share)(_Worker)
        self._ray = ray
        self._workers = [remote.remote(model, max(int(cpus / count), 1)) for _ in range(count)]
        self.counts, self.load_seconds = Counts(), 0.0
        self.runtime: dict[str, Any] = {}

    def generate(self, prompts: Iterator[Prompt], profiles: Sequence[Profile], **options: Any) -> Generator[Output]:
        """As `Workbench.generate`. Bad settings raise here, from a first worker that is given no prompts."""
        with self._failures():
            self._unpack(self._ray.get(self._workers[0].decode.remote([], profiles, **options)))
        return self._spread(prompts, profiles, options)

    def _spread(self, prompts: Iterator[Prompt], profiles: Sequence[Profile], options: Any) -> Generator[Output]:
        from ray.util import ActorPool

        rows = sum(max(one.strategy.rows(1), one.common.num_return_sequences) for one in profiles)
        few = math.ceil((getattr(prompts, "total", None) or 10**9) / (4 * len(self._workers)))
        size, ready = max(min(_ROWS_IN_A_PARCEL // rows, few), 1), getattr(prompts, "ready", lambda: True)
        pool: Any = ActorPool(self._workers * 2)  # twice, so that each has its next parcel waiting
        with self._failures():
            while True:
                while pool.has_free() and (ready() or not pool.has_next()) and (parcel := list(islice(prompts, 1))):
                    while len(parcel) < size and ready() and (more := next(prompts, None)):
                        parcel.append(more)
                    pool.submit(lambda worker, some: worker.decode.remote(some, profiles, **options), parcel)
                if not pool.has_next():
                    return
                yield from self._unpack(pool.get_next())

    def _unpack(self, result: Any) -> list[Output]:
        if isinstance(result, DecodeError):
            raise result
        outputs, counts, self.runtime, self.load_seconds = result
        self.counts.passes += counts.passes
        self.counts.rows += counts.rows
        return list(outputs)

    @contextmanager
    def _failures(self) -> Iterator[None]:
        try:
            yield
        except self._ray.exceptions.RayError as error:
            cause = first_line(getattr(error, "cause", None) or error)
            raise RunError(f"a Ray worker kept failing: {cause}; what is finished is saved, so try --resume") from None


@contextmanager
def cluster(address: str, model: Mapping[str, Any], workers: int | None) -> Iterator[Cluster]:
    try:
        ray = local_ray.connect(address, default_threads())
    except (OSError, ValueError, RuntimeError, ImportError, AttributeError) as error:
        raise DecodeError(
            f"cannot {'start' if address == local_ray.LOCAL else 'reach'} Ray: {first_line(error)}"
        ) from None
    try:
        yield Cluster(ray, model, workers)
    finally:
        ray.shutdown()


def _whole_or_part(amount: float) -> float:
    """Ray takes whole numbers above 1."""
    return math.floor(amount) or math.floor(amount * 100) / 100
