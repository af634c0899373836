"""Running an engine, or a whole command, in another process."""

import multiprocessing
import os
import resource
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from time import perf_counter, sleep
from typing import Any

from benchmarks.engines import Measures

_RSS_UNIT = 1 if sys.platform == "darwin" else 1024  # The unit of ru_maxrss, in bytes.
_engine: list[Any] = []


class Worker:
    def __init__(self, engine: Callable[[str], Any], model: str) -> None:
        self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self._pool.submit(_start, engine, model).result()

    def call(self, method: str, *arguments: Any) -> Measures:
        sleep(0.3)  # Wait for the previous engine's threads to stop spinning.
        return self._pool.submit(_call, method, arguments).result()

    def close(self) -> None:
        self._pool.shutdown()


def _start(engine: Callable[[str], Any], model: str) -> None:
    _engine.append(engine(model))


def _call(method: str, arguments: tuple[Any, ...]) -> Measures:
    started = perf_counter()
    measures: Measures = getattr(_engine[0], method)(*arguments)
    seconds = perf_counter() - started
    return measures | {"seconds": seconds, "memory": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * _RSS_UNIT}


def whole_process(*arguments: str) -> Measures:
    started = perf_counter()
    with subprocess.Popen(
        [sys.executable, *arguments], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise RuntimeError(f"{arguments} failed")
    return {"seconds": perf_counter() - started, "memory": usage.ru_maxrss * _RSS_UNIT}
