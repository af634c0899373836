"""The throughput of concurrent clients of `decode serve`, and the cost of streaming."""

import http.client
import json
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Any

from benchmarks import workload
from benchmarks.engines import Measures
from benchmarks.growth import save_small_model
from benchmarks.tables import median_of, ratio, table
from benchmarks.worker import Worker
from benchmarks.workload import MODELS, NEW_TOKENS
from decodecli import Workbench

CLIENTS = 16
_KEYS: dict[str, Any] = {"seed": 0, "min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}


class _Direct:
    def __init__(self, model: str) -> None:
        self.bench = Workbench(model, device="cpu")

    def run(self, prompts: list[str], isolate: bool = False) -> Measures:
        outputs = self.bench.generate(prompts, "top_p", chat=False, isolate=isolate, **_KEYS)
        return {"logprobs": [[token.logprob for token in output.tokens] for output in outputs]}


@contextmanager
def server(model: str) -> Iterator[int]:
    """Start `decode serve` on the loopback address, and give its port."""
    command = [sys.executable, "-m", "decodecli", "serve", "-m", model, "--device", "cpu", "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert process.stderr is not None
            [port] = re.findall(r":(\d+)/v1", process.stderr.readline())
            yield int(port)
        finally:
            process.terminate()


def post(port: int, body: dict[str, Any]) -> http.client.HTTPConnection:
    connection = http.client.HTTPConnection("127.0.0.1", port)
    connection.request("POST", "/v1/completions", json.dumps(body), {"Content-Type": "application/json"})
    return connection


def _stream_logprobs(port: int, prompt: str) -> list[float]:
    with closing(post(port, {"model": "top_p", "prompt": prompt, "stream": True, "logprobs": 1, **_KEYS})) as sent:
        chunks = [json.loads(line[6:]) for line in sent.getresponse() if line.startswith(b"data: {")]
    return [logprob for chunk in chunks for logprob in chunk["choices"][0]["logprobs"]["token_logprobs"]]


def throughput(rounds: int) -> None:
    model = MODELS["smollm2"]
    worker = Worker(_Direct, model)
    direct = []
    served: list[Measures] = []
    with server(model) as port, ThreadPoolExecutor(CLIENTS) as pool:
        for seed in range(rounds):
            prompts = [workload.passage(CLIENTS * seed + client, 2) for client in range(CLIENTS)]
            direct.append(worker.call("run", prompts))
            started = perf_counter()
            logprobs = list(pool.map(partial(_stream_logprobs, port), prompts))
            served.append({"seconds": perf_counter() - started, "logprobs": logprobs})
    assert [one["logprobs"] for one in served] == [one["logprobs"] for one in direct]
    assert worker.call("run", prompts[:3], True)["logprobs"] == served[-1]["logprobs"][:3]
    worker.close()

    speeds = [f"{CLIENTS * NEW_TOKENS / median_of(runs):.0f}" for runs in (served, direct)]
    print(f"### {CLIENTS} streaming clients, with scores bit-identical to generate's\n")
    table(["server, tokens/s", "one generate call, tokens/s", "ratio"], [[*speeds, f"{ratio(direct, served):.0%}"]])


def streaming(rounds: int) -> None:
    """On a small random model, so that the forward pass does not hide the server's own costs."""
    runs: dict[tuple[int, bool], list[Measures]] = {(n, stream): [] for n in (500, 4000) for stream in (False, True)}
    with tempfile.TemporaryDirectory() as folder:
        save_small_model(Path(folder))
        with server(folder) as port:
            for _ in range(rounds):
                for (length, stream), own in runs.items():
                    body = {"model": "sample", "prompt": "a", "max_tokens": length, "min_new_tokens": length}
                    started = perf_counter()
                    with closing(post(port, body | {"stream": stream})) as sent:
                        assert b'"length"' in sent.getresponse().read()
                    own.append({"seconds": perf_counter() - started})
    rows = [
        [f"{length:,}", f"{ratio(own, runs[length, False]):.2f}"] for (length, stream), own in runs.items() if stream
    ]
    print("### Streaming one output\n")
    table(["tokens", "time, relative to not streaming"], rows)
