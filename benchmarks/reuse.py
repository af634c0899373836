"""The time that the prefix cache saves, on the default model."""

import random
from typing import Any

from benchmarks.engines import Measures
from benchmarks.tables import median_of, ratio, table
from benchmarks.worker import Worker
from benchmarks.workload import MODELS
from decodecli import Workbench

PROMPTS = 20
START_TOKENS = 600
OWN_TOKENS = 20
ANSWER_TOKENS = 8
OUTPUT_TOKENS = 200
LATE_STEP = 190


class WithPrefixCache:
    """One workbench with the default prefix cache. Each seed gives prompts that are not cached yet."""

    def __init__(self, model: str) -> None:
        self.bench = Workbench(model, device="cpu")

    def answer(self, seed: int, shared: bool) -> Measures:
        rng = random.Random(f"{seed} {shared}")
        starts = [_tokens(rng, START_TOKENS) for _ in range(PROMPTS)]
        if shared:
            starts = starts[:1] * PROMPTS
        prompts = [start + _tokens(rng, OWN_TOKENS) for start in starts]
        outputs = self.bench.generate(prompts, **_exactly(ANSWER_TOKENS))
        return {"cached": sum(output.timing.cached_tokens or 0 for output in outputs)}

    def generate(self, seed: int) -> Measures:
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
    worker = Worker(WithPrefixCache, MODELS["smollm2"])
    worker.call("generate", -1)
    runs: dict[str, list[Measures]] = {name: [] for name in ("unrelated", "shared", "generate", "explain", "branch")}
    for seed in range(rounds):
        runs["unrelated"].append(worker.call("answer", seed, False))
        runs["shared"].append(worker.call("answer", seed, True))
        runs["generate"].append(worker.call("generate", seed))
        runs["explain"].append(worker.call("explain"))
        runs["branch"].append(worker.call("branch"))
    worker.close()

    def row(title: str, name: str, baseline_title: str, baseline: str) -> list[str]:
        time, baseline_time = (f"{median_of(runs[one]):.2f} s" for one in (name, baseline))
        return [title, time, baseline_title, baseline_time, f"{ratio(runs[baseline], runs[name]):.1f}x"]

    print("### What the prefix cache saves\n")
    rows = [
        row(f"{PROMPTS} prompts that share {START_TOKENS} tokens", "shared", "unrelated prompts", "unrelated"),
        row(f"explain at step {LATE_STEP}", "explain", "generating the output", "generate"),
        row(f"a branch at step {LATE_STEP}", "branch", "generating the output", "generate"),
    ]
    table(["task", "time", "compared with", "its time", "speed-up"], rows)


def _tokens(rng: random.Random, count: int) -> list[int]:
    return [rng.randrange(100, 40_000) for _ in range(count)]


def _exactly(count: int) -> dict[str, Any]:
    return {"min_new_tokens": count, "max_new_tokens": count}
