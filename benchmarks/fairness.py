"""How long a small request to `decode serve` waits beside a heavy one."""

import http.client
import json
import random
import string
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from socket import SHUT_RDWR
from statistics import median
from time import perf_counter, sleep
from typing import Any

from benchmarks.engines import Measures
from benchmarks.serving import post, server
from benchmarks.tables import table
from benchmarks.worker import Worker
from benchmarks.workload import MODELS
from decodecli import Workbench

_DELAYS = (0.05, 1.0)  # In seconds. The small request is sent this long after the heavy one, and after its last reply.
_TIMED_STEPS = 7


def _words(rng: random.Random) -> list[str]:
    return ["".join(rng.choices(string.ascii_lowercase, k=6)) for _ in range(6000)]


def _ids(rng: random.Random, count: int) -> list[int]:
    return rng.choices(range(100, 40_000), k=count)


# Each round's lists and prompts are new, so that nothing comes from a cache.
HEAVY: dict[str, Callable[[random.Random], dict[str, Any]]] = {
    "32 samples of 4,096 tokens": lambda rng: {"model": "sample", "n": 32},
    "64 beams": lambda rng: {"model": "beam", "num_beams": 64},
    "6,000 banned strings under beam": lambda rng: {"model": "beam", "banned_strings": _words(rng)},
    "6,000 bad words": lambda rng: {"bad_words": _words(rng)},
    "a prompt of 8,000 tokens": lambda rng: {"prompt": _ids(rng, 8000), "max_tokens": 64, "min_new_tokens": 64},
    "a regex that expands to a billion copies": lambda rng: {
        "model": "sample",
        "select": "vote",
        "answer": "regex:((a{999}){999}){999}",
    },
    "a 1 MB prompt with echo": lambda rng: {"prompt": "a b " * 250_000, "echo": True},
    "1,000 ids with echo, 20 logprobs and 128 samples": lambda rng: {
        "model": "sample",
        "prompt": _ids(rng, 1000),
        "echo": True,
        "logprobs": 20,
        "n": 128,
        "max_tokens": 1,
        "min_new_tokens": 1,
    },
}


def _heavy_body(name: str, seed: int) -> dict[str, Any]:
    rng = random.Random(f"{name}{seed}")
    return {"model": "greedy", "prompt": _ids(rng, 8), "max_tokens": 4096, "min_new_tokens": 4096} | HEAVY[name](rng)


class _Alone:
    def __init__(self, model: str) -> None:
        self.bench = Workbench(model, device="cpu")

    def step(self, body: dict[str, Any]) -> Measures:
        """The median time of the request's first steps, when it has the engine to itself."""
        keys = {"max_new_tokens": body.pop("max_tokens"), "num_return_sequences": body.pop("n", 1)}
        seconds = []
        with closing(self.bench.generate([body.pop("prompt")], body.pop("model"), **keys, **body)) as call:
            for _ in range(_TIMED_STEPS):
                call.poll()
                started = perf_counter()
                self.bench.step()
                seconds.append(perf_counter() - started)
        return {"step": median(seconds)}


def _small_request(port: int, rng: random.Random) -> float:
    started = perf_counter()
    with closing(post(port, {"model": "greedy", "prompt": _ids(rng, 8), "max_tokens": 4, "min_new_tokens": 4})) as sent:
        assert json.load(sent.getresponse())["usage"]["completion_tokens"] == 4
    return perf_counter() - started


def _refusal_time(connection: http.client.HTTPConnection, started: float) -> float | None:
    with suppress(OSError, http.client.HTTPException):  # The benchmark disconnects a request that was accepted.
        assert connection.getresponse().status in (400, 413)
        return perf_counter() - started
    return None


def _beside(port: int, body: dict[str, Any], rng: random.Random) -> tuple[float, float | None]:
    """The small request's longest wait, and the time until the heavy one was refused, if it was."""
    started = perf_counter()
    with closing(post(port, body)) as connection, ThreadPoolExecutor(1) as pool:
        socket = connection.sock
        refusal = pool.submit(_refusal_time, connection, started)
        waits = []
        for delay in _DELAYS:
            sleep(delay)
            waits.append(_small_request(port, rng))
        with suppress(OSError):
            socket.shutdown(SHUT_RDWR)
    return max(waits), refusal.result()


def waiting(rounds: int) -> None:
    model = MODELS["smollm2"]
    worker = Worker(_Alone, model)
    rng = random.Random(0)
    rows = []
    with server(model) as port:
        idle = median(_small_request(port, rng) for _ in range(5))
        for name in HEAVY:
            waits, refusals, steps = [], [], []
            for seed in range(rounds):
                wait, refusal = _beside(port, _heavy_body(name, seed), rng)
                waits.append(wait)
                if refusal is None:
                    _small_request(port, rng)  # By the time of its reply, the server has dropped the heavy request.
                    steps.append(worker.call("step", _heavy_body(name, seed))["step"])
                else:
                    refusals.append(refusal)
            if steps:
                worst = max(wait / step for wait, step in zip(waits, steps, strict=True))
                rows.append([name, f"{median(steps) * 1000:.0f} ms", f"{max(waits):.2f} s", f"{worst:.0f}"])
            else:
                rows.append([name, f"refused in {max(refusals) * 1000:.0f} ms", f"{max(waits):.2f} s", ""])
    worker.close()
    print(f"### The longest wait of a 4-token request, which takes {idle:.2f} s alone\n")
    table(["beside", "one step of that request", "wait", "in its steps"], rows)
