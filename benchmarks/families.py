"""Compares Pythia on each runner with GPT-2, and measures how the torch back end scales with the number of prompts."""

import os
import random
import tempfile
from pathlib import Path

from benchmarks import workload
from benchmarks.engines import Measures
from benchmarks.tables import median_of, ratio, table
from benchmarks.worker import Worker
from benchmarks.workload import MODELS, NEW_TOKENS, PROMPT_TOKENS

_PYTHIA = "EleutherAI/pythia-160m"
_PROMPT_COUNTS = (16, 160)
_LONG_PROMPT = 400


class _SixStrategies:
    def __init__(self, setup: str) -> None:
        """`setup` holds a model and a runner, separated by a space. A third word, `torch`, turns the kernel off."""
        model, runner, *back_end = setup.split()
        os.environ["DECODE_KERNEL"] = "0" if back_end else "1"
        from decodecli import Workbench

        self.bench = Workbench(model, device="cpu", runner=runner, cache_size=0)

    def run(self, seed: int) -> Measures:
        from decodecli.profiles.files import MAIN_SIX

        ids = [piece.id for piece in self.bench.tokenize(workload.passage(seed))][:PROMPT_TOKENS]
        list(self.bench.generate([ids], MAIN_SIX, seed=0, min_new_tokens=NEW_TOKENS, max_new_tokens=NEW_TOKENS))
        return {}


def pythia(rounds: int) -> None:
    setups = {
        "GPT-2": f"{MODELS['gpt2']} fast",
        "Pythia-160M": f"{_PYTHIA} fast",
        "Pythia-160M, generic runner": f"{_PYTHIA} generic",
        "Pythia-160M, generic runner without the kernel": f"{_PYTHIA} generic torch",
    }
    workers = {title: Worker(_SixStrategies, setup) for title, setup in setups.items()}
    runs: dict[str, list[Measures]] = {title: [] for title in setups}
    for seed in range(rounds):
        for title, worker in workers.items():
            runs[title].append(worker.call("run", seed))
    for worker in workers.values():
        worker.close()
    rows = [[title, f"{median_of(own):.2f} s", f"{ratio(own, runs['GPT-2']):.2f}"] for title, own in runs.items()]
    print("### Other models and runners\n")
    table(["six strategies on", "time", "relative to GPT-2"], rows)


class _TorchBackEnd:
    def __init__(self, family: str) -> None:
        os.environ["DECODE_KERNEL"] = "0"
        from decodecli import Workbench
        from decodecli.models.tiny_models import TinyModel

        with tempfile.TemporaryDirectory() as folder:
            TinyModel(family, Path(folder))
            self.bench = Workbench(folder, device="cpu", cache_size=0)
        assert self.bench.runtime["backend"] == "torch"

    def run(self, count: int) -> Measures:
        rng = random.Random(count)
        prompts = [rng.choices(range(3, 2000), k=_LONG_PROMPT) for _ in range(count)]
        list(self.bench.generate(prompts, min_new_tokens=16, max_new_tokens=16))
        return {}


def torch_scaling(rounds: int) -> None:
    worker = Worker(_TorchBackEnd, "llama")
    worker.call("run", 2)
    few, many = zip(*([worker.call("run", count) for count in _PROMPT_COUNTS] for _ in range(rounds)), strict=True)
    worker.close()
    print(f"### The torch back end, on a tiny model and unrelated prompts of {_LONG_PROMPT} tokens\n")
    row = [f"{median_of(few):.2f} s", f"{median_of(many):.2f} s", f"{ratio(many, few):.1f}"]
    table([*(f"{count} prompts" for count in _PROMPT_COUNTS), "ratio"], [row])
