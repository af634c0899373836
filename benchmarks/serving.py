"""The throughput of concurrent clients of `decode serve`, compared with one `generate` call on the same prompts."""

import http.client
import json
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from time import perf_counter
from typing import Any

from benchmarks import workload
from benchmarks.engines import Measures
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


def _stream_logprobs(port: int, prompt: str) -> list[float]:
    body = {"model": "top_p", "prompt": prompt, "stream": True, "logprobs": 1, **_KEYS}
    connection = http.client.HTTPConnection("127.0.0.1", port)
    connection.request("POST", "/v1/completions", json.dumps(body), {"Content-Type": "application/json"})
    chunks = [json.loads(line[6:]) for line in connection.getresponse() if line.startswith(b"data: {")]
    connection.close()
    return [logprob for chunk in chunks for logprob in chunk["choices"][0]["logprobs"]["token_logprobs"]]


def throughput(rounds: int) -> None:
    model = MODELS["smollm2"]
    worker = Worker(_Direct, model)
    command = [sys.executable, "-m", "decodecli", "serve", "-m", model, "--device", "cpu", "--port", "0"]
    direct = []
    served: list[Measures] = []
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server, ThreadPoolExecutor(CLIENTS) as pool:
        try:
            assert server.stderr is not None
            [port] = re.findall(r":(\d+)/v1", server.stderr.readline())
            for seed in range(rounds):
                prompts = [workload.passage(CLIENTS * seed + client, 2) for client in range(CLIENTS)]
                direct.append(worker.call("run", prompts))
                started = perf_counter()
                logprobs = list(pool.map(partial(_stream_logprobs, int(port)), prompts))
                served.append({"seconds": perf_counter() - started, "logprobs": logprobs})
        finally:
            server.terminate()
    assert [one["logprobs"] for one in served] == [one["logprobs"] for one in direct]
    assert worker.call("run", prompts[:3], True)["logprobs"] == served[-1]["logprobs"][:3]
    worker.close()

    speeds = [f"{CLIENTS * NEW_TOKENS / median_of(runs):.0f}" for runs in (served, direct)]
    print(f"### {CLIENTS} streaming clients, with scores bit-identical to generate's\n")
    table(["server, tokens/s", "one generate call, tokens/s", "ratio"], [[*speeds, f"{ratio(direct, served):.0%}"]])
