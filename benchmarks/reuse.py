"""What the stored tree saves, on the default model."""

import random
from typing import Any

from benchmarks.engines import Measures
from benchmarks.tables import middle, ratio, table
from benchmarks.worker import Worker
from benchmarks.workload import MODELS
from decodecli import Workbench

PROMPTS = 20
HEAD_TOKENS = 600
OWN_TOKENS = 20
ANSWER_TOKENS = 8
OUTPUT_TOKENS = 200
LATE_STEP = 190


class Lasting:
    """One workbench, with the default cache. Every seed gives prompts that it has not read."""

    def __init__(self, model: str) -> None:
        self.bench = Workbench(model, device="cpu")

    def answer(self, seed: int, shared: bool) -> Measures:
        chance = random.Random(f"{seed} {shared}")
        heads = [_tokens(chance, HEAD_TOKENS) for _ in range(PROMPTS)]
        if shared:
            heads = heads[:1] * PROMPTS
        prompts = [head + _tokens(chance, OWN_TOKENS) for head in heads]
        outputs = self.bench.generate(prompts, **_exactly(ANSWER_TOKENS))
        return {"cached": sum(output.timing.cached_tokens or 0 for output in outputs)}

    def write(self, seed: int) -> Measures:
        prompt = f"Tell a story about the number {seed}."
        [self.output] = self.bench.generate(prompt, "top_p", seed=seed, **_exactly(OUTPUT_TOKENS))
        return {}

    def explain(self) -> Measures:
        assert self.bench.explain(self.output, LATE_STEP).reproduced
        return {}

    def branch(self) -> Measures:
        token = self.output.token_at(LATE_STEP)
        other = next(one for one in token.alternatives if one.id != token.id and "<|" not in one.text)
        assert len(self.bench.branch(self.output, LATE_STEP, other.text).tokens) == OUTPUT_TOKENS
        return {}


def reuse(rounds: int) -> None:
    worker = Worker(Lasting, MODELS["smollm2"])
    worker.call("write", -1)
    runs: dict[str, list[Measures]] = {name: [] for name in ("unrelated", "shared", "write", "explain", "branch")}
    for seed in range(rounds):
        runs["unrelated"].append(worker.call("answer", seed, False))
        runs["shared"].append(worker.call("answer", seed, True))
        runs["write"].append(worker.call("write", seed))
        runs["explain"].append(worker.call("explain"))
        runs["branch"].append(worker.call("branch"))
    worker.close()

    def row(title: str, name: str, against: str) -> list[str]:
        times = [f"{middle(runs[one]):.2f} s" for one in (name, against)]
        return [title, *times, f"{ratio(runs[against], runs[name]):.1f}x"]

    print("### Reuse\n")
    rows = [
        row(f"{PROMPTS} prompts that share {HEAD_TOKENS} tokens, against unrelated ones", "shared", "unrelated"),
        row(f"explain at step {LATE_STEP}, against the first run", "explain", "write"),
        row(f"a branch at step {LATE_STEP}, against the first run", "branch", "write"),
    ]
    table(["", "time", "against", "as fast"], rows)


def _tokens(chance: random.Random, count: int) -> list[int]:
    return [chance.randrange(100, 40_000) for _ in range(count)]


def _exactly(count: int) -> dict[str, Any]:
    return {"min_new_tokens": count, "max_new_tokens": count}
