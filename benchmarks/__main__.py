"""Prints the tables of docs/performance.md, in Markdown."""

import argparse
import importlib.metadata
import os
import platform
from collections.abc import Callable
from functools import partial
from pathlib import Path

from benchmarks import (
    classify,
    diff,
    exploring,
    fairness,
    families,
    gguf,
    growth,
    methods,
    outcomes,
    peers,
    reuse,
    sampler,
    serving,
    shots,
)
from benchmarks.workload import LARGE_MODEL, MODELS
from decodecli.models.kernel import CPU_BACKEND, default_threads


def parts(prompts: Path | None) -> dict[str, Callable[[int], None]]:
    """The benchmarks by name. Each is a function that takes the number of rounds, and prints its tables."""
    return {
        **{name: partial(peers.decoding, model) for name, model in MODELS.items()},
        "llama.cpp": partial(peers.against_llama_cpp, MODELS["smollm2"]),
        "large": partial(peers.against_llama_cpp, LARGE_MODEL),
        "gguf": gguf.on_gguf_files,
        "diff": diff.against_generating,
        "sampler": sampler.error_rates,
        "t5": partial(peers.translation, prompts),
        "pythia": families.pythia,
        "torch": families.torch_scaling,
        "start-up": peers.start_up,
        "reuse": reuse.reuse,
        "shots": shots.cost_of_examples,
        "explorer": exploring.latency,
        "methods": partial(methods.speed_ups, prompts),
        "classify": classify.against_harness,
        "outcomes": outcomes.interval_widths,
        "server": serving.throughput,
        "streaming": serving.streaming,
        "fairness": fairness.waiting,
        "growth": growth.time_by_length,
        "memory": growth.memory_by_prompts,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="how many times to repeat each measurement")
    parser.add_argument("--only", choices=parts(None), action="append", help="run only this part; may be repeated")
    parser.add_argument("--prompts", type=Path, help="JSON Lines of prompts to continue and references to translate")
    options = parser.parse_args()
    os.environ.update(
        OMP_NUM_THREADS=str(default_threads()), TRANSFORMERS_VERBOSITY="error", HF_HUB_DISABLE_PROGRESS_BARS="1"
    )
    libraries = ("torch", "transformers", "ctranslate2", "llama-cpp-python")
    installed = [found for name in libraries for found in importlib.metadata.distributions(name=name)]
    versions = ", ".join(f"{found.name} {found.version}" for found in installed)
    print(f"{platform.machine()}, {default_threads()} threads, {CPU_BACKEND}, {versions}; {options.rounds} rounds.\n")
    for part in options.only or parts(None):
        parts(options.prompts)[part](options.rounds)


if __name__ == "__main__":
    main()
